"""How a pool's process reaches the database for the followed tasks that it runs."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from celery_sagas.broker import inbox
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.rows import MessageRow, StoredMessage
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.tasks import publishing, runs
from celery_sagas.tasks.inline import InlineJob, InlineRows
from celery_sagas.tasks.runs import Permit, Run
from celery_sagas.worker.progress import ProgressWriter

# How long a finished task waits for the database, before its outcome goes by the broker.
_PATIENCE = 10.0
# How long a task that is early for its limit's rate may keep a process, before it is sent back.
_LONGEST_EARLY = 1.0
# How long a database that was never reached is left alone.
_RETRY_UNREACHED_AFTER = 60.0
# However many threads or greenlets a pool has, they share this many connections.
_CONNECTIONS = 3


class Success(NamedTuple):
    """The last task of a job has returned, and its lease is still held."""

    run: Run
    outcome: MessageRow | None
    # Sends the result through the broker, for when the database cannot be reached.
    call_back: Callable[[], None]


class Leases:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.progress = ProgressWriter(runtime)
        self._length = timedelta(seconds=runtime.settings.call_lease)
        self._connections = threading.Semaphore(_CONNECTIONS)
        self._has_reached = False
        self._tried = -math.inf

    def take(self, run: Run, postpone: Callable[[], None], *, has_database: bool) -> Permit:
        """Ask whether the task may run. If the database is down, ``postpone`` puts it off.

        A worker that has never had the database may not be meant to, and runs the task unleased.
        """
        for tries in itertools.count(1):
            waits = has_database or self._has_reached or "limit" in run.address
            if not waits and time.monotonic() < self._tried + _RETRY_UNREACHED_AFTER:
                break
            try:
                permit = self._take(run)
                self._has_reached = True
                return permit
            except Exception as error:
                if not (waits and fault_of(error)):
                    self._tried = time.monotonic()
                    break
                # The first try may have been committed, and only its answer lost.
                if tries == 1:
                    continue
            with suppress(Exception):
                postpone()
                return Permit("barred")
            time.sleep(1)
        return Permit("unleased")

    def _take(self, run: Run) -> Permit:
        runtime, deadline = self.runtime, time.monotonic() + _LONGEST_EARLY
        if "limit" in run.address:
            runtime = for_endpoint(runtime, run.address["endpoint"])
        while True:
            with self._connection():
                permit = runs.take(runtime, run, self._length, may_wait=time.monotonic() < deadline)
            if permit.verdict != "early":
                return permit
            time.sleep(permit.wait.total_seconds())

    def take_inline(self, token: str, worker: str, most: int) -> tuple[list[InlineJob], bool]:
        """Lease some inline calls. Also returns whether others are left."""
        with self._connection(), self.runtime.at_once() as store:
            return InlineRows(store.sql).take(token, worker, most, self._length)

    def is_cancelled(self, run: Run) -> bool:
        with self._connection():
            return runs.is_cancelled(self.runtime, run.job_id)

    def store(self, run: Run, write: Callable[[Runtime], object]) -> bool:
        """Store how a run has ended. Returns False if the database could not be reached."""
        runtime = for_endpoint(self.runtime, run.address["endpoint"])
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                with self._connection():
                    write(runtime)
                break
            except Exception as error:
                if not fault_of(error) or time.monotonic() > deadline:
                    names = run.address["task"], run.task_id, summary(error)
                    logger.warning("The end of %s %s could not be stored. %s", *names)
                    return False
                time.sleep(0.5)
        if "limit" in run.address and runtime is self.runtime:
            # Otherwise its place would be empty until the next poll.
            with suppress(Exception), self._connection():
                publishing.relay(runtime, run.address["limit"])
        return True

    def store_successes(
        self, successes: Sequence[Success], token: str | None = None
    ) -> list[StoredMessage]:
        """End the jobs and store their outcomes, which must all be for one endpoint.

        With a ``token``, the outcomes are claimed under it and returned. If the database cannot be
        reached, the results go through the broker.
        """
        ended, claimed = [(e.run.address, e.outcome) for e in successes], list[StoredMessage]()

        def write(runtime: Runtime) -> None:
            claimed.extend(inbox.accept_outcomes(runtime, ended, token))

        if successes and not self.store(successes[0].run, write):
            for each in successes:
                each.call_back()
        return claimed

    @contextmanager
    def _connection(self) -> Iterator[None]:
        with self._connections, self.runtime.database.across_tasks():
            yield


def for_endpoint(runtime: Runtime, endpoint: str) -> Runtime:
    """Return a runtime for the rows of the endpoint that called a task, in the same database.

    Another endpoint's runtime sends no wake-ups, so that endpoint's dispatcher finds the work.
    """
    if endpoint == runtime.settings.endpoint:
        return runtime
    settings = runtime.settings.model_copy(update={"endpoint": endpoint, "limits": {}})
    return replace(runtime, settings=settings, publisher=_SilentPublisher())  # type: ignore[arg-type]


class _SilentPublisher:
    def wake(self, outbox: bool = False) -> None:
        """Do nothing, since the wake-up would go to our queue and not to the other endpoint's."""

    def wake_at(self, deadline: float) -> None:
        """Do nothing, as in ``wake``."""

    def ring(self, hashes: object) -> None:
        """Do nothing, as in ``wake``."""
