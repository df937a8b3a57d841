"""`sagas failed`: the messages that ran out of retries."""

from __future__ import annotations

from datetime import tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, typed_filter
from celery_sagas.admin.cli.errors import REFUSED, CommandError
from celery_sagas.admin.cli.files import inline_or_file
from celery_sagas.admin.cli.many import echo_list, run_bulk
from celery_sagas.admin.cli.output import (
    echo,
    echo_body,
    echo_fields,
    echo_json,
    echo_section,
    remark,
)
from celery_sagas.admin.cli.views import Views
from celery_sagas.api.errors import ChangeRejected
from celery_sagas.failed.models import FailedFilter
from celery_sagas.failed.operations import Action

_filters = options.filters(FailedFilter)
_entry = click.option(
    "--entry",
    type=click.IntRange(0, 2**63 - 1),
    metavar="N",
    help="Which entry of the failed list, if the message failed in several sagas.",
)
_change = options.together(
    click.argument("id", required=False), _entry, options.signed, _filters, options.bulk
)
_VERBS = {"retry": ("Retry", "Retrying"), "discard": ("Discard", "Discarded")}
_KINDS_SHOWN = 20


@click.group()
def failed() -> None:
    """Read, retry and discard failed messages."""


@failed.command("list")
@_filters
@options.listing
def list_failed(limit: int | None, everything: bool, as_json: bool, **filters: Any) -> None:
    """List failed messages, latest failure first."""
    operations = current_operations()
    pages = partial(operations.failed.page, typed_filter(operations, FailedFilter, filters))
    table = Views(operations.now(), filters["zone"]).failed
    echo_list(pages, table, "failed message", limit=limit, everything=everything, as_json=as_json)


@failed.command()
@_filters
@options.as_json
def kinds(as_json: bool, **filters: Any) -> None:
    """Count the failed messages by kind of failure."""
    operations = current_operations()
    found = operations.failed.kinds(typed_filter(operations, FailedFilter, filters))
    if as_json:
        echo_json(found)
    elif found:
        Views(operations.now(), None).kinds(found)
    else:
        echo("No failed messages.")


@failed.command()
@click.argument("id")
@_entry
@options.zone
@options.as_json
def show(id: str, entry: int | None, zone: tzinfo | None, as_json: bool) -> None:
    """Show a failed message with its traceback."""
    operations = current_operations()
    message, *others = operations.failed.entries(id, entry)
    for other in others:
        remark(f"{other.owner or 'Another entry'} has this id too: see --entry {other.seq}.")
    if as_json:
        echo_json(message)
        return
    views = Views(operations.now(), zone)
    echo_fields(
        {
            "Id": message.id,
            "Entry": message.seq if others else None,
            "Type": message.type,
            "Saga": message.owner,
            "Call": message.call_id,
            "Came before": " or ".join(message.awaits),
            "Stored": views.when(message.stored_at),
            "Failed": views.when(message.failed_at),
            "Attempts": message.attempts,
            "Warning": message.dropped_by and f"{message.dropped_by} has ended, and would drop it.",
            "Out of order": message.order_warning,
            "Needs --force": message.needs_force,
        }
    )
    if message.headers:
        echo_section("Headers")
        echo_fields(message.headers)
    echo_section("Body")
    echo_body(message.body)
    echo_section("Error")
    echo(message.error)


@failed.command()
@click.option("--body", metavar="JSON", help="Retry with this body, or @FILE that holds it.")
@click.option(
    "--force",
    is_flag=True,
    help="Retry although the saga has ended and will drop the message, a workflow's clean-up has "
    "run, its task may have succeeded, or its child would get an old key.",
)
@_change
def retry(id: str | None, body: str | None, force: bool, **given: Any) -> None:
    """Retry one message, or all that match the filters."""
    if id is None and (force or body is not None):
        option = "--force retries" if force else "--body changes"
        raise click.UsageError(f"{option} one message. Give its ID.")
    if _change_some("retry", id, inline_or_file(body), force=force, **given):
        echo(f"Message {id} is ready. The next free worker handles it.")


@failed.command()
@_change
def discard(id: str | None, **given: Any) -> None:
    """Delete one message for good, or all that match the filters."""
    if _change_some("discard", id, None, **given):
        echo(f"Message {id} is discarded.")


def _change_some(
    action: Action,
    id: str | None,
    body: str | None,
    *,
    force: bool = False,
    entry: int | None,
    reason: str | None,
    actor: str | None,
    everything: bool,
    dry_run: bool,
    yes: bool,
    **filters: Any,
) -> bool:
    """Returns whether it was one message, by its id."""
    operations = current_operations(actor)
    where = typed_filter(operations, FailedFilter, filters)
    filtered = any(value is not None for name, value in where if name != "in_traceback")
    options.id_or_filter(id, filtered=filtered, everything=everything, dry_run=dry_run)
    if id is not None:
        entries = operations.failed.entries(id, entry)
        if len(entries) > 1:
            warning = f"All {len(entries)} entries with this id will be changed. --entry picks one."
            options.warn(warning, yes=yes)
        for each in entries if action == "retry" else ():
            if each.order_warning and not each.dropped_by:
                options.warn(each.order_warning, yes=yes)
        try:
            operations.failed.decide(action, id, entry, body=body, force=force, reason=reason)
        except ChangeRejected as rejection:
            raise CommandError(rejection.detail, REFUSED) from None
        return True
    if entry is not None:
        raise click.UsageError("--entry is about one message. Give its ID.")
    now = operations.now()
    preview, views = operations.failed.preview(where, action, now), Views(now, filters["zone"])
    warnings = []
    if len(preview.kinds) > 1:
        views.kinds(preview.kinds[:_KINDS_SHOWN])
        echo()
        warnings.append(f"These are {len(preview.kinds):,} kinds of failure. --kind picks one.")
    among = "them" if preview.checked == preview.count else f"the latest {preview.checked:,}"
    if preview.overtaken:
        warnings.append(
            f"{preview.overtaken:,} of {among} may overwrite newer data: their sagas have handled "
            "later messages since."
        )
    if preview.dropped:
        warnings.append(f"{preview.dropped:,} of {among} will be skipped: their sagas have ended.")
    run_bulk(
        operations.bulk,
        operations.failed.order(where, action, now),
        preview,
        views.failed,
        filters=filters,
        verb=_VERBS[action],
        warnings=warnings,
        reason=reason,
        dry_run=dry_run,
        yes=yes,
    )
    return False
