"""The timeout pages. `g.operations.timeouts` is one endpoint's, or the monitor's whole fleet."""

from datetime import datetime
from typing import Any
from uuid import UUID

from flask import Blueprint, g, redirect, request, url_for
from werkzeug import Response

from celery_sagas.admin.console.web.chart import Span
from celery_sagas.admin.console.web.inputs import (
    Change,
    Paging,
    Reschedule,
    edited,
    read_form,
    read_query,
    refuse_unknown,
    selection,
)
from celery_sagas.admin.console.web.shell import COUNT_CAP, page
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound
from celery_sagas.api.timeouts import SLEEP
from celery_sagas.operations.base import AlreadyMade
from celery_sagas.operations.paging import Page
from celery_sagas.timeouts.models import TimeoutFilter, TimeoutHistoryFilter

_NOT_IN_HISTORY = TimeoutFilter.model_fields.keys() - TimeoutHistoryFilter.model_fields.keys()


class TimeoutPages:
    def __init__(self, query: type[TimeoutFilter], tabs: tuple[str, ...]) -> None:
        self._query, self._tabs = query, tabs
        self.blueprint = Blueprint("timeouts", __name__, url_prefix="/timeouts")
        self.blueprint.get("")(self.index)
        self.blueprint.get("/history")(self.history)
        self.blueprint.get("/chart")(self.chart)
        self.blueprint.get("/<path:id>")(show)
        self.blueprint.post("/<path:id>")(change)

    def index(self) -> Response:
        return self._list("timeouts.html", g.operations.timeouts.page)

    def history(self) -> Response:
        refuse_unknown([name for name in self._query.model_fields if name not in _NOT_IN_HISTORY])
        return self._list("history.html", g.operations.timeouts.recent_changes)

    def chart(self) -> Response:
        """Fetched by the list after it has loaded: the chart counts every row, and it does not."""
        span = read_form(Span, request.args)
        edges = span.edges(g.now, g.zone)
        where = self._where().model_copy(update={"due_after": None, "due_before": None})
        counts = [bucket.count for bucket in g.operations.timeouts.due_chart(where, edges)]
        return page("chart.html", span=span.span, bars=span.bars(edges, counts, g.zone))

    def _where(self) -> TimeoutFilter:
        where = selection(self._query, read_query(self._query))
        return where.model_copy(update={"status": where.status or "pending"})

    def _list(self, template: str, fetch: Any) -> Response:
        if id := _timeout_with_id(request.args.get("key", "").strip()):
            return redirect(url_for(".show", id=id))
        try:
            where = self._where()
            found = fetch(where, **read_form(Paging, request.args).model_dump())
        except InvalidArgument as error:
            counts = dict.fromkeys(self._tabs)
            return page(template, 422, found=Page([]), counts=counts, error=str(error))
        counts = {tab: _count(where, tab) for tab in self._tabs}
        return page(template, found=found, counts=counts, error=None)


def show(id: str) -> Response:
    return _timeout_page(id, 200)


class _InThePast(Exception):
    def __init__(self, due: datetime) -> None:
        self.due = due


class _IsASleep(Exception):
    """Cancelling it may fail its workflow, and the operator has not been told so."""


def change(id: str) -> Response:
    action = request.form.get("action", "")
    try:
        _apply(id, action)
    except AlreadyMade:
        pass
    except _InThePast as warning:
        return _timeout_page(id, 409, past=warning.due)
    except _IsASleep:
        return _timeout_page(id, 409, asks_of_sleep=True)
    except InvalidArgument as error:
        return _timeout_page(id, 422, error=str(error))
    except ChangeRejected as rejection:
        seen = request.form.get("expected_version", 0, type=int)
        return _timeout_page(id, 409, rejection=rejection, seen=seen)
    return redirect(url_for(".show", id=id, done=action, back=request.args.get("back")), 303)


def _apply(id: str, action: str) -> None:
    timeouts = g.operations.timeouts
    form, timeout = read_form(Reschedule, request.form), timeouts.detail(id).timeout
    form.payload = edited("payload", lambda: timeout.payload if timeout else b"")
    conditions = form.model_dump(include=set(Change.model_fields))
    if action == "reschedule":
        timeouts.reschedule(id, **_move(form, timeout))
    elif action == "trigger" and (form.at or form.by):
        raise InvalidArgument(
            "Trigger now would ignore the time that you typed. Clear it, or save it."
        )
    elif action == "trigger":
        timeouts.trigger(id, message=form.payload, **conditions)
    elif action == "cancel":
        if timeout and timeout.type == SLEEP and request.form.get("warned") != "sleep":
            raise _IsASleep
        timeouts.cancel(id, **conditions)
    else:
        raise InvalidArgument(f"{action!r} is not an action. Choose reschedule, trigger or cancel.")


def _move(form: Reschedule, timeout: Any) -> dict[str, Any]:
    arguments = form.arguments()
    if timeout is None or form.expected_version not in (None, timeout.version):
        return arguments  # The change will be rejected, which says more than any warning.
    if shift := form.shift():
        due = shift.applied_to(timeout.due_at)
        arguments |= {"at": due, "by": None, "expected_version": timeout.version}
    # The warning holds for the time that it was about, and not for another typed since.
    warned = request.form.get("warned", "").split() == (form.at or form.by or "").split()
    if arguments["at"] and arguments["at"] < g.now and not warned:
        raise _InThePast(arguments["at"])
    return arguments


def _timeout_page(id: str, status: int, **notes: Any) -> Response:
    context = {"error": None, "rejection": None, "past": None, "asks_of_sleep": False, **notes}
    return page("timeout.html", status, detail=g.operations.timeouts.detail(id), **context)


def _timeout_with_id(text: str) -> str | None:
    """An id copied from a log goes in the same box as a key, which may be a UUID too."""
    try:
        return str(g.operations.timeouts.detail(str(UUID(text))).id)
    except (ValueError, NotFound):
        return None


def _count(where: TimeoutFilter, status: Any) -> int:
    where = where.model_copy(update={"status": status})
    count: int = g.operations.timeouts.count(where, up_to=COUNT_CAP)
    return count
