"""Waiting for a row to change, with one thread and one query for all of a process's waiters.

It looks when the bell rings for one of them, and also from time to time, since a ring may be lost.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from celery_sagas.engine.lanes import hash_of
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")
Look = Callable[[Store, Collection[_K]], Mapping[_K, _V]]

# It looks after a tenth of a waiter's age, and no sooner than this: the second if rings arrive.
_PAUSE_SHARE, _SHORTEST_PAUSE, _PAUSE_IF_RUNG = 0.1, 0.002, 0.05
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
    # The hash in the ring that says that its answer is there, if one may come.
    ring: int | None
    shortest_pause: float
    since: float = field(default_factory=time.monotonic)


class Poller(Generic[_K, _V]):
    def __init__(self, runtime: Runtime, look: Look[_K, _V], longest_pause: float) -> None:
        self._runtime, self._look, self._longest_pause = runtime, look, longest_pause
        self._changed = threading.Condition()
        self._waiting: dict[Future[_V], _Waiter[_K, _V]] = {}
        # When to look next.
        self._due = math.inf
        self._running = False

    @contextmanager
    def watching(
        self,
        key: _K,
        test: Callable[[_V], bool],
        *,
        is_urgent: bool = True,
        rung_as: str | None = None,
    ) -> Iterator[Future[_V]]:
        """Give a future of the first value for that key that passes the test.

        ``rung_as`` is the text whose hash is rung when that value is stored. For a waiter that is
        not urgent, it looks only then, and after each longest pause.
        """
        is_rung = rung_as is not None and self._runtime.publisher.listen(self._hear)
        pause = _PAUSE_IF_RUNG if is_rung else _SHORTEST_PAUSE
        ring = None if rung_as is None else hash_of(rung_as)
        future: Future[_V] = Future()
        waiter = _Waiter(key, test, ring, pause if is_urgent else self._longest_pause)
        with self._changed:
            self._look_by(self._time_for(waiter, waiter.since))
            self._waiting[future] = waiter
            if not self._running:
                threading.Thread(target=self._run, name="sagas-answers", daemon=True).start()
                self._running = True
        try:
            yield future
        finally:
            with self._changed:
                self._waiting.pop(future, None)

    def _hear(self, hashes: Collection[int]) -> None:
        with self._changed:
            if not {each.ring for each in self._waiting.values()}.isdisjoint(hashes):
                self._look_by(time.monotonic())

    def _look_by(self, moment: float) -> None:
        if moment < self._due:
            self._due = moment
            self._changed.notify()

    def _time_for(self, waiter: _Waiter[_K, _V], now: float) -> float:
        pause = max((now - waiter.since) * _PAUSE_SHARE, waiter.shortest_pause)
        return now + min(pause, self._longest_pause)

    def _run(self) -> None:
        while waiting := self._next():
            began = time.monotonic()
            try:
                with self._runtime.connect() as store:
                    store.sql.reuse_plans()
                    found = self._look(store, {each.key for each in waiting.values()})
            except Exception as error:
                logger.debug("Askers wait for the database: %s", summary(error))
                found, began = {}, -math.inf
            with self._changed:
                for future, waiter in waiting.items():
                    if waiter.key in found and waiter.test(found[waiter.key]):
                        self._waiting.pop(future, None)
                        with suppress(InvalidStateError):
                            future.set_result(found[waiter.key])
                now = time.monotonic()
                times = [self._time_for(each, now) for each in self._waiting.values()]
                self._due = min([self._due, *times])
            # It rests for as long as it works, however many waiters arrive.
            time.sleep(min(now - began, self._longest_pause))
        self._runtime.database.release()

    def _next(self) -> dict[Future[_V], _Waiter[_K, _V]]:
        """Wait until it is time to look. With nobody to look for, the thread ends."""
        with self._changed:
            while not self._waiting or (wait := self._due - time.monotonic()) > 0:
                if self._waiting:
                    self._changed.wait(wait)
                    continue
                self._due = math.inf
                if not self._changed.wait_for(lambda: self._waiting, _IDLE_EXIT):
                    self._running = False
                    return {}
            self._due = math.inf
            return dict(self._waiting)
