"""The overview and the sagas."""

from flask import Blueprint, g, request
from werkzeug import Response

from celery_sagas.admin.console.queries import SagaQuery, operations
from celery_sagas.admin.console.web.inputs import Paging, read_form
from celery_sagas.admin.console.web.metrics import gauges
from celery_sagas.admin.console.web.shell import page

overview = Blueprint("overview", __name__)
sagas = Blueprint("sagas", __name__, url_prefix="/sagas")


@overview.get("/", endpoint="index")
def show_status() -> Response:
    return page(
        "overview.html",
        status=operations().status(zone=g.zone),
        unfinished=operations().bulk.unfinished(),
    )


@overview.get("/metrics")
def metrics() -> Response:
    status = operations().status()
    unhandled, late = status.age(status.oldest_unhandled), status.age(status.oldest_due)
    figures = {
        "backlog_messages": (status.backlog, "Messages that a worker could handle now."),
        "oldest_unhandled_seconds": (unhandled, "How long the oldest of those has waited."),
        "delayed_messages": (status.delayed, "Messages that wait for their time or a retry."),
        "held_messages": (status.held, "Messages that wait for their saga to start."),
        "failed_messages": (status.failed, "Messages in the failed list."),
        "pending_timeouts": (status.pending_timeouts, "Timeouts that have yet to fire."),
        "overdue_timeouts": (status.overdue_timeouts, "Timeouts five minutes late or more."),
        "failed_timeouts": (status.failed_timeouts, "Timeouts in the failed list."),
        "timeout_lateness_seconds": (late, "How late the latest pending timeout is."),
        "unsent_messages": (status.unsent, "Outbox rows that the broker should have by now."),
        "oldest_unsent_seconds": (status.age(status.oldest_unsent), "The oldest one's wait."),
    }
    return gauges(
        {name: meaning for name, (_, meaning) in figures.items()},
        {status.endpoint: {name: value for name, (value, _) in figures.items()}},
    )


@sagas.get("", endpoint="index")
def list_sagas() -> Response:
    where, paging = read_form(SagaQuery, request.args).where(), read_form(Paging, request.args)
    return page("sagas.html", found=operations().sagas.list(where, **paging.model_dump()))


@sagas.get("/find", endpoint="find")
def find_saga() -> Response:
    detail = operations().sagas.get(request.args["saga"], request.args["key"])
    return page("saga.html", detail=detail)


@sagas.get("/<id>", endpoint="show")
def show_saga(id: str) -> Response:
    return page("saga.html", detail=operations().sagas.get_by_id(id))
