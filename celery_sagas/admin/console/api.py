"""The console's JSON API."""

import json
from datetime import timezone
from typing import Any

from flask import g

from celery_sagas.admin.console.queries import (
    ApplyToCalls,
    ApplyToFailed,
    ApplyToSagas,
    ApplyToTimeouts,
    CallsChange,
    Decision,
    Edit,
    Entry,
    Erase,
    Fail,
    OfShare,
    OfType,
    Resolve,
    Resume,
    Retry,
    Rewind,
    SagaKey,
    SagasChange,
    SetLimit,
    Shares,
    ToStep,
    operations,
)
from celery_sagas.admin.console.web.api import Api
from celery_sagas.admin.console.web.bulk_api import Progress, add_bulk_routes, progress_of
from celery_sagas.admin.console.web.bulk_pages import TimeoutsChange
from celery_sagas.admin.console.web.chart import Span
from celery_sagas.admin.console.web.inputs import (
    Change,
    Paging,
    Reasoned,
    Reschedule,
    SignedMove,
    json_text,
    selection,
)
from celery_sagas.admin.operations.status import Status
from celery_sagas.api.timeouts import Timeout
from celery_sagas.calls.listing import DEFAULT_ERROR
from celery_sagas.calls.models import Call, CallFilter
from celery_sagas.events.models import EventView
from celery_sagas.failed.models import FailedFilter, FailedMessage, FailedPreview
from celery_sagas.instances.changes import SagaChange
from celery_sagas.instances.models import Instance, InstanceFilter, SagaDetail
from celery_sagas.instances.timings import WorkflowSummary
from celery_sagas.limits.models import LimitStatus
from celery_sagas.operations.bulk import Preview
from celery_sagas.operations.paging import Page
from celery_sagas.schedules.models import ExtraRun, ScheduledTask, ScheduleFilter
from celery_sagas.steps.models import RewindPreview, Step
from celery_sagas.timeouts.models import (
    DueBucket,
    TimeoutDetail,
    TimeoutFilter,
    TimeoutHistoryFilter,
    TimeoutsPreview,
)

api = Api("celery-sagas console")
_CHANGE = (404, 409)


@api.route("GET", "/status", Status)
def status() -> object:
    """The backlog, the lateness, and a sentence for each kind of work that is overdue."""
    return operations().status()


@api.route("GET", "/timeouts", Page[Timeout])
def list_timeouts(query: TimeoutFilter, paging: Paging) -> object:
    """Timeouts, soonest first."""
    return operations().timeouts.page(selection(TimeoutFilter, query), **paging.model_dump())


@api.route("GET", "/timeouts/history", Page[EventView])
def timeout_history(query: TimeoutHistoryFilter, paging: Paging) -> object:
    """Changes to timeouts, newest first."""
    return operations().timeouts.recent_changes(query, **paging.model_dump())


@api.route("GET", "/timeouts/chart", Page[DueBucket])
def due_chart(query: TimeoutFilter, span: Span) -> object:
    """How many timeouts fall due in each hour, day or month of UTC."""
    edges = span.edges(g.now, timezone.utc)
    return Page(operations().timeouts.due_chart(selection(TimeoutFilter, query), edges))


@api.route("POST", "/timeouts/bulk/preview", TimeoutsPreview)
def preview_timeouts(body: TimeoutsChange) -> object:
    """What a change to every matching timeout would touch."""
    return body.preview(g.now)


@api.route("POST", "/timeouts/bulk", Progress, errors=(409,))
def change_timeouts(body: ApplyToTimeouts) -> object:
    """Make a previewed change. Repeat the request until it is done."""
    return progress_of(body, body, TimeoutFilter)


@api.route("GET", "/timeouts/<id>", TimeoutDetail, errors=(404,))
def get_timeout(id: str) -> object:
    """A timeout and its history."""
    return operations().timeouts.detail(id)


@api.route("POST", "/timeouts/<id>/reschedule", Timeout, errors=_CHANGE)
def reschedule(id: str, body: Reschedule) -> object:
    """Move a timeout, replace its payload, or both."""
    return operations().timeouts.reschedule(id, **body.arguments())


@api.route("POST", "/timeouts/<id>/trigger", Timeout, errors=_CHANGE)
def trigger(id: str, body: Change) -> object:
    """Make a timeout due now."""
    return operations().timeouts.trigger(id, **body.model_dump())


@api.route("POST", "/timeouts/<id>/cancel", errors=_CHANGE)
def cancel(id: str, body: Change) -> None:
    """Cancel a timeout. A workflow's sleep then raises SleepCancelled: trigger it to end it."""
    operations().timeouts.cancel(id, **body.model_dump())


@api.route("GET", "/sagas", Page[Instance], errors=(409,))
def list_sagas(query: InstanceFilter, paging: Paging) -> object:
    """Sagas, by key."""
    return operations().sagas.page(query, **paging.model_dump())


@api.route("GET", "/sagas/find", SagaDetail, errors=(404,))
def find_saga(query: SagaKey) -> object:
    """A saga's state, timeouts, calls, unfinished messages and timeline, by its type and key."""
    return operations().sagas.detail(operations().sagas.find(query.saga, query.key))


@api.route("GET", "/sagas/<id>", SagaDetail, errors=(404,))
def get_saga(id: str) -> object:
    """A saga's state, timeouts, calls, unfinished messages and timeline, by its id."""
    return operations().sagas.detail(operations().sagas.find(id))


@api.route("GET", "/sagas/journal", Page[EventView], errors=(404,))
def saga_journal(query: SagaKey, paging: Paging) -> object:
    """A saga's story, newest first."""
    saga = operations().sagas.find(query.saga, query.key)
    return operations().journals.of(saga.address, **paging.model_dump())


@api.route("POST", "/sagas/<id>/pause", Instance, errors=_CHANGE)
def pause(id: str, body: Change) -> object:
    """Make a saga's messages, timeouts and outcomes wait."""
    return _change_saga(id, SagaChange("pause"), body)


@api.route("POST", "/sagas/<id>/resume", Instance, errors=_CHANGE)
def resume(id: str, body: Resume) -> object:
    """Let a paused saga go on."""
    return _change_saga(id, SagaChange("resume", body.shift_timeouts), body)


@api.route("POST", "/sagas/<id>/abort", Instance, errors=_CHANGE)
def abort(id: str, body: Change) -> object:
    """Undo a saga's calls, and end it."""
    return _change_saga(id, SagaChange("abort"), body)


@api.route("POST", "/sagas/<id>/terminate", Instance, errors=_CHANGE)
def terminate(id: str, body: Change) -> object:
    """End a saga at once, undoing nothing."""
    return _change_saga(id, SagaChange("terminate"), body)


@api.route("POST", "/sagas/<id>/edit", Instance, errors=_CHANGE)
def edit(id: str, body: Edit) -> object:
    """Set some fields of a saga's state, or replace it."""
    return _change_saga(
        id, SagaChange("edit", fields=body.fields, state=json_text(body.state)), body
    )


@api.route("GET", "/sagas/<id>/steps", Page[Step], errors=(404,))
def list_steps(id: str) -> object:
    """All of a workflow's steps, oldest first."""
    return Page(operations().sagas.steps_of(operations().sagas.find(id)))


@api.route("GET", "/sagas/<id>/rewind", RewindPreview, errors=_CHANGE)
def preview_rewind(id: str, query: ToStep) -> object:
    """What a rewind would forget, and what it could undo."""
    return operations().sagas.rewind_preview(operations().sagas.find(id), query.to)


@api.route("POST", "/sagas/<id>/rewind", Instance, errors=_CHANGE)
def rewind(id: str, body: Rewind) -> object:
    """Forget a workflow's step and all after it, and run it again from there."""
    return _change_saga(
        id, SagaChange("rewind", to=body.to, undo=body.undo, force=body.force), body
    )


@api.route("POST", "/sagas/<id>/export", dict[str, Any], errors=(404,))
def export(id: str) -> object:
    """An instance, for Harness.load. Nothing in it is masked, so a read-only console refuses."""
    return json.loads(operations().sagas.export(*operations().sagas.find(id).address))


@api.route("GET", "/workflows", Page[WorkflowSummary])
def list_workflows() -> object:
    """Each workflow's counts by status, and the median and 95th percentile of its steps."""
    return Page(operations().sagas.workflows())


@api.route("POST", "/sagas/<id>/erase", Instance, errors=_CHANGE)
def erase(id: str, body: Change) -> object:
    """End a saga, and remove all that is stored for its key."""
    return _change_saga(id, SagaChange("erase"), body)


@api.route("POST", "/sagas/erase", Instance, errors=_CHANGE)
def erase_key(body: Erase) -> object:
    """Erase a saga by its type and key, even one that never started."""
    saga = operations().sagas.find(body.saga, body.key)
    return operations().sagas.change(saga, SagaChange("erase"), reason=body.reason)


def _change_saga(id: str, change: SagaChange, body: Change) -> object:
    sagas = operations().sagas
    return sagas.change(
        sagas.find(id), change, expected_version=body.expected_version, reason=body.reason
    )


@api.route("POST", "/sagas/bulk/preview", Preview[Instance], errors=(409,))
def preview_sagas(body: SagasChange) -> object:
    """What a change to every matching saga would touch."""
    return body.preview(g.now)


@api.route("POST", "/sagas/bulk", Progress, errors=(409,))
def change_sagas(body: ApplyToSagas) -> object:
    """Make a previewed change. Repeat the request until it is done."""
    return progress_of(body, body, InstanceFilter)


@api.route("GET", "/unreceived", Page[EventView])
def list_unreceived(query: OfType, paging: Paging) -> object:
    """Published events that no saga or handler took, newest first."""
    return operations().journals.unreceived(query.type, **paging.model_dump())


@api.route("GET", "/calls", Page[Call])
def list_calls(query: CallFilter, paging: Paging) -> object:
    """Calls and limited tasks, oldest first."""
    return operations().calls.page(selection(CallFilter, query), **paging.model_dump())


@api.route("POST", "/calls/bulk/preview", Preview[Call])
def preview_calls(body: CallsChange) -> object:
    """What a change to every matching call would touch."""
    return body.preview(g.now)


@api.route("POST", "/calls/bulk", Progress, errors=(409,))
def change_calls(body: ApplyToCalls) -> object:
    """Retry, resolve or fail the previewed calls. Repeat the request until it is done."""
    return progress_of(body, body, CallFilter)


@api.route("GET", "/calls/<id>", Call, errors=(404,))
def get_call(id: str) -> object:
    """A call, by its id or its task's."""
    return operations().calls.detail(id)


@api.route("POST", "/calls/<id>/retry", errors=(404,))
def retry_call(id: str, body: Reasoned) -> None:
    """Publish a queued call again, or run a failed one anew."""
    operations().calls.retry(id, reason=body.reason)


@api.route("POST", "/calls/<id>/resolve", errors=(404,))
def resolve_call(id: str, body: Resolve) -> None:
    """Tell the saga that a call succeeded."""
    operations().calls.resolve(id, result=body.result, reason=body.reason)


@api.route("POST", "/calls/<id>/fail", errors=(404,))
def fail_call(id: str, body: Fail) -> None:
    """Tell the saga that a call failed."""
    operations().calls.fail(id, error=body.error or DEFAULT_ERROR, reason=body.reason)


@api.route("GET", "/schedules", Page[ScheduledTask])
def list_schedules(query: ScheduleFilter, paging: Paging) -> object:
    """Scheduled tasks, soonest first."""
    return operations().schedules.page(query, **paging.model_dump())


@api.route("GET", "/schedules/history", Page[EventView])
def recent_schedule_changes(paging: Paging) -> object:
    """Changes to all scheduled tasks, cancelled ones included, newest first."""
    return operations().schedules.recent_changes(**paging.model_dump())


@api.route("GET", "/schedules/<path:id>/history", Page[EventView])
def schedule_history(id: str) -> object:
    """What was done to a scheduled task, oldest first."""
    return Page(operations().schedules.shown_history(id))


@api.route("POST", "/schedules/<path:id>/reschedule", ScheduledTask, errors=_CHANGE)
def reschedule_task(id: str, body: SignedMove) -> object:
    """Move a task, named by its key or id. If it repeats, only this run moves."""
    change = body.model_dump(include=set(Change.model_fields))
    return operations().schedules.reschedule(id, **body.times(), **change)


@api.route("POST", "/schedules/<path:id>/trigger", ScheduledTask, errors=_CHANGE)
def trigger_task(id: str, body: Change) -> object:
    """Make a scheduled task due now. If it repeats, this uses up its next run."""
    return operations().schedules.trigger(id, **body.model_dump())


@api.route("POST", "/schedules/<path:id>/run-now", ExtraRun, errors=_CHANGE)
def run_task_now(id: str, body: Change) -> object:
    """Run a repeating task once more, and leave its other runs as they are."""
    return ExtraRun(operations().schedules.run_now(id, **body.model_dump()))


@api.route("POST", "/schedules/<path:id>/skip", ScheduledTask, errors=_CHANGE)
def skip_task(id: str, body: Change) -> object:
    """Drop a repeating task's next run."""
    return operations().schedules.skip(id, **body.model_dump())


@api.route("POST", "/schedules/<path:id>/pause", ScheduledTask, errors=_CHANGE)
def pause_task(id: str, body: Change) -> object:
    """Stop a repeating task until it is resumed."""
    return operations().schedules.pause(id, **body.model_dump())


@api.route("POST", "/schedules/<path:id>/resume", ScheduledTask, errors=_CHANGE)
def resume_task(id: str, body: Change) -> object:
    """Let a paused task go on. The runs that it missed are not made up."""
    return operations().schedules.resume(id, **body.model_dump())


@api.route("POST", "/schedules/<path:id>/cancel", errors=_CHANGE)
def cancel_task(id: str, body: Change) -> None:
    """Cancel a scheduled task, and any repetition."""
    operations().schedules.cancel(id, **body.model_dump())


@api.route("GET", "/failed", Page[FailedMessage])
def list_failed(query: FailedFilter, paging: Paging) -> object:
    """Failed messages."""
    return operations().failed.page(selection(FailedFilter, query), **paging.model_dump())


@api.route("POST", "/failed/bulk/preview", FailedPreview)
def preview_failed(body: FailedFilter) -> object:
    """What retrying or discarding every matching message would touch."""
    return operations().failed.preview(selection(FailedFilter, body), "retry", g.now)


@api.route("POST", "/failed/bulk", Progress, errors=(409,))
def change_failed(body: ApplyToFailed) -> object:
    """Retry or discard the previewed messages. Repeat the request until it is done."""
    return progress_of(body, body, FailedFilter)


@api.route("GET", "/failed/<path:id>", FailedMessage, errors=(404,))
def get_failed(id: str, query: Entry) -> object:
    """A failed message, with its traceback."""
    return operations().failed.entries(id, query.entry)[0]


@api.route("POST", "/failed/<path:id>/retry", errors=_CHANGE)
def retry(id: str, body: Retry) -> None:
    """Put a failed message back in line, with a new body if one is given."""
    operations().failed.decide(
        "retry",
        id,
        body.entry,
        body=json_text(body.body),
        failed_at=body.expected_failed_at,
        force=body.force,
        reason=body.reason,
    )


@api.route("POST", "/failed/<path:id>/discard", errors=_CHANGE)
def discard(id: str, body: Decision) -> None:
    """Drop a failed message for good."""
    operations().failed.decide(
        "discard", id, body.entry, failed_at=body.expected_failed_at, reason=body.reason
    )


@api.route("GET", "/limits", Page[LimitStatus])
def list_limits(query: Shares) -> object:
    """The limits, each with its busiest shares: what runs, what waits, since when and why."""
    return Page(operations().limits.list(shares=query.shares))


@api.route("GET", "/limits/<path:id>/history", Page[EventView], errors=(404,))
def limit_history(id: str) -> object:
    """What was done to a limit within the retention, oldest first."""
    return Page(operations().limits.shown_history(id))


@api.route("POST", "/limits/<path:id>/set", errors=(404,))
def set_limit(id: str, body: SetLimit) -> None:
    """Put values in place of those in sagas_limits."""
    (limits := operations().limits).set_typed(limits.known(id), body.given(), body.reason)


@api.route("POST", "/limits/<path:id>/reset", errors=(404,))
def reset_limit(id: str, body: Reasoned) -> None:
    """Go back to the values in sagas_limits."""
    (limits := operations().limits).reset(limits.known(id), reason=body.reason)


@api.route("POST", "/limits/<path:id>/pause", errors=(404,))
def pause_limit(id: str, body: OfShare) -> None:
    """Let no task of a limit, or of one share, start."""
    (limits := operations().limits).pause(limits.known(id), **body.model_dump())


@api.route("POST", "/limits/<path:id>/resume", errors=(404,))
def resume_limit(id: str, body: OfShare) -> None:
    """End the pause and the back-off of a limit, or of one share."""
    (limits := operations().limits).resume(limits.known(id), **body.model_dump())


add_bulk_routes(api)
