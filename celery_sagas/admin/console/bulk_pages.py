"""Bulk changes: a preview, a confirmation, then a page that works through it a slice at a time."""

from collections.abc import Callable
from typing import Any

from flask import Blueprint, g, request, url_for
from werkzeug import Response

from celery_sagas.admin.console.queries import (
    ApplyToFailed,
    ApplyToTimeouts,
    FailedQuery,
    TimeoutsChange,
    operations,
    work_on,
)
from celery_sagas.admin.console.web.inputs import Input, TimeoutQuery, read_form
from celery_sagas.admin.console.web.shell import page, query_string
from celery_sagas.admin.operations import BadInput, Preview

bulk = Blueprint("bulk", __name__)

# For each kind of thing: its list, its filter, and what each change does.
_KINDS: dict[str, tuple[str, type[Input], dict[str, str]]] = {
    "timeout": (
        "timeouts.index",
        TimeoutQuery,
        {
            "reschedule": "Each is moved once, and its history records it.",
            "trigger": "Each fires as soon as a worker can take it.",
            "cancel": "They will never fire. This cannot be undone.",
        },
    ),
    "failed message": (
        "failed.index",
        FailedQuery,
        {
            "retry": "Each goes back in line. Any that fails again returns to the list.",
            "discard": "They will never be handled. This cannot be undone.",
        },
    ),
}


class Tally(Input):
    total: int = 0
    changed: int = 0


@bulk.route("/timeouts/bulk", methods=["GET", "POST"])
def timeouts() -> Response:
    if request.method == "POST":
        return _progress("timeout", read_form(ApplyToTimeouts, request.form))
    return _preview("timeout", _preview_timeouts)


@bulk.route("/failed/bulk", methods=["GET", "POST"])
def failed() -> Response:
    if request.method == "POST":
        return _progress("failed message", read_form(ApplyToFailed, request.form))
    return _preview("failed message", _preview_failed)


def _preview_timeouts(fields: dict[str, str]) -> Preview[Any] | None:
    if fields["action"] == "reschedule" and not {"at", "by"} & fields.keys():
        return None
    form = read_form(TimeoutsChange, fields)
    return operations().bulk.preview(form.where(), form.change())


def _preview_failed(fields: dict[str, str]) -> Preview[Any]:
    return operations().failed.preview(read_form(FailedQuery, fields).where())


def _preview(noun: str, look: Callable[[dict[str, str]], Preview[Any] | None]) -> Response:
    actions = _KINDS[noun][2]
    fields = {"action": next(iter(actions)), **request.args.to_dict()}
    if fields["action"] not in actions:
        raise BadInput(f"{fields['action']!r} is not an action. Choose {' or '.join(actions)}.")
    context = {"actions": actions, **_context(noun)}
    try:
        preview = look(fields)
    except BadInput as error:
        return page("bulk.html", 422, preview=None, error=str(error), **context)
    confirmed = preview and {
        **context["filters"],
        **{name: fields.get(name, "").strip() or None for name in ("action", "at", "by", "run")},
        "as_of": min(g.now, preview.as_of).isoformat(),
        "total": preview.count,
    }
    return page("bulk.html", preview=preview, error=None, confirmed=confirmed, **context)


def _progress(noun: str, change: ApplyToTimeouts | ApplyToFailed) -> Response:
    tally = read_form(Tally, request.form)
    progress, done = work_on(change)
    tally.changed += progress.changed
    return page("progress.html", tally=tally, done=done, **_context(noun))


def _context(noun: str) -> dict[str, Any]:
    listing, query, _ = _KINDS[noun]
    filters = read_form(query, request.values).model_dump(exclude_none=True)
    return {"noun": noun, "filters": filters, "back": url_for(listing) + query_string(filters)}
