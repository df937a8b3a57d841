"""Running the app's own tasks under leases, when a saga called them or a limit placed them.

The lease is taken before Celery's tracer calls the task, and given up after the tracer has sent
what follows the task. Other tasks pay one look at their error callbacks.
"""

import itertools
import math
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from celery import signals, states
from celery.exceptions import Ignore

from celery_sagas.api.ids import new_id
from celery_sagas.api.times import utc_now
from celery_sagas.broker import callbacks, exact, patches
from celery_sagas.broker.signatures import SUCCEEDED_TASK, result_serializer
from celery_sagas.core import crash, reports
from celery_sagas.core.recovery import logger, summary
from celery_sagas.features import inbox, jobs, outbox
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.worker.results import accept_result

# Where a run is noted, on the task's request.
_NOTE = "_celery_sagas_run"
# How long a copy waits when it can neither run nor be dropped.
_POSTPONEMENT = 2.0
# How long a finished task waits for the database, before its outcome goes by the broker.
_PATIENCE = 10.0
# How long a database that was never reached is left alone.
_REST = 60.0


@dataclass
class _Note:
    address: dict[str, Any]
    run: jobs.Run
    permit: jobs.Permit
    entered: bool = False
    # The callback that would have carried the result through the broker.
    callback: Any = None


class Leases:
    """Held by the worker's set-up, since Celery's signals keep only weak references."""

    def __init__(self, app: Any, runtime: Runtime, *, reached: bool) -> None:
        self._app = app
        self._runtime = runtime
        self._length = timedelta(seconds=runtime.settings.call_lease)
        # Whether this worker is known to have the database. Only then does a task wait for it.
        self.reached = reached
        self._tried = -math.inf
        for name, task in app.tasks.items():
            if not name.startswith("celery_sagas."):
                patches.guard_task(task, partial(_obey, task))
        signals.task_prerun.connect(self._before)
        signals.task_postrun.connect(self._after)

    def _before(self, task: Any, **_: Any) -> None:
        request = task.request
        address = callbacks.address_in(request.errbacks)
        # A replacement inherits its task's id and callbacks, but cannot be published again.
        if not address or "job" not in address or request.is_eager or request.replaced_task_nesting:
            return
        if task.app is self._app:
            run = jobs.Run(address["job"], request.id, new_id(), request.hostname, request.retries)
            note = _Note(address, run, self._take(task, address, run))
            if note.permit.verdict == "leased":
                request.retries = note.permit.retries
                crash.reach("leased", [run])
            setattr(request, _NOTE, note)

    def _take(self, task: Any, address: dict[str, Any], run: jobs.Run) -> jobs.Permit:
        # The other parts of a canvas must wait their turn, and then pass their results on.
        is_last = run.task_id == address["task_id"]
        for tries in itertools.count(1):
            waits = self.reached or "limit" in address
            if not waits and time.monotonic() < self._tried + _REST:
                break
            try:
                with self._runtime.database.across_tasks():
                    permit = jobs.take(self._runtime, run, self._length)
                self.reached = True
                if permit.verdict != "busy" or is_last:
                    return permit
            except Exception as error:
                if not (waits and fault_of(error)):
                    self._tried = time.monotonic()
                    break
                # The first try may have been committed, and only its answer lost.
                if tries == 1:
                    continue
            with suppress(Exception):
                again = task.signature_from_request(retries=run.retries)
                again.apply_async(countdown=_POSTPONEMENT, add_to_parent=False)
                return jobs.Permit("busy")
            time.sleep(1)
        return jobs.Permit("unleased")

    def _after(self, task: Any, state: str | None, retval: Any, **_: Any) -> None:
        note: _Note | None = getattr(task.request, _NOTE, None)
        if note is None or note.permit.verdict != "leased" or task.app is not self._app:
            return
        crash.reach("ran", [note.run])
        runtime, deadline = self._runtime_of(note.address), time.monotonic() + _PATIENCE
        while True:
            try:
                with runtime.database.across_tasks():
                    self._record(runtime, task, note, state, retval)
                break
            except Exception as error:
                if not fault_of(error) or time.monotonic() > deadline:
                    names = task.name, note.run.task_id, summary(error)
                    logger.warning("The end of %s %s could not be stored. %s", *names)
                    self._report_by_broker(note, state, retval)
                    return
                time.sleep(0.5)
        if "limit" in note.address and runtime is self._runtime:
            # Otherwise its place would be empty until the next poll.
            with suppress(Exception), runtime.database.across_tasks():
                outbox.relay(runtime, note.address["limit"])

    def _record(
        self, runtime: Runtime, task: Any, note: _Note, state: str | None, retval: Any
    ) -> None:
        run, address, request = note.run, note.address, task.request
        if state == states.SUCCESS:
            options = (note.callback or {}).get("options")
            serializer = result_serializer(self._app, {"task": task.name, "options": options})
            if run.task_id == address["task_id"]:
                accept_result(self._app, runtime, address, retval, serializer, is_delivered=False)
            else:
                jobs.leave(runtime, run, **self._lease_result(runtime, retval, serializer))
        elif state == states.FAILURE:
            inbox.accept_failure(runtime, address, _describe(retval))
            if reports.goes_on_after_failure(address):
                jobs.leave(runtime, run, loose=True, status="failed")
        elif state == states.RETRY:
            when = getattr(retval, "when", None) or 0
            wait = when - utc_now() if isinstance(when, datetime) else timedelta(seconds=when)
            pause = max(wait, timedelta()) + self._length
            jobs.leave(runtime, run, pause=pause, retries=request.retries + 1)
        elif state == states.REJECTED and not retval.requeue:
            inbox.accept_failure(
                runtime, address, f"The task rejected its message: {retval.reason}"
            )
        elif state is not None:
            jobs.leave(runtime, run, loose=state == states.IGNORED)

    def _lease_result(self, runtime: Runtime, result: Any, serializer: str) -> dict[str, Any]:
        """A step whose result cannot be kept runs again with its canvas."""
        with suppress(*exact.ERRORS):
            kept = exact.dumps(self._app, result, serializer)
            if len(kept) <= runtime.settings.max_bytes:
                return {"status": "done", "result": kept}
        return {}

    def _report_by_broker(self, note: _Note, state: str | None, retval: Any) -> None:
        if state == states.SUCCESS and note.callback:
            self._app.signature(note.callback).apply_async((retval,))
        elif state == states.FAILURE:
            callbacks.send_failure(self._app, note.address, note.run.task_id, _describe(retval))

    def _runtime_of(self, address: dict[str, Any]) -> Runtime:
        return for_endpoint(self._runtime, address["endpoint"])


def holds_lease(request: Any) -> bool:
    """Then the task's end is stored by this process, and needs no callback."""
    note: _Note | None = getattr(request, _NOTE, None)
    return note is not None and note.permit.verdict == "leased"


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


def _obey(task: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    request = task.request
    note: _Note | None = getattr(request, _NOTE, None)
    # A task that calls itself as a function shares its request.
    if note is None or note.entered or note.permit.verdict == "unleased":
        return run(*args, **kwargs)
    note.entered = True
    if note.permit.verdict == "done":
        return exact.loads(task.app, note.permit.result or b"null")
    if note.permit.verdict != "leased":
        raise Ignore("This is a spare copy of the task.")
    result = run(*args, **kwargs)
    links = request.callbacks or ()
    note.callback = next((each for each in links if each["task"] == SUCCEEDED_TASK), None)
    request.callbacks = [each for each in links if each is not note.callback]
    return result


def _describe(error: BaseException) -> str:
    return callbacks.describe(error, "".join(traceback.format_exception(error)))
