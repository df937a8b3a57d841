"""The timeout pages. `g.operations.timeouts` is one endpoint's, or the monitor's whole fleet."""

from dataclasses import replace
from typing import Any
from uuid import UUID

from flask import Blueprint, g, redirect, request, url_for
from werkzeug import Response

from celery_sagas.admin.console.web.chart import Span
from celery_sagas.admin.console.web.display import is_untouched
from celery_sagas.admin.console.web.inputs import (
    Change,
    Paging,
    Reschedule,
    TimeoutQuery,
    read_form,
)
from celery_sagas.admin.console.web.shell import COUNT_CAP, page
from celery_sagas.admin.operations import BadInput, NotFound, Page, TimeoutFilter
from celery_sagas.api.errors import ChangeRejected


class TimeoutPages:
    def __init__(self, query: type[TimeoutQuery], tabs: tuple[str, ...]) -> None:
        self._query, self._tabs = query, tabs
        self.blueprint = Blueprint("timeouts", __name__, url_prefix="/timeouts")
        self.blueprint.get("")(self.index)
        self.blueprint.get("/history")(self.history)
        self.blueprint.get("/chart")(self.chart)
        self.blueprint.get("/<path:id>")(show)
        self.blueprint.post("/<path:id>")(change)

    def index(self) -> Response:
        return self._list("timeouts.html", g.operations.timeouts.list)

    def history(self) -> Response:
        return self._list("history.html", g.operations.timeouts.history)

    def chart(self) -> Response:
        """Fetched by the list after it has loaded: the chart counts every row, and it does not."""
        span = read_form(Span, request.args)
        edges = span.edges(g.now, g.zone)
        where = replace(self._where(), due_after=None, due_before=None)
        counts = [bucket.count for bucket in g.operations.timeouts.due_chart(where, edges)]
        return page("chart.html", span=span.span, bars=span.bars(edges, counts, g.zone))

    def _where(self) -> TimeoutFilter:
        where = read_form(self._query, request.args).where()
        return replace(where, status=where.status or "pending")

    def _list(self, template: str, fetch: Any) -> Response:
        if id := _timeout_with_id(request.args.get("key", "").strip()):
            return redirect(url_for(".show", id=id))
        try:
            where = self._where()
            found = fetch(where, **read_form(Paging, request.args).model_dump())
        except BadInput as error:
            counts = dict.fromkeys(self._tabs)
            return page(template, 422, found=Page([]), counts=counts, error=str(error))
        counts = {tab: _count(where, tab) for tab in self._tabs}
        return page(template, found=found, counts=counts, error=None)


def show(id: str) -> Response:
    return _timeout_page(id, 200)


def change(id: str) -> Response:
    action = request.form.get("action", "")
    try:
        _apply(id, action)
    except BadInput as error:
        return _timeout_page(id, 422, error=str(error), typed=request.form)
    except ChangeRejected as rejection:
        seen = request.form.get("expected_version", 0, type=int)
        return _timeout_page(id, 409, rejection=rejection, seen=seen)
    return redirect(url_for(".show", id=id, done=action), 303)


def _apply(id: str, action: str) -> None:
    timeouts = g.operations.timeouts
    if action == "reschedule":
        form = read_form(Reschedule, request.form)
        if _payload_untouched(id, form):
            form.payload = None
        timeouts.reschedule(id, **form.arguments())
    elif action in ("trigger", "cancel"):
        getattr(timeouts, action)(id, **read_form(Change, request.form).model_dump())
    else:
        raise BadInput(f"{action!r} is not an action. Choose reschedule, trigger or cancel.")


def _payload_untouched(id: str, form: Reschedule) -> bool:
    timeout = g.operations.timeouts.get(id).timeout
    return timeout is not None and is_untouched(str(form.payload), timeout.payload)


def _timeout_page(id: str, status: int, **notes: Any) -> Response:
    context = {"error": None, "rejection": None, "typed": {}, **notes}
    return page("timeout.html", status, detail=g.operations.timeouts.get(id), **context)


def _timeout_with_id(text: str) -> str | None:
    """An id copied from a log goes in the same box as a key, which may be a UUID too."""
    try:
        return str(g.operations.timeouts.get(str(UUID(text))).id)
    except (ValueError, NotFound):
        return None


def _count(where: TimeoutFilter, status: Any) -> int:
    count: int = g.operations.timeouts.count(replace(where, status=status), up_to=COUNT_CAP)
    return count
