"""The limits: what runs and waits in each, and changing one."""

from typing import Literal

from flask import Blueprint, redirect, request, url_for
from werkzeug import Response

from celery_sagas.admin.console.queries import SetLimit, operations
from celery_sagas.admin.console.web.inputs import read_form, refuse_unknown
from celery_sagas.admin.console.web.shell import page
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.limits.models import changes_in_words, in_words
from celery_sagas.operations.base import AlreadyMade

limits = Blueprint("limits", __name__, url_prefix="/limits")
limits.add_app_template_filter(changes_in_words, "limit_words")
limits.add_app_template_global(in_words, "ceiling_words")

_SHARES_IN_LIST, _SHARES_ON_PAGE = 5, 50


class _LimitForm(SetLimit):
    action: Literal["set", "reset", "pause", "resume"]


@limits.get("", endpoint="index")
def list_limits() -> Response:
    refuse_unknown([])
    return page("limits.html", found=operations().limits.list(shares=_SHARES_IN_LIST))


@limits.get("/<path:id>", endpoint="show")
def show_limit(id: str) -> Response:
    return _limit_page(id, 200)


@limits.post("/<path:id>", endpoint="change")
def change_limit(id: str) -> Response:
    listing = operations().limits
    try:
        form, name = read_form(_LimitForm, request.form), listing.known(id)
        operations().check_not_made()
        if form.action == "set":
            listing.set_typed(name, form.given(), form.reason)
        elif form.action == "reset":
            listing.reset(name, reason=form.reason)
        else:
            change = listing.pause if form.action == "pause" else listing.resume
            # A share is taken as it is, since the empty one is that of tasks that name none.
            change(name, share=request.form.get("share"), reason=form.reason)
    except AlreadyMade:
        pass
    except InvalidArgument as error:
        return _limit_page(id, 422, str(error))
    return redirect(url_for(".show", id=id, done=form.action), 303)


def _limit_page(name: str, status: int, error: str | None = None) -> Response:
    listing = operations().limits
    limit, history = listing.detail(name, shares=_SHARES_ON_PAGE), listing.shown_history(name)
    return page("limit.html", status, limit=limit, history=history, error=error)
