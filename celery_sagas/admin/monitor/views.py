"""The monitor's own pages, and its JSON API. The timeout pages are the console's."""

from contextlib import suppress
from datetime import datetime, timezone
from typing import Literal

from flask import Blueprint, g, redirect, request
from pydantic import AwareDatetime
from werkzeug import Response

from celery_sagas.admin.console.web.addresses import link
from celery_sagas.admin.console.web.api import Api
from celery_sagas.admin.console.web.bulk_api import Progress, add_bulk_routes, progress_of
from celery_sagas.admin.console.web.bulk_pages import Previewed, TimeoutsChange, TimeoutsForm
from celery_sagas.admin.console.web.chart import Span
from celery_sagas.admin.console.web.inputs import (
    Change,
    Input,
    Paging,
    Reschedule,
    read_form,
    read_query,
    selection,
)
from celery_sagas.admin.console.web.metrics import gauges
from celery_sagas.admin.console.web.shell import page
from celery_sagas.admin.monitor.fleet import Fleet
from celery_sagas.admin.monitor.results import (
    Answers,
    Event,
    FleetPreview,
    Operation,
    Parked,
    Status,
    Timeout,
    TimeoutDetail,
)
from celery_sagas.admin.monitor.selection import FleetFilter, FleetHistoryFilter
from celery_sagas.api.errors import NotFound
from celery_sagas.operations.paging import Page
from celery_sagas.timeouts.models import DueBucket

pages = Blueprint("fleet", __name__)
api = Api("celery-sagas monitor")
_REFUSALS = (404, 409)


class FleetChange(FleetFilter, TimeoutsChange):
    FILTER = FleetFilter


class FleetForm(FleetChange, TimeoutsForm):
    pass


class ApplyToFleet(FleetChange, Previewed):
    pass


class OperationQuery(Paging):
    status: Literal["requested", "applied", "rejected", "unanswered"] | None = None
    timeout_id: str | None = None
    bulk_id: str | None = None


class Shown(Input):
    as_of: AwareDatetime


class Syncing(Input):
    endpoint: str
    action: Literal["sync", "stop"] = "sync"


def fleet() -> Fleet:
    current: Fleet = g.operations
    return current


@pages.get("/")
def overview() -> Response:
    return page("overview.html", status=fleet().status(), unfinished=fleet().bulk.unfinished())


@pages.post("/sync")
def sync() -> Response:
    asked = read_form(Syncing, request.form)
    (fleet().sync if asked.action == "sync" else fleet().stop_syncing)(asked.endpoint)
    return redirect(link(".overview"), 303)


@pages.get("/operations")
def operations() -> Response:
    found = fleet().timeouts.operations(**read_query(OperationQuery).model_dump())
    return page("operations.html", found=found)


@pages.get("/parked")
def parked() -> Response:
    return page("parked.html", found=fleet().parked(**read_form(Paging, request.args).model_dump()))


@pages.get("/parked/<id>")
def download(id: str) -> Response:
    attached = {"Content-Disposition": "attachment; filename=parked-message.txt"}
    return Response(fleet().parked_body(id), mimetype="text/plain", headers=attached)


@pages.post("/parked")
def discard() -> Response:
    after = None
    if "id" in request.form:
        after = request.args.get("after")
        # After a double click, or a colleague's, it is gone as asked.
        with suppress(NotFound):
            fleet().discard_parked(request.form["id"])
    else:
        fleet().discard_all_parked(read_form(Shown, request.form).as_of)
    return redirect(link(".parked", done="discard", after=after), 303)


@pages.get("/metrics")
def metrics() -> Response:
    status = fleet().status()

    def age(moment: datetime | None) -> float:
        return max((status.now - moment).total_seconds(), 0) if moment else 0

    meanings = {
        "monitor_pending_timeouts": "Timeouts that have yet to fire.",
        "monitor_overdue_timeouts": "Timeouts five minutes late or more.",
        "monitor_timeout_lateness_seconds": "How late the most overdue pending timeout is.",
        "monitor_endpoint_silent": "1 if the endpoint does not answer requests for snapshots.",
        "monitor_unsent_operations": "Operations that the broker has not taken.",
        "monitor_unanswered_operations": "The last day's operations with no answer in 10 minutes.",
        "monitor_parked_messages": "Messages that could not be read as reports.",
        "monitor_waiting_reports": "Reports that are still on the broker's queue.",
        "monitor_problems": "What the monitors cannot do, or 1 if none is running.",
    }
    names = list(meanings)
    waiting, problems = status.waiting_reports, len(status.problems)
    own = (status.unsent, status.unanswered, status.parked, waiting, problems)
    values = {
        each.name: dict(
            zip(
                names[:4],
                (each.pending, each.overdue, age(each.next_due), int(each.is_silent)),
                strict=True,
            )
        )
        for each in status.endpoints
    }
    return gauges(meanings, {**values, "": dict(zip(names[4:], own, strict=True))})


@api.route("GET", "/status", Status)
def get_status() -> object:
    """Each endpoint's pending and overdue timeouts, and the monitor's own health."""
    return fleet().status()


@api.route("POST", "/endpoints/<path:name>/sync")
def sync_endpoint(name: str) -> None:
    """Compare the endpoint's whole list now. `/api/status` shows how far that is."""
    fleet().sync(name)


@api.route("POST", "/endpoints/<path:name>/stop-syncing")
def stop_syncing(name: str) -> None:
    """Ask a retired endpoint for no more snapshots."""
    fleet().stop_syncing(name)


@api.route("GET", "/timeouts", Page[Timeout])
def list_timeouts(query: FleetFilter, paging: Paging) -> object:
    """Pending timeouts, soonest first."""
    return fleet().timeouts.page(selection(FleetFilter, query), **paging.model_dump())


@api.route("GET", "/timeouts/history", Page[Event])
def timeout_history(query: FleetHistoryFilter, paging: Paging) -> object:
    """The reports, newest first."""
    return fleet().timeouts.recent_changes(query, **paging.model_dump())


@api.route("GET", "/timeouts/chart", Page[DueBucket])
def due_chart(query: FleetFilter, span: Span) -> object:
    """How many timeouts fall due in each hour, day or month of UTC."""
    edges = span.edges(g.now, timezone.utc)
    return Page([*fleet().timeouts.due_chart(selection(FleetFilter, query), edges)])


@api.route("POST", "/timeouts/bulk/preview", FleetPreview)
def preview_timeouts(body: FleetChange) -> object:
    """What a change to every matching timeout would touch."""
    return body.preview(g.now)


@api.route("POST", "/timeouts/bulk", Progress, errors=(409,))
def change_timeouts(body: ApplyToFleet) -> object:
    """Store an operation for each previewed timeout. Repeat the request until it is done."""
    return progress_of(body, body, FleetFilter)


@api.route("GET", "/timeouts/<path:id>", TimeoutDetail, errors=(404,))
def get_timeout(id: str) -> object:
    """A timeout, its history and its latest operations."""
    return fleet().timeouts.detail(id)


@api.route("POST", "/timeouts/<path:id>/reschedule", Operation, status=202, errors=_REFUSALS)
def reschedule(id: str, body: Reschedule) -> object:
    """Ask the endpoint to move a timeout, replace its payload, or both."""
    return fleet().timeouts.reschedule(id, **body.arguments())


@api.route("POST", "/timeouts/<path:id>/trigger", Operation, status=202, errors=_REFUSALS)
def trigger(id: str, body: Change) -> object:
    """Ask the endpoint to make a timeout due now."""
    return fleet().timeouts.trigger(id, **body.model_dump())


@api.route("POST", "/timeouts/<path:id>/cancel", Operation, status=202, errors=_REFUSALS)
def cancel(id: str, body: Change) -> object:
    """Ask the endpoint to cancel a timeout."""
    return fleet().timeouts.cancel(id, **body.model_dump())


@api.route("GET", "/operations", Page[Operation])
def list_operations(query: OperationQuery) -> object:
    """The changes that were asked for here, newest first."""
    return fleet().timeouts.operations(**query.model_dump())


@api.route("GET", "/operations/<id>", Operation, errors=(404,))
def get_operation(id: str) -> object:
    """Whether a change is requested, applied, rejected or unanswered."""
    return fleet().timeouts.operation(id)


add_bulk_routes(api)


@api.route("GET", "/bulk/<id>/answers", Answers, errors=(404,))
def get_answers(id: str) -> object:
    """How many of a bulk change's operations have each status."""
    return fleet().timeouts.answers(fleet().bulk.get(id).id)


@api.route("GET", "/parked", Page[Parked])
def list_parked(paging: Paging) -> object:
    """Messages that could not be read as reports, newest first."""
    return fleet().parked(**paging.model_dump())


@api.route("POST", "/parked/<id>/discard", errors=(404,))
def discard_parked(id: str) -> None:
    """Drop a parked message for good."""
    fleet().discard_parked(id)
