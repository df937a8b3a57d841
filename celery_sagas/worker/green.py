"""Real threads in a process that gevent or eventlet has patched, where a thread is a greenlet."""

import copy
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import sqlalchemy as sa

from celery_sagas.store.database import Database

_STEP = 0.01


def is_green() -> bool:
    return _library() is not None


def _library() -> str | None:
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        return "gevent"
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("thread"):
        return "eventlet"
    return None


def _original(module: str, name: str) -> Any:
    if _library() == "gevent":
        return import_module("gevent.monkey").get_original(module, name)
    if _library() == "eventlet":
        return getattr(import_module("eventlet.patcher").original(module), name)
    return getattr(import_module(module), name)


def sleep(seconds: float) -> None:
    """Block the calling real thread."""
    _original("time", "sleep")(seconds)


class RealThread:
    """Runs a function beside the greenlets, however long one of them blocks."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.is_done = False
        self._function = function
        self._result: Any = None
        self._error: BaseException | None = None
        _original("_thread", "start_new_thread")(self._run, ())

    def result(self, meanwhile: Callable[[], object] = lambda: None) -> Any:
        """Wait as a greenlet, and return or raise what the function did."""
        while not self.is_done:
            meanwhile()
            time.sleep(_STEP)
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self) -> None:
        try:
            self._result = self._function()
        except BaseException as error:
            self._error = error
        self.is_done = True


def with_own_pool(database: Database) -> Database:
    """Return the database for a real thread, which cannot use the greenlets' sockets or locks."""
    twin, engine = copy.copy(database), database.engine
    options = dict(engine.get_execution_options())
    twin.kept = {}
    twin.engine = sa.Engine(
        engine.pool.recreate(), engine.dialect, engine.url, execution_options=options
    )
    return twin
