"""How a pool's process reaches the database for the followed tasks that it runs."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

from celery_sagas.engine.recovery import logger, summary
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.tasks import publishing, runs
from celery_sagas.tasks.runs import Permit, Run
from celery_sagas.worker.progress import ProgressWriter

# How long a finished task waits for the database, before its outcome goes by the broker.
_PATIENCE = 10.0
# How long a database that was never reached is left alone.
_REST = 60.0
# However many threads or greenlets a pool has, they share this many connections.
_CONNECTIONS = 3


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
            if not waits and time.monotonic() < self._tried + _REST:
                break
            try:
                with self._connection():
                    permit = runs.take(self.runtime, run, self._length)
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

    @contextmanager
    def _connection(self) -> Iterator[None]:
        with self._connections, self.runtime.database.across_tasks():
            yield


def for_endpoint(runtime: Runtime, endpoint: str) -> Runtime:
    """For a task that another endpoint called, in the same database. Its dispatcher goes on."""
    if endpoint == runtime.settings.endpoint:
        return runtime
    settings = runtime.settings.model_copy(update={"endpoint": endpoint, "limits": {}})
    return replace(runtime, settings=settings, publisher=_Asleep())  # type: ignore[arg-type]


class _Asleep:
    def wake(self, outbox: bool = False) -> None:
        """Our wake-ups would go to the wrong queue."""

    def wake_at(self, deadline: float) -> None:
        """The same."""
