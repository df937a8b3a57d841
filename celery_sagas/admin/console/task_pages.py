"""The calls that sagas wait for, and the tasks that wait for their time."""

from typing import Any, Literal

from flask import Blueprint, g, redirect, request
from werkzeug import Response

from celery_sagas.admin.console.queries import Fail, operations
from celery_sagas.admin.console.web.addresses import back_to
from celery_sagas.admin.console.web.inputs import Move, Paging, read_form, read_query, typed_time
from celery_sagas.admin.console.web.shell import page
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.calls.models import CallFilter
from celery_sagas.calls.operations import CallChange
from celery_sagas.operations.base import AlreadyMade
from celery_sagas.operations.paging import Page
from celery_sagas.schedules.models import ScheduleFilter

calls = Blueprint("calls", __name__, url_prefix="/calls")
schedules = Blueprint("schedules", __name__, url_prefix="/schedules")


class _CallForm(Fail):
    action: Literal["retry", "resolve", "fail"]
    result: str | None = None


class _ScheduleForm(Move):
    action: Literal["reschedule", "trigger", "cancel"]
    # The due time that the page showed, and the time in the past that it warned of.
    seen: str | None = None
    warned: str | None = None


@calls.get("", endpoint="index")
def list_calls() -> Response:
    try:
        where = read_query(CallFilter)
        found = operations().calls.page(where, **read_form(Paging, request.args).model_dump())
    except InvalidArgument as error:
        return page("calls.html", 422, found=Page([]), error=str(error))
    return page("calls.html", found=found, error=None)


@calls.get("/<id>", endpoint="show")
def show_call(id: str) -> Response:
    return page("call.html", call=operations().calls.detail(id), error=None)


@calls.post("/<id>", endpoint="change")
def change_call(id: str) -> Response:
    try:
        form = read_form(_CallForm, request.form)
        operations().check_not_made()
        result = form.result if form.action == "resolve" else None
        change = CallChange(form.action, result, form.error if form.action == "fail" else None)
        operations().calls.change(id, change, reason=form.reason)
    except AlreadyMade:
        pass
    except InvalidArgument as error:
        return page("call.html", 422, call=operations().calls.detail(id), error=str(error))
    return redirect(back_to(".index", done=form.action), 303)


@schedules.get("", endpoint="index")
def list_schedules() -> Response:
    query, paging = read_query(ScheduleFilter), read_form(Paging, request.args)
    return page("schedules.html", found=operations().schedules.page(query, **paging.model_dump()))


@schedules.get("/<path:id>", endpoint="show")
def show_schedule(id: str) -> Response:
    return _schedule_page(id, 200)


@schedules.post("/<path:id>", endpoint="change")
def change_schedule(id: str) -> Response:
    tasks = operations().schedules
    try:
        form = read_form(_ScheduleForm, request.form)
        operations().check_not_made()
        if form.seen not in (None, (task := tasks.detail(id)).due_at.isoformat()):
            problem = "Nothing was changed: the task has moved since your page was shown."
            return _schedule_page(id, 409, error=problem)
        if form.action == "reschedule":
            shift = form.shift()
            due = shift.applied_to(task.due_at) if shift else typed_time(form.at)
            if due and due < g.now and form.warned != (typed := f"{form.at or form.by}"):
                return _schedule_page(id, 200, past=due, warned=typed)
            tasks.reschedule(task, at=due)
        else:
            (tasks.trigger if form.action == "trigger" else tasks.cancel)(task)
    except AlreadyMade:
        pass
    except InvalidArgument as error:
        return _schedule_page(id, 422, error=str(error))
    return redirect(back_to(".index", done=form.action), 303)


def _schedule_page(id: str, status: int, **notes: Any) -> Response:
    context = {"error": None, "past": None, "warned": None, **notes}
    task = (tasks := operations().schedules).detail(id)
    return page("schedule.html", status, task=task, history=tasks.shown_history(task), **context)
