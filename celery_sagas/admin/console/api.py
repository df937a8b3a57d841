"""The console's JSON API."""

from datetime import timezone

from flask import g

from celery_sagas.admin.console.queries import (
    ApplyToFailed,
    ApplyToTimeouts,
    Decision,
    Entry,
    FailedQuery,
    Retry,
    SagaKey,
    SagaQuery,
    operations,
)
from celery_sagas.admin.console.results import (
    Event,
    FailedPreview,
    Saga,
    SagaDetail,
    Status,
    StoredMessage,
    Timeout,
    TimeoutDetail,
    TimeoutsPreview,
)
from celery_sagas.admin.console.web.api import Api
from celery_sagas.admin.console.web.bulk_api import Progress, add_bulk_routes, progress_of
from celery_sagas.admin.console.web.bulk_pages import TimeoutsChange
from celery_sagas.admin.console.web.chart import Span
from celery_sagas.admin.console.web.inputs import (
    Change,
    Paging,
    Reschedule,
    TimeoutQuery,
    TimeoutSearch,
    as_text,
)
from celery_sagas.admin.console.web.outputs import DueBucket, Page

api = Api("celery-sagas console")
_CHANGE = (404, 409)


@api.route("GET", "/status", Status)
def status() -> object:
    """The backlog, the lateness, and a sentence for each kind of work that is overdue."""
    return operations().status()


@api.route("GET", "/timeouts", Page[Timeout])
def list_timeouts(query: TimeoutQuery, paging: Paging) -> object:
    """Timeouts, soonest first."""
    return operations().timeouts.list(query.where(), **paging.model_dump())


@api.route("GET", "/timeouts/history", Page[Event])
def timeout_history(query: TimeoutSearch, paging: Paging) -> object:
    """Changes to timeouts, newest first."""
    where = TimeoutQuery(**query.model_dump()).where()
    return operations().timeouts.history(where, **paging.model_dump())


@api.route("GET", "/timeouts/chart", Page[DueBucket])
def due_chart(query: TimeoutQuery, span: Span) -> object:
    """How many timeouts fall due in each hour, day or month of UTC."""
    edges = span.edges(g.now, timezone.utc)
    return {"items": operations().timeouts.due_chart(query.where(), edges), "next": None}


@api.route("POST", "/timeouts/bulk/preview", TimeoutsPreview)
def preview_timeouts(body: TimeoutsChange) -> object:
    """What a change to every matching timeout would touch."""
    return body.preview(g.now)


@api.route("POST", "/timeouts/bulk", Progress, errors=(409,))
def change_timeouts(body: ApplyToTimeouts) -> object:
    """Make a previewed change. Repeat the request until it is done."""
    return progress_of(body, body, TimeoutQuery)


@api.route("GET", "/timeouts/<id>", TimeoutDetail, errors=(404,))
def get_timeout(id: str) -> object:
    """A timeout and its history."""
    return operations().timeouts.get(id)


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
    """Cancel a timeout."""
    operations().timeouts.cancel(id, **body.model_dump())


@api.route("GET", "/sagas", Page[Saga])
def list_sagas(query: SagaQuery, paging: Paging) -> object:
    """Sagas, by key."""
    return operations().sagas.list(query.where(), **paging.model_dump())


@api.route("GET", "/sagas/find", SagaDetail, errors=(404,))
def find_saga(query: SagaKey) -> object:
    """A saga's state, timeouts, unfinished messages and timeline, by its type and key."""
    return operations().sagas.get(query.saga, query.key)


@api.route("GET", "/sagas/<id>", SagaDetail, errors=(404,))
def get_saga(id: str) -> object:
    """The same, by its id."""
    return operations().sagas.get_by_id(id)


@api.route("GET", "/failed", Page[StoredMessage])
def list_failed(query: FailedQuery, paging: Paging) -> object:
    """Failed messages."""
    return operations().failed.list(query.where(), **paging.model_dump())


@api.route("POST", "/failed/bulk/preview", FailedPreview)
def preview_failed(body: FailedQuery) -> object:
    """What retrying or discarding every matching message would touch."""
    return operations().failed.preview(body.where(), "retry", g.now)


@api.route("POST", "/failed/bulk", Progress, errors=(409,))
def change_failed(body: ApplyToFailed) -> object:
    """Retry or discard the previewed messages. Repeat the request until it is done."""
    return progress_of(body, body, FailedQuery)


@api.route("GET", "/failed/<path:id>", StoredMessage, errors=(404,))
def get_failed(id: str, query: Entry) -> object:
    """A failed message, with its traceback."""
    return operations().failed.get(id, query.entry)


@api.route("POST", "/failed/<path:id>/retry", errors=_CHANGE)
def retry(id: str, body: Retry) -> None:
    """Put a failed message back in line, with a new body if one is given."""
    operations().failed.decide(
        "retry",
        id,
        body.entry,
        body=as_text(body.body),
        failed_at=body.expected_failed_at,
        allow_ended=body.allow_ended,
    )


@api.route("POST", "/failed/<path:id>/discard", errors=_CHANGE)
def discard(id: str, body: Decision) -> None:
    """Drop a failed message for good."""
    operations().failed.decide("discard", id, body.entry, failed_at=body.expected_failed_at)


add_bulk_routes(api)
