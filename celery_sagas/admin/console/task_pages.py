"""The calls that sagas wait for, and the tasks that wait for their time."""

from typing import Any, Literal

from flask import Blueprint, g, redirect, request
from werkzeug import Response

from celery_sagas.admin.console.queries import Fail, operations
from celery_sagas.admin.console.web.addresses import back_to
from celery_sagas.admin.console.web.display import clock
from celery_sagas.admin.console.web.inputs import (
    Paging,
    SignedMove,
    read_form,
    read_query,
    refuse_unknown,
    typed_time,
)
from celery_sagas.admin.console.web.shell import page
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound
from celery_sagas.calls.models import CallFilter, inline_note
from celery_sagas.calls.operations import CallChange
from celery_sagas.operations.base import AlreadyMade
from celery_sagas.operations.paging import Page
from celery_sagas.schedules.models import ScheduleFilter, status_of
from celery_sagas.schedules.prompts import prompts

calls = Blueprint("calls", __name__, url_prefix="/calls")
schedules = Blueprint("schedules", __name__, url_prefix="/schedules")


class _CallForm(Fail):
    action: Literal["retry", "resolve", "fail"]
    result: str | None = None


class _ScheduleForm(SignedMove):
    action: Literal["reschedule", "trigger", "run_now", "skip", "pause", "resume", "cancel"]
    # The time in the past that the page warned of.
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
    return _call_page(id)


def _call_page(id: str, status: int = 200, error: str | None = None) -> Response:
    call = operations().calls.detail(id)
    return page("call.html", status, call=call, inline=inline_note(call), error=error)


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
        return _call_page(id, 422, str(error))
    return redirect(back_to(".index", done=form.action), 303)


@schedules.get("", endpoint="index")
def list_schedules() -> Response:
    tasks, paging = operations().schedules, read_form(Paging, request.args)
    if request.args.get("view") == "history":
        refuse_unknown(["view"])
        return page("schedule_history.html", found=tasks.recent_changes(**paging.model_dump()))
    query = read_query(ScheduleFilter)
    found = tasks.page(query, **paging.model_dump())
    is_gone = bool(query.key and not found.items and tasks.history(query.key))
    return page("schedules.html", found=found, is_gone=is_gone, status_of=status_of)


@schedules.get("/<path:id>", endpoint="show")
def show_schedule(id: str) -> Response:
    return _schedule_page(id, 200)


@schedules.post("/<path:id>", endpoint="change")
def change_schedule(id: str) -> Response:
    tasks = operations().schedules
    try:
        form = read_form(_ScheduleForm, request.form)
        operations().check_not_made()
        task = tasks.detail(id)
        version = task.version if form.expected_version is None else form.expected_version
        change: dict[str, Any] = {"expected_version": version, "reason": form.reason}
        if form.action == "reschedule":
            shift = form.shift()
            change["at"] = due = shift.applied_to(task.due_at) if shift else typed_time(form.at)
            is_new_past = due and due < g.now and form.warned != f"{form.at or form.by}"
            if is_new_past and version == task.version:
                return _schedule_page(id, 200, past=due, warned=form.at or form.by)
        getattr(tasks, form.action)(task, **change)
    except AlreadyMade:
        pass
    except (ChangeRejected, NotFound):
        problem = "Nothing was changed: the task has run or been changed since your page was shown."
        return _schedule_page(id, 409, error=problem)
    except InvalidArgument as error:
        return _schedule_page(id, 422, error=str(error))
    return redirect(back_to(".index", done=form.action), 303)


def _schedule_page(id: str, status: int, **notes: Any) -> Response:
    """Show a task or, once it no longer waits, its history."""
    tasks = operations().schedules
    context = {"error": None, "past": None, "warned": None, **notes}
    try:
        task = tasks.detail(id)
    except NotFound:
        if not (history := tasks.shown_history(id)):
            raise
        return page("schedule_gone.html", status, history=history, **context)
    context |= {"status_of": status_of, "prompts": prompts(task, clock)}
    return page("schedule.html", status, task=task, history=tasks.shown_history(task), **context)
