"""`sagas calls`: the tasks and child sagas that sagas wait for."""

from __future__ import annotations

from datetime import tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, typed_filter
from celery_sagas.admin.cli.files import inline_or_file
from celery_sagas.admin.cli.many import echo_list
from celery_sagas.admin.cli.output import echo, echo_fields, echo_json
from celery_sagas.admin.cli.views import Views
from celery_sagas.calls.listing import DEFAULT_ERROR
from celery_sagas.calls.models import CallFilter
from celery_sagas.operations.payloads import typed_result

_change = options.together(click.argument("id"), options.signed)


@click.group()
def calls() -> None:
    """Find unfinished calls and tasks, and settle one by hand."""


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
            "Status": call.status,
            "Progress": views.progress(call),
            "Since": views.when(call.since),
            "Due": views.when(call.due_at),
            "Deadline": views.when(call.deadline),
            "Child": views.relative(call.child),
            "Limit": call.limit,
            "Share": call.share,
            "Queue": call.queue,
            "Worker": call.worker,
            "Failed attempts": call.failures or None,
            "Workers lost": call.deaths or None,
            "Error": call.failure_id and f"see: sagas failed show {call.failure_id}",
        }
    )


@calls.command()
@_change
def retry(id: str, reason: str | None, actor: str | None) -> None:
    """Publish a queued call again, or run a failed one anew."""
    current_operations(actor).calls.retry(id, reason=reason)
    echo(f"Call {id} is sent again.")


@calls.command()
@click.option("--result", metavar="JSON", help="What it returned, or @FILE. Default: null.")
@_change
def resolve(id: str, result: str | None, reason: str | None, actor: str | None) -> None:
    """Tell the saga that a call succeeded. Its task will not start any more."""
    value = typed_result(inline_or_file(result))
    current_operations(actor).calls.resolve(id, result=value, reason=reason)
    echo(f"Call {id} is resolved. If a saga waits for it, the next free worker tells that saga.")


@calls.command()
@click.option("--error", metavar="TEXT", help="The error that the saga is given.")
@_change
def fail(id: str, error: str | None, reason: str | None, actor: str | None) -> None:
    """Tell the saga that a call failed. Its task will not start any more."""
    current_operations(actor).calls.fail(id, error=error or DEFAULT_ERROR, reason=reason)
    echo(f"Call {id} is failed. If a saga waits for it, the next free worker tells that saga.")
