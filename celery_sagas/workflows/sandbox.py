"""Catching what a workflow's own code must not do, since that code runs more than once."""

import linecache
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from pathlib import Path
from time import monotonic
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from celery.signals import before_task_publish
from pydantic_core import to_jsonable_python

from celery_sagas.api.errors import Unrecoverable
from celery_sagas.api.flow import Restart, Wait
from celery_sagas.engine.decide import on_direct_effect

_PACKAGE = str(Path(__file__).parent.parent)
_SIMPLE = (str, int, float, bytes, Decimal, UUID, date, time, timedelta)
_replaying: ContextVar[bool] = ContextVar("celery_sagas.replaying", default=False)


class entered:
    """Around a stretch of the code. ``fail`` is told of a refusal, which the code may catch."""

    __slots__ = ("_fail", "_is_replay", "_name", "_tokens")

    def __init__(self, name: str, fail: Callable[[Exception], None], *, is_replay: bool) -> None:
        self._name, self._fail, self._is_replay = name, fail, is_replay

    def __enter__(self) -> None:
        self._tokens = on_direct_effect.set(self._refuse), _replaying.set(self._is_replay)

    def __exit__(self, *_: object) -> None:
        on_direct_effect.reset(self._tokens[0])
        _replaying.reset(self._tokens[1])

    def _refuse(self, what: str) -> None:
        error = Unrecoverable(
            f"The workflow {self._name} used {what} in its own code, which runs again at each "
            "replay. Move that into a function, and await flow.step(function). To run a task, "
            "await flow.call(task.s(...)). To send, use flow.send, flow.publish or flow.enqueue."
        )
        self._fail(error)
        raise error


@cache
def watch_sql_and_tasks() -> None:
    def before(*_: object) -> None:
        if refuse := on_direct_effect.get():
            refuse("SQL")

    sa.event.listen(sa.Engine, "before_cursor_execute", before)
    before_task_publish.connect(_refuse_task)


def _refuse_task(**_: object) -> None:
    if refuse := on_direct_effect.get():
        try:
            refuse("a task's delay or apply_async")
        except Unrecoverable:
            # Celery would log an ordinary exception and publish. The refusal is raised later.
            raise Restart from None


def silence_replays() -> None:
    """Mute log records during replays. Searching for new log handlers is slow, so it is cached."""
    _filter_handlers(
        tuple(logging.root.handlers), len(logging.root.manager.loggerDict), int(monotonic())
    )


@lru_cache(maxsize=1)
def _filter_handlers(*_: object) -> None:
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        for handler in getattr(logger, "handlers", ()):
            handler.addFilter(_is_new)
    if logging.lastResort:
        logging.lastResort.addFilter(_is_new)


def _is_new(_: logging.LogRecord) -> bool:
    return not _replaying.get()


@contextmanager
def awaiting_every_helper() -> Iterator[None]:
    """Python only warns of a coroutine that is dropped unawaited. This is for one thread only."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for each in caught:
        found = re.search(r"(\w+)' was never awaited", str(each.message))
        # One that is dropped far from its call may just have been passed over by an error.
        if found and f"{found[1]}(" in linecache.getline(each.filename, each.lineno):
            raise Unrecoverable(
                f"At {each.filename}:{each.lineno}, {each.message}, so it did nothing. Add await."
            )


def has_begun(coroutine: Any) -> bool:
    return coroutine.cr_await is not None


def advice(name: str, error: BaseException) -> Unrecoverable | None:
    """What to tell the user, if the error comes of an await that is not the flow's."""
    text = str(error) if isinstance(error, RuntimeError | TypeError) else ""
    if isinstance(error, RuntimeError) and ("event loop" in text or "not in async context" in text):
        found = foreign_await(name)
    elif isinstance(error, TypeError) and "NoneType" in text and "await" in text:
        found = Unrecoverable(
            "The workflow awaited None. flow.send, publish, enqueue and reply take effect as they "
            "are called: leave out the await."
        )
    else:
        return None
    found.__cause__ = error
    return found


def raised_at(error: BaseException) -> str:
    """The exception's class, and the last line outside this package that it passed."""
    lines = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in lines if not each.filename.startswith(_PACKAGE)]
    return type(error).__name__ + "".join(f" at {e.filename}:{e.lineno}" for e in theirs[-1:])


def foreign_await(name: str, awaited: object = None, coroutine: Any = None) -> Unrecoverable:
    if isinstance(awaited, Wait):
        return Unrecoverable(f"{awaited!r} at {awaited.where} was awaited twice. Keep its result.")
    theirs = [each for each in frames(coroutine) if "asyncio" not in each.f_code.co_filename]
    where = f" at {theirs[-1].f_code.co_filename}:{theirs[-1].f_lineno}" if theirs else ""
    return Unrecoverable(
        f"The workflow {name} awaited something that is not its flow's{where}. A workflow has no "
        "event loop. Use flow.sleep to wait and flow.gather for things side by side, and put HTTP "
        "calls in a task for flow.call."
    )


def plain(value: Any) -> Any:
    """A form of it that two runs can be compared by."""
    try:
        return to_jsonable_python(value, bytes_mode="hex", inf_nan_mode="strings", fallback=_named)
    except (ValueError, TypeError):
        return _named(value)


def variables(coroutine: Any) -> Iterator[list[Any]]:
    for frame in frames(coroutine):
        for name, value in frame.f_locals.items():
            if isinstance(value, _SIMPLE) and name not in frame.f_code.co_freevars:
                yield [f"The variable {name} of {frame.f_code.co_name}", plain(value)]


def frames(coroutine: Any) -> Iterator[Any]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _named(value: object) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))
