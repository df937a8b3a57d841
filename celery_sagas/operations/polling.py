"""Waiting for a row to change, with one thread and one query for all of a process's waiters."""

import math
import os
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from celery_sagas.engine.recovery import logger, summary
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")
Look = Callable[[Store, Collection[_K]], Mapping[_K, _V]]

# It looks at a tenth of the youngest waiter's age, within this bound and the caller's.
_SHORTEST_PAUSE, _PAUSE_SHARE = 0.0005, 0.1
# Then it closes its connection. PostgreSQL waits only five seconds to drop a test's database.
_IDLE_EXIT = 2.0


def poller_for(runtime: Runtime, look: Look[_K, _V], longest_pause: float) -> "Poller[_K, _V]":
    key = look, os.getpid()
    poller: Poller[_K, _V] = runtime.shared.get(key) or runtime.shared.setdefault(
        key, Poller(runtime, look, longest_pause)
    )
    return poller


@dataclass
class _Waiter(Generic[_K, _V]):
    key: _K
    test: Callable[[_V], bool]
    is_urgent: bool


class Poller(Generic[_K, _V]):
    def __init__(self, runtime: Runtime, look: Look[_K, _V], longest_pause: float) -> None:
        self._runtime, self._look, self._longest_pause = runtime, look, longest_pause
        self._changed = threading.Condition()
        self._waiting: dict[Future[_V], _Waiter[_K, _V]] = {}
        self._youngest = -math.inf
        self._running = False
        # About the least that an answer takes. Looking sooner would only slow the workers.
        self._quickest = 0.0

    @contextmanager
    def watching(
        self, key: _K, test: Callable[[_V], bool], *, is_urgent: bool = True
    ) -> Iterator[Future[_V]]:
        """Give a future of the first value for that key that passes the test.

        For a waiter that is not urgent, it looks only after each longest pause.
        """
        future: Future[_V] = Future()
        with self._changed:
            if is_urgent or not self._waiting:
                self._changed.notify()
            self._waiting[future] = _Waiter(key, test, is_urgent)
            if is_urgent:
                self._youngest = time.monotonic()
            if not self._running:
                threading.Thread(target=self._run, name="sagas-answers", daemon=True).start()
                self._running = True
        try:
            yield future
        finally:
            with self._changed:
                self._waiting.pop(future, None)

    def _run(self) -> None:
        took = 0.0
        while waiting := self._next(took):
            began = time.monotonic()
            try:
                with self._runtime.connect() as store:
                    store.sql.reuse_plans()
                    found = self._look(store, {each.key for each in waiting.values()})
            except Exception as error:
                logger.debug("Askers wait for the database: %s", summary(error))
                took = self._longest_pause
                continue
            for future, waiter in waiting.items():
                if waiter.key in found and waiter.test(found[waiter.key]):
                    with self._changed, suppress(InvalidStateError):
                        self._waiting.pop(future, None)
                        if waiter.is_urgent:
                            self._learn(began - self._youngest)
                        future.set_result(found[waiter.key])
            took = time.monotonic() - began
        self._runtime.database.release()

    def _learn(self, seconds: float) -> None:
        """It falls at once and rises slowly, and stays below the answers that it has delayed."""
        self._quickest = min(max(seconds, 0) * 0.85, self._quickest + _SHORTEST_PAUSE)

    def _next(self, took: float) -> dict[Future[_V], _Waiter[_K, _V]]:
        """Wait until it is time to look. With nobody to look for, the thread ends."""
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiting, _IDLE_EXIT):
                    self._running = False
                    return {}
                age = time.monotonic() - self._youngest
                self._changed.wait(min(age * _PAUSE_SHARE, self._longest_pause))
                early = self._youngest + self._quickest - time.monotonic()
            # It rests for as long as it works, however many waiters arrive.
            time.sleep(min(max(took, early, _SHORTEST_PAUSE), self._longest_pause))
            with self._changed:
                if self._waiting:
                    return dict(self._waiting)
