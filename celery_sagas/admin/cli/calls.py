"""`sagas calls`: the tasks and child sagas that sagas wait for."""

from __future__ import annotations

import json
from datetime import tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, typed_filter
from celery_sagas.admin.cli.files import inline_or_file
from celery_sagas.admin.cli.many import echo_list, run_bulk
from celery_sagas.admin.cli.output import echo, echo_body, echo_fields, echo_json, echo_section
from celery_sagas.admin.cli.views import Views, call_status
from celery_sagas.calls.models import CallFilter, inline_note
from celery_sagas.calls.operations import MEANINGS, CallChange
from celery_sagas.operations.bulk import describe
from celery_sagas.operations.passwords import masked

_change = options.together(
    click.argument("id", required=False), options.signed, options.filters(CallFilter), options.bulk
)
_PAST = {"retry": "Retried", "resolve": "Resolved", "fail": "Failed"}


@click.group()
def calls() -> None:
    """Find unfinished calls and tasks, and retry, resolve or fail them."""


@calls.command("list")
@options.filters(CallFilter)
@options.listing
def list_calls(limit: int | None, everything: bool, as_json: bool, **filters: Any) -> None:
    """List calls, and enqueued and scheduled tasks, oldest first."""
    operations = current_operations()
    pages = partial(operations.calls.page, typed_filter(operations, CallFilter, filters))
    table = Views(operations.now(), filters["zone"]).calls
    echo_list(pages, table, "call", limit=limit, everything=everything, as_json=as_json)


@calls.command()
@click.argument("id")
@options.zone
@options.as_json
def show(id: str, zone: tzinfo | None, as_json: bool) -> None:
    """Show a call, by its id or its task's."""
    operations = current_operations()
    call, views = operations.calls.detail(id), Views(operations.now(), zone)
    if as_json:
        echo_json(call)
        return
    echo_fields(
        {
            "Id": call.id,
            "Task": call.task,
            "Task id": None if call.task_id == call.id else call.task_id,
            "Saga": call.saga_type,
            "Key": call.key,
            "Status": call_status(call),
            "Progress": views.progress(call),
            "Since": views.when(call.since),
            "Due": views.when(call.due_at),
            "Deadline": views.when(call.deadline),
            "Child": views.relative(call.child),
            "Limit": call.limit,
            "Share": call.share,
            "Inline": inline_note(call),
            "Queue": call.queue,
            "Worker": call.worker,
            "Failed attempts": call.failures or None,
            "Workers lost": call.deaths or None,
            "Error": call.error,
            "See": call.failure_id and f"sagas failed show {call.failure_id}",
        }
    )
    if call.arguments:
        echo_section("Arguments")
        echo_body(masked(json.dumps(call.arguments, ensure_ascii=False)))


@calls.command()
@_change
def retry(**given: Any) -> None:
    """Send the task of a queued, lost or failed call again, or those of all that match."""
    _settle(CallChange("retry"), **given)


@calls.command()
@click.option("--result", metavar="JSON", help="What it returned, or @FILE. Default: null.")
@_change
def resolve(result: str | None, **given: Any) -> None:
    """Tell the saga that a call succeeded, or all that match. Its task will not start any more."""
    _settle(CallChange("resolve", result=inline_or_file(result)), **given)


@calls.command()
@click.option("--error", metavar="TEXT", help="The error that the saga is given.")
@_change
def fail(error: str | None, **given: Any) -> None:
    """Tell the saga that a call failed, or all that match. Its task will not start any more."""
    _settle(CallChange("fail", error=error), **given)


def _settle(
    change: CallChange,
    *,
    id: str | None,
    reason: str | None,
    actor: str | None,
    everything: bool,
    dry_run: bool,
    yes: bool,
    **filters: Any,
) -> None:
    operations, action = current_operations(actor), change.action
    where = typed_filter(operations, CallFilter, filters)
    options.id_or_filter(id, filtered=where != CallFilter(), everything=everything, dry_run=dry_run)
    if id is not None:
        if action == "resolve" and (undo := operations.calls.detail(id).undo_if_resolved):
            warning = f"Its saga no longer wants it to succeed, so this leads to its undo, {undo}."
            options.warn(warning, yes=yes)
        operations.calls.change(id, change, reason=reason)
        told = " If a saga waits for it, the next free worker tells that saga." * (
            action != "retry"
        )
        echo(f"Call {id} is {_PAST[action].lower()}.{told}")
        return
    now = operations.now()
    order = operations.calls.order(where, change, now)
    run_bulk(
        operations.bulk,
        order,
        operations.calls.preview(where, now),
        Views(now, filters["zone"]).calls,
        filters=filters,
        verb=(action.capitalize(), _PAST[action]),
        detail=describe(order.details, str),
        warnings=[MEANINGS[action]],
        reason=reason,
        dry_run=dry_run,
        yes=yes,
    )
