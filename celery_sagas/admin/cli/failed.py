"""`sagas failed`: the messages that ran out of retries."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations
from celery_sagas.admin.cli.files import inline_or_file
from celery_sagas.admin.cli.many import echo_list, run_bulk
from celery_sagas.admin.cli.output import echo, echo_body, echo_fields, echo_json, echo_section
from celery_sagas.admin.cli.views import Views
from celery_sagas.admin.operations import FailedFilter, Operations, Progress

_filters = options.together(
    click.option("--type", metavar="NAME", help="Only of this message type."),
    click.option("--error", metavar="TEXT", help="Only those whose error contains this text."),
    click.option("--failed-after", metavar="TIME", help="Only those that failed since, as in -2h."),
    click.option("--failed-before", metavar="TIME", help="Only those that failed before."),
    options.zone,
)
_change = options.together(click.argument("id", required=False), _filters, options.bulk)


@click.group()
def failed() -> None:
    """Read, retry and discard failed messages."""


@failed.command("list")
@_filters
@options.listing
def list_failed(limit: int | None, everything: bool, as_json: bool, **filters: Any) -> None:
    """List failed messages, latest failure first."""
    operations = current_operations()
    pages = partial(operations.failed.list, _filter(operations, **filters))
    table = Views(operations.now(), filters["zone"]).failed
    echo_list(pages, table, "failed message", limit=limit, everything=everything, as_json=as_json)


@failed.command()
@click.argument("id")
@options.zone
@options.as_json
def show(id: str, zone: tzinfo | None, as_json: bool) -> None:
    """Show a failed message with its traceback."""
    operations = current_operations()
    message = operations.failed.get(id)
    if as_json:
        echo_json(message)
        return
    views = Views(operations.now(), zone)
    echo_fields(
        {
            "Id": message.id,
            "Type": message.type,
            "Stored": views.when(message.stored_at),
            "Failed": views.when(message.failed_at),
            "Attempts": message.attempts,
        }
    )
    if message.headers:
        echo_section("Headers")
        echo_fields(message.headers)
    echo_section("Body")
    echo_body(message.body)
    echo_section("Error")
    echo(message.error or "")


@failed.command()
@click.option("--body", metavar="JSON", help="Retry with this body, or @FILE that holds it.")
@_change
def retry(id: str | None, body: str | None, **given: Any) -> None:
    """Retry one message, or all that match the filters."""
    if id is None and body is not None:
        raise click.UsageError("--body changes one message. Give its ID.")
    operations = current_operations()
    _change_many(operations, operations.failed.retry_all, ("Retry", "Retrying"), id, **given)
    if id is not None:
        operations.failed.retry(id, body=inline_or_file(body))
        echo(f"Message {id} is ready. The next free worker handles it.")


@failed.command()
@_change
def discard(id: str | None, **given: Any) -> None:
    """Delete one message for good, or all that match the filters."""
    operations = current_operations()
    _change_many(operations, operations.failed.discard_all, ("Discard", "Discarded"), id, **given)
    if id is not None:
        operations.failed.discard(id)
        echo(f"Message {id} is discarded.")


def _change_many(
    operations: Operations,
    change: Callable[..., Iterator[Progress]],
    verb: tuple[str, str],
    id: str | None,
    *,
    everything: bool,
    dry_run: bool,
    yes: bool,
    **filters: Any,
) -> None:
    """With an id, only checks that no filter came with it."""
    where = _filter(operations, **filters)
    filtered = where != FailedFilter()
    options.id_or_filter(id, filtered=filtered, everything=everything, dry_run=dry_run)
    if id is None:
        preview = operations.failed.preview(where)
        table = Views(preview.as_of, filters["zone"]).failed
        steps = change(where, as_of=preview.as_of)
        run_bulk(preview, table, steps, noun="failed message", verb=verb, dry_run=dry_run, yes=yes)


def _filter(
    operations: Operations,
    *,
    failed_after: str | None,
    failed_before: str | None,
    zone: tzinfo | None,
    **texts: str | None,
) -> FailedFilter:
    now = operations.now()
    return FailedFilter(
        failed_after=options.typed_time(failed_after, zone, now),
        failed_before=options.typed_time(failed_before, zone, now),
        **texts,
    )
