"""Bulk changes: a preview, a confirmation, then the stored change's own page.

`g.operations.bulk` is a `Bulk`. Each kind of target brings a form and a template.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal

from flask import Blueprint, g, redirect, request, url_for
from pydantic import AwareDatetime, Field, Json
from werkzeug import Response

from celery_sagas.admin.console.web.addresses import query_string
from celery_sagas.admin.console.web.inputs import (
    Input,
    Move,
    Paging,
    Reasoned,
    read_form,
    read_query,
    refuse_unknown,
    selection,
    typed_time,
)
from celery_sagas.admin.console.web.shell import page
from celery_sagas.api.errors import ChangeRejected, InvalidArgument
from celery_sagas.operations.bulk import REMEMBERED, Bulk, Order, Preview
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.filters import Filter
from celery_sagas.timeouts.bulk import BulkChange
from celery_sagas.timeouts.models import TimeoutFilter

# How long one request works on a bulk change: well inside any proxy's or WSGI server's limit.
SLICE_SECONDS = 2.0
# A page goes on by itself only with a change that was being worked on this recently.
_STILL_GOING = timedelta(seconds=30)


class Many(Input):
    """A filter and a change. `as_of` is the moment of the preview."""

    def is_complete(self) -> bool:
        """False if the operator has more to fill in before there is anything to preview."""
        return True

    def preview(self, as_of: datetime) -> Preview[Any]:
        raise NotImplementedError

    def order(self, as_of: datetime) -> Order:
        raise NotImplementedError


class Previewed(Reasoned):
    as_of: AwareDatetime = Field(description="From the preview. Anything newer is left alone.")


class Confirmation(Previewed):
    total: int = Field(0, ge=0, lt=2**31)
    # The ids of the first that the preview matched, as JSON.
    seen: Json[Annotated[list[str], Field(max_length=REMEMBERED)]] = []


class TimeoutsChange(TimeoutFilter, Move, Many):
    FILTER: ClassVar[type[TimeoutFilter]] = TimeoutFilter

    action: Literal["reschedule", "trigger", "cancel"]
    run: str = Field("", description="A new name, to make a change again that was made before.")

    def is_complete(self) -> bool:
        return self.action != "reschedule" or bool(self.at or self.by)

    def change(self) -> BulkChange:
        by = self.shift()
        return BulkChange(self.action, typed_time(self.at), by, self.run, self.again())

    def again(self) -> bool:
        return False

    def preview(self, as_of: datetime) -> Preview[Any]:
        preview: Preview[Any] = g.operations.timeouts.preview(
            selection(self.FILTER, self), self.change(), as_of
        )
        return preview

    def order(self, as_of: datetime) -> Order:
        order: Order = g.operations.timeouts.order(
            selection(self.FILTER, self), self.change(), as_of
        )
        return order


class TimeoutsForm(TimeoutsChange):
    """A page changes all that it shows, unless told to spare what has had the change before."""

    spare: bool = False

    def again(self) -> bool:
        return not self.spare


@dataclass(frozen=True)
class BulkKind:
    path: str
    """Its list is at /path, as the blueprint of that name, and its preview at /path/bulk."""
    plural: str
    """Also its `Order.kind`."""
    filters: type[Filter]
    form: type[Many]
    actions: Mapping[str, str]
    """What each one does, in a sentence."""


TIMEOUTS = BulkKind(
    "timeouts",
    "timeouts",
    TimeoutFilter,
    TimeoutsForm,
    {
        "reschedule": "Each is moved once, and its history records it.",
        "trigger": "Each fires as soon as a worker can take it. "
        "If it repeats, this uses up its next occurrence.",
        "cancel": "They will never fire. This cannot be undone.",
    },
)


def bulk() -> Bulk[Any]:
    current: Bulk[Any] = g.operations.bulk
    return current


def work_on(id: str) -> BulkRow:
    return bulk().work(id, SLICE_SECONDS)


class BulkPages:
    """The preview of each kind is the template `bulk_<path>.html`."""

    def __init__(self, kinds: Sequence[BulkKind]) -> None:
        self._kinds = {kind.plural: kind for kind in kinds}
        self.blueprint = Blueprint("bulk", __name__)
        self.blueprint.get("/bulk")(self.index)
        self.blueprint.get("/bulk/<id>")(self.show)
        self.blueprint.post("/bulk/<id>")(self.go_on)
        for kind in kinds:
            view = partial(_preview_or_start, kind)
            self.blueprint.add_url_rule(
                f"/{kind.path}/bulk", kind.path, view, methods=["GET", "POST"]
            )

    def index(self) -> Response:
        found = bulk().list(**read_query(Paging).model_dump())
        return page("bulk_list.html", found=found)

    def show(self, id: str) -> Response:
        row = bulk().get(id)
        kind = self._kinds.get(row.kind)
        going = row.status == "unfinished" and g.now - row.updated_at < _STILL_GOING
        return page(
            "progress.html",
            row=row,
            path=kind and kind.path,
            left=bulk().left_alone(id, **read_form(Paging, request.args).model_dump()),
            working=going and "working" in request.args and not g.read_only,
            back=kind and _list_address(kind, row.filters),
        )

    def go_on(self, id: str) -> Response:
        return _to_page_of(bulk().stop(id) if request.form.get("action") == "stop" else work_on(id))


def _preview_or_start(kind: BulkKind) -> Response:
    refuse_unknown([*kind.form.model_fields, "reason", "edit"])
    if request.method != "POST":
        return _preview(kind, 200)
    try:
        confirmed = read_form(Confirmation, request.form)
        # "+2h" must mean the instant that the preview showed.
        g.typed_at = confirmed.as_of
        row = bulk().start(
            read_form(kind.form, request.form).order(confirmed.as_of),
            filters=_filters(kind),
            previewed=confirmed.total,
            seen=confirmed.seen,
            reason=confirmed.reason,
        )
    except (InvalidArgument, ChangeRejected) as error:
        g.typed_at = g.now
        refusal = (409, error.detail) if isinstance(error, ChangeRejected) else (422, str(error))
        return _preview(kind, *refusal)
    return _to_page_of(row)


def _preview(kind: BulkKind, status: int, error: str | None = None) -> Response:
    fields = {"action": next(iter(kind.actions)), **request.values.to_dict()}
    if fields["action"] not in kind.actions:
        choices = " or ".join(kind.actions)
        raise InvalidArgument(f"{fields['action']!r} is not an action. Choose {choices}.")
    filters = _filters(kind)
    shown: dict[str, Any] = {"preview": None}
    try:
        form = read_form(kind.form, fields)
        if form.is_complete() and "edit" not in fields:
            order = form.order(g.now)
            shown = {
                "preview": form.preview(g.now),
                "seen": json.dumps([str(id) for id, _ in islice(order.targets, REMEMBERED)]),
                "order": order,
                "rivals": bulk().rivals(order),
                "chosen": form.model_dump(exclude_defaults=True),
            }
    except InvalidArgument as refusal:
        status, error = 422, str(refusal)
    context = {"filters": filters, "back": _list_address(kind, filters), **shown}
    template = f"bulk_{kind.path}.html"
    return page(template, status, kind=kind, action=fields["action"], error=error, **context)


def _filters(kind: BulkKind) -> dict[str, Any]:
    return read_form(kind.filters, request.values).model_dump(exclude_defaults=True)


def _list_address(kind: BulkKind, filters: dict[str, Any]) -> str:
    own = {name: value for name, value in filters.items() if name in kind.filters.model_fields}
    return url_for(f"{kind.path}.index") + query_string(own)


def _to_page_of(row: BulkRow) -> Response:
    working = "1" if row.status == "unfinished" else None
    return redirect(url_for("bulk.show", id=row.id, working=working), 303)
