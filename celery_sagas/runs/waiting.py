"""Waiting for a run to change."""

from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.handle import RunRef, Sighting, SightingTest
from celery_sagas.operations.polling import poller_for
from celery_sagas.runs import operations
from celery_sagas.runs.sightings import sight
from celery_sagas.runtime import Runtime

_LONGEST_PAUSE = 0.2
# How much of a harness's time passes for a wait that has no timeout.
_A_YEAR = 366 * 86_400


class RunWait:
    """One wait for a sighting that passes a test. Only ``begin`` blocks."""

    def __init__(
        self, runtime: Runtime, wanted: RunRef, test: SightingTest, seconds: float | None
    ) -> None:
        self._runtime, self._wanted, self._test, self._seconds = runtime, wanted, test, seconds
        self.seen: Sighting | None = None
        # The run's key, if its end will be pushed.
        self._rung_as: str | None = None

    def begin(self) -> bool:
        """Look at the run, and return whether it is still to be waited for."""
        is_awaited = self._begin()
        if self._wanted.is_watched:
            self._runtime.database.release_for_stream()
        return is_awaited

    def _begin(self) -> bool:
        runtime = self._runtime
        if runtime.attempt():
            raise InvalidArgument(
                "A handler or a step cannot wait for a workflow. In a workflow, await "
                "flow.call(child.s(...)); in a class saga, use ctx.call."
            )
        # After its first update, a stream leaves all the reading to the poller.
        is_streaming = self._wanted.was_seen and not runtime.pass_time
        if not (is_streaming or operations.is_uncommitted(runtime, self._wanted)) and self._look():
            return False
        if runtime.database.has_caller(None):
            raise InvalidArgument(
                "A handle cannot wait inside atomic(), whose work no worker sees until it commits. "
                "Wait after the block; under ATOMIC_REQUESTS, mark the view with "
                "@transaction.non_atomic_requests."
            )
        if runtime.pass_time:
            runtime.pass_time(_A_YEAR if self._seconds is None else self._seconds, self._look)
            return False
        return self._seconds != 0

    def awaited(self) -> AbstractContextManager[Future[Sighting | None]]:
        poller = poller_for(self._runtime, sight, _LONGEST_PAUSE)
        return poller.watching(
            self._wanted,
            lambda seen: seen is None or self._test(seen),
            is_urgent=not self._wanted.is_watched,
            rung_as=self._rung_as,
        )

    def end(self, seen: Sighting | None) -> None:
        self.seen = operations.found(self._wanted, seen)

    def _look(self) -> bool:
        with self._runtime.database.leaving_no_connection():
            seen = operations.look(self._runtime, self._wanted)
        self.seen = seen if self._test(seen) else None
        self._rung_as = seen.key if self._wanted.start_id else None
        return self.seen is not None


def wait_for(
    runtime: Runtime, wanted: RunRef, test: SightingTest, seconds: float | None
) -> Sighting | None:
    """Block until a sighting passes the test, and return it. None if the time runs out."""
    wait = RunWait(runtime, wanted, test, seconds)
    if wait.begin():
        with wait.awaited() as future, suppress(futures.TimeoutError):
            wait.end(future.result(seconds))
    return wait.seen
