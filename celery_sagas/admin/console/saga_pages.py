"""The list of sagas, and one saga's page."""

from typing import Any

from flask import Blueprint, g, redirect, request, url_for
from werkzeug import Response

from celery_sagas.admin.console.queries import Resume, ToStep, operations
from celery_sagas.admin.console.time_axis import TimeAxis
from celery_sagas.admin.console.web.addresses import link
from celery_sagas.admin.console.web.display import is_text
from celery_sagas.admin.console.web.inputs import Paging, edited, read_form, read_query
from celery_sagas.admin.console.web.shell import page
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotIndexed
from celery_sagas.instances.changes import MEANINGS, Action, SagaChange
from celery_sagas.instances.models import Instance, InstanceFilter
from celery_sagas.operations.base import AlreadyMade
from celery_sagas.operations.paging import Page

sagas = Blueprint("sagas", __name__, url_prefix="/sagas")


class _Form(Resume):
    action: Action
    to: int | None = None
    undo: bool | None = None
    force: bool = False


@sagas.app_template_global()
def saga_address(saga: Instance, **query: Any) -> str:
    """By its key, which outlives the instance, if an address can hold that."""
    if saga.id and not is_text(saga.key):
        return url_for("sagas.show", id=saga.id, **query)
    return url_for("sagas.find", saga=saga.saga_type, key=saga.key, lookup=saga.lookup, **query)


@sagas.get("", endpoint="index")
def list_sagas() -> Response:
    try:
        where = read_query(InstanceFilter)
        found = operations().sagas.page(where, **read_form(Paging, request.args).model_dump())
    except (InvalidArgument, NotIndexed) as error:
        return page("sagas.html", 422, found=Page([]), lookups=[], error=str(error))
    lookups = [*operations().sagas.lookups_holding(where)] if where.key and not where.where else []
    if len(lookups) == 1 and not found.items:
        return redirect(link(key=None, where=lookups[0]))
    return page("sagas.html", found=found, lookups=lookups, error=None)


@sagas.get("/find", endpoint="find")
def find_saga() -> Response:
    return _saga_page(_by_key(), 200)


@sagas.get("/<id>", endpoint="show")
def show_saga(id: str) -> Response:
    return _saga_page(operations().sagas.find(id), 200)


@sagas.post("/find", endpoint="change_key")
def change_unstarted() -> Response:
    if (saga := _by_key()).id:
        return _saga_page(saga, 409, rejection="It has started since your page was shown.")
    return _change(saga)


@sagas.post("/<id>", endpoint="change")
def change_saga(id: str) -> Response:
    return _change(operations().sagas.find(id))


@sagas.post("/<id>/export", endpoint="export")
def export_saga(id: str) -> Response:
    saga = operations().sagas.find(id)
    named = {"Content-Disposition": f'attachment; filename="{saga.id}.json"'}
    return Response(operations().sagas.export(*saga.address), 200, named, "application/json")


def _by_key() -> Instance:
    given = request.args
    return operations().sagas.find(given["saga"], given["key"], given.get("lookup"))


def _change(saga: Instance) -> Response:
    try:
        form = read_form(_Form, request.form)
        state = edited("state", lambda: operations().sagas.editable(saga).encode())
        if form.action == "edit" and state is None:
            raise InvalidArgument("The state in the box is as it was, so there is nothing to save.")
        # A busy saga must be easy to pause.
        version = None if form.action in ("pause", "resume") else form.expected_version
        shifts = form.shift_timeouts and form.action == "resume"
        change = SagaChange(form.action, shifts, {}, state, form.to, form.undo, form.force)
        operations().sagas.change(saga, change, expected_version=version, reason=form.reason)
    except AlreadyMade:
        pass
    except InvalidArgument as error:
        return _saga_page(saga, 422, error=str(error))
    except ChangeRejected as rejection:
        return _saga_page(saga, 409, rejection=rejection.detail)
    return redirect(saga_address(saga, done=form.action, back=request.args.get("back")), 303)


def _saga_page(saga: Instance, status: int, **notes: Any) -> Response:
    detail = operations().sagas.detail(saga, timeline=False)
    story = operations().journals.of(saga.address, **read_form(Paging, request.args).model_dump())
    can_edit = saga.status in ("live", "paused") and detail.state is not None
    is_editing = can_edit and ("edit" in request.args or request.form.get("action") == "edit")
    rewind = None
    if (to := request.args.get("rewind") or request.form.get("to")) and not g.read_only:
        try:
            rewind = operations().sagas.rewind_preview(saga, read_form(ToStep, {"to": to}).to)
        except (InvalidArgument, ChangeRejected) as refusal:
            notes = notes or {"error": getattr(refusal, "detail", str(refusal))}
    return page(
        "saga.html",
        status,
        detail=detail,
        story=story,
        axis=TimeAxis(detail.steps, g.now) if detail.steps else None,
        rewind=rewind,
        meanings=MEANINGS,
        can_edit=can_edit,
        editing=operations().sagas.editable(saga) if is_editing else None,
        **{"error": None, "rejection": None, **notes},
    )
