"""Noticing handlers that run for long, reporting them, and stopping them at their deadlines."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from celery_sagas.api.errors import SagasError
from celery_sagas.broker.threads import PATIENCE, fork_gate
from celery_sagas.engine.recovery import in_ascii, log_fields, summary
from celery_sagas.engine.rows import Address, SlowRow, StoredMessage
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import causes
from celery_sagas.store.store import Store
from celery_sagas.worker.interrupts import HandlerThread

logger = logging.getLogger("celery_sagas")

T = TypeVar("T")

_TICK = 0.1
_IDLE_TICKS = 20
_SLOW_SECONDS = 5.0
# Reports are renewed, and interruptions repeated, this often. A report outlasts a few misses.
_BEAT = 1.0
_REPORT_LIFE = timedelta(seconds=5)
# A handler that cannot be interrupted is given up after its limit again, and at least this.
_LEAST_PATIENCE = 10.0


class OutOfTime(SagasError):
    def __init__(self, limit: float) -> None:
        super().__init__(
            f"The handler ran past its time limit of {limit:g} s. Give what it waits for a "
            "time-out, move slow work to a task with ctx.call, or raise time_limit= or "
            "sagas_handler_time_limit."
        )


def is_late(error: BaseException) -> bool:
    return any(isinstance(each, OutOfTime | SoftTimeLimitExceeded) for each in causes(error))


@dataclass(slots=True)
class _Run:
    row: StoredMessage
    addresses: Sequence[Address]
    limit: float
    began: float
    # The transaction that it runs in, if any, and the database's time when that had begun.
    store: Store | None
    since: datetime | None
    next_beat: float = 0.0
    logged: bool = False
    expired: bool = False
    given_up: bool = False


class Watch:
    """The deadlines of one claim's runs of users' code, which come one at a time."""

    def __init__(
        self, runtime: Runtime, token: str, give_up: Callable[[StoredMessage, str], None]
    ) -> None:
        self._runtime = runtime
        self._token = token
        self._give_up = give_up
        self._thread = HandlerThread()
        # Held while a run is stopped, so that the interruption cannot reach the next run.
        self._lock = threading.Lock()
        self._run: _Run | None = None
        self._reported: set[int] = set()

    def run(
        self,
        work: Callable[[], T],
        row: StoredMessage,
        addresses: Sequence[Address] = (),
        seconds: float | None = None,
        store: Store | None = None,
        since: datetime | None = None,
    ) -> T:
        """Do the work under a time limit. Raises ``OutOfTime`` even if the work hid its stop."""
        limit = seconds or self._runtime.settings.handler_time_limit or math.inf
        run = _Run(row, addresses, limit, self._runtime.stopwatch(), store, since)
        try:
            try:
                self._run = run
                result = work()
            finally:
                self._end()
        except BaseException as error:
            # The interruption may have landed in the first try at ending.
            self._end()
            if run.expired:
                raise OutOfTime(limit) from error
            if store and is_late(error) and store.sql.is_server:
                # The server would go on with an interrupted statement, and keep its locks.
                helper = threading.Thread(
                    target=self._sever_from_new_thread, args=(run,), name="sagas-sever", daemon=True
                )
                helper.start()
                helper.join(PATIENCE)
            raise
        if run.expired:
            raise OutOfTime(limit)
        return result

    def _sever_from_new_thread(self, run: _Run) -> None:
        """Call ``_sever``. In the handler's thread, Django would give it the stuck connection."""
        with suppress(Exception):
            self._sever(run)
        self._runtime.database.release()

    def _sever(self, run: _Run) -> None:
        """End the run's transaction on the server or, failing that, break its connection."""
        if not ((stuck := run.store) and run.since):
            return
        run.store, ended = None, False
        try:
            with self._runtime.transaction() as store:
                ended = store.sql.sever(stuck.sql, stuck.session_id, run.since)
        finally:
            if not ended:
                stuck.sql.hang_up()

    def _end(self) -> None:
        thread = self._thread
        if thread.armed:
            thread.disarm()
        with self._lock:
            self._run = None
            if thread.armed:
                thread.disarm()

    @contextmanager
    def watched(self) -> Iterator[None]:
        _watchdog.add(self)
        try:
            yield
        finally:
            _watchdog.watches.discard(self)
            for seq in self._reported:
                # Left behind, the report runs out by itself.
                with suppress(Exception), self._runtime.connect() as store:
                    store.workers.withdraw_slow(seq, self._token)

    def inspect(self) -> None:
        run, runtime = self._run, self._runtime
        if run is None or run.given_up:
            return
        age = runtime.stopwatch() - run.began
        # The report must be there before the database ends an idle transaction.
        if age < max(
            run.next_beat, min(_SLOW_SECONDS, run.limit / 3, runtime.settings.idle_timeout / 3)
        ):
            return
        run.next_beat = min(age + _BEAT, run.limit if age < run.limit else math.inf)
        stack = self._thread.stack()
        if not run.logged:
            run.logged, names = True, (run.row.type, run.row.message_id, age, run.limit, stack)
            text = "%s %s has been running for %.1f s. Its time limit is %g s. It is at:\n%s"
            logger.warning(text, *names, extra=log_fields(run.row, run.addresses))
        with fork_gate.working(), self._lock:
            if self._run is run:
                self._act(run, age, stack)

    def _act(self, run: _Run, age: float, stack: str) -> None:
        database = self._runtime.database
        first, run.expired = age >= run.limit and not run.expired, age >= run.limit
        try:
            if first and run.store:
                run.store.sql.interrupt()
            if database.dialect.is_server:
                self._tell_database(run, age, stack)
        except Exception as error:
            logger.warning("A slow handler could not be reported. %s", summary(error))
        finally:
            database.release()
            if first:
                # A handler that waited for SQL now ends by itself, more cleanly than if stopped.
                run.next_beat = 0
            elif run.expired:
                self._thread.interrupt()

    def _tell_database(self, run: _Run, age: float, stack: str) -> None:
        row, stack = run.row, in_ascii(stack)
        try:
            with self._runtime.connect() as store:
                now, worker = store.now(), f"{socket.gethostname()}:{os.getpid()}"
                times = now - timedelta(seconds=age), now + _REPORT_LIFE
                names = row.seq, self._token, row.message_id, row.type, worker
                self._reported.add(row.seq)
                store.workers.report_slow(SlowRow(*names, stack, *times))
        finally:
            if run.expired:
                self._sever(run)
        if age >= run.limit + max(run.limit, _LEAST_PATIENCE):
            problem = f"{OutOfTime(run.limit)} It could not be interrupted, and is at:\n\n{stack}"
            self._give_up(row, problem)
            run.given_up = True


class _Watchdog:
    """One thread for the process, which ends when there has been nothing to watch for a while."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.watches: set[Watch] = set()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._idle = 0

    def add(self, watch: Watch) -> None:
        with self._lock:
            self.watches.add(watch)
            self._idle = 0
            # The interpreter may be exiting, or out of threads.
            with suppress(RuntimeError):
                if self._thread is None:
                    thread = threading.Thread(
                        target=self._patrol, name="sagas-watchdog", daemon=True
                    )
                    thread.start()
                    self._thread = thread

    def stop(self) -> None:
        """End the thread now, if it has nothing to watch."""
        self._idle = _IDLE_TICKS
        if (thread := self._thread) and not self.watches:
            thread.join(PATIENCE)

    def _patrol(self) -> None:
        while True:
            time.sleep(_TICK)
            for watch in self.watches.copy():
                watch.inspect()
            with self._lock:
                self._idle = 0 if self.watches else self._idle + 1
                if self._idle > _IDLE_TICKS:
                    self._thread = None
                    return


_watchdog = _Watchdog()
stop_watching = _watchdog.stop
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watchdog.reset)
