"""The failed list, and one of its entries."""

from typing import Any, Literal

from flask import Blueprint, redirect, request
from werkzeug import Response

from celery_sagas.admin.console.queries import Decision, Entry, FailedPageFilter, operations
from celery_sagas.admin.console.web.addresses import back_to
from celery_sagas.admin.console.web.inputs import Paging, edited, read_form, read_query, selection
from celery_sagas.admin.console.web.shell import page
from celery_sagas.api.errors import ChangeRejected, InvalidArgument
from celery_sagas.failed.models import FailedFilter
from celery_sagas.operations.base import AlreadyMade
from celery_sagas.operations.paging import Page

failed = Blueprint("failed", __name__, url_prefix="/failed")

# The list groups no more failures than this, so that it costs the same however many there are.
_MOST_GROUPED = 5000


class _Form(Decision):
    action: Literal["retry", "discard"]
    # The page said why the retry needs it.
    force: bool = False


@failed.get("", endpoint="index")
def list_failed() -> Response:
    try:
        where = selection(FailedFilter, read_query(FailedPageFilter))
        found = operations().failed.page(where, **read_form(Paging, request.args).model_dump())
    except InvalidArgument as error:
        return page("failed.html", 422, found=Page([]), error=str(error))
    kinds = operations().failed.kinds(where.model_copy(update={"kind": None}), among=_MOST_GROUPED)
    return page("failed.html", found=found, kinds=kinds, most_grouped=_MOST_GROUPED, error=None)


@failed.get("/<path:id>", endpoint="show")
def show_failure(id: str) -> Response:
    return _failure_page(id, 200)


@failed.post("/<path:id>", endpoint="change")
def change_failure(id: str) -> Response:
    try:
        form = read_form(_Form, request.values)
        _decide(id, form)
    except AlreadyMade:
        pass
    except InvalidArgument as error:
        return _failure_page(id, 422, error=str(error))
    except ChangeRejected as rejection:
        return _failure_page(id, 409, rejection=rejection)
    return redirect(back_to(".index", done=form.action), 303)


def _decide(id: str, form: _Form) -> None:
    entries = operations().failed
    if form.entry is None and len(entries.entries(id)) > 1:
        raise InvalidArgument("This message failed in several sagas. Choose one of its entries.")
    body = edited("body", lambda: entries.entries(id, form.entry)[0].body)
    entries.decide(
        form.action,
        id,
        form.entry,
        body=body if form.action == "retry" else None,
        failed_at=form.expected_failed_at,
        force=form.force,
        reason=form.reason,
    )


def _failure_page(id: str, status: int, **notes: Any) -> Response:
    found = operations().failed.entries(id, read_form(Entry, request.args).entry)
    context = {"error": None, "rejection": None, **notes}
    if len(found) > 1:
        return page("failure_entries.html", status, messages=found, **context)
    return page("failure.html", status, message=found[0], **context)
