"""`sagas timeouts`: find, move, fire and cancel timeouts."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, typed_filter
from celery_sagas.admin.cli.files import inline_or_file
from celery_sagas.admin.cli.many import echo_list, run_bulk
from celery_sagas.admin.cli.output import (
    counted,
    echo,
    echo_body,
    echo_fields,
    echo_json,
    echo_section,
)
from celery_sagas.admin.cli.views import Views, flag, rule
from celery_sagas.admin.operations import Operations
from celery_sagas.api.timeouts import SLEEP, Timeout
from celery_sagas.operations.bulk import describe
from celery_sagas.operations.plain import plain
from celery_sagas.operations.times import Shift
from celery_sagas.timeouts.bulk import BulkChange
from celery_sagas.timeouts.models import CANCELLED_SLEEP, TimeoutFilter

_KEPT = "Its saga is paused or has failed, so it cannot fire until that saga goes on."
_filters = options.together(
    options.filters(TimeoutFilter),
    click.option("--overdue", is_flag=True, help="The same as --status overdue."),
    click.option("--failed", is_flag=True, help="The same as --status failed."),
)
_change = options.together(
    click.argument("id", required=False),
    options.expected_version("Change nothing unless the timeout is at this version."),
    click.option("--reason", help="Why, for the history."),
    click.option("--actor", help="Who, for the history. Default: your login and host."),
    _filters,
    options.bulk,
    click.option("--run", default="", metavar="NAME", help="Repeat a bulk change on purpose."),
)


@click.group()
def timeouts() -> None:
    """Find, move, fire and cancel timeouts."""


@timeouts.command("list")
@_filters
@options.listing
def list_timeouts(limit: int | None, everything: bool, as_json: bool, **filters: Any) -> None:
    """List timeouts, soonest first."""
    operations = current_operations()
    pages = partial(operations.timeouts.page, _filter(operations, **filters))
    table = Views(operations.now(), filters["zone"]).timeouts
    echo_list(pages, table, "timeout", limit=limit, everything=everything, as_json=as_json)


@timeouts.command()
@click.argument("id")
@options.zone
@options.as_json
def show(id: str, zone: tzinfo | None, as_json: bool) -> None:
    """Show a timeout and its history, even after it has ended."""
    operations = current_operations()
    detail = operations.timeouts.detail(id)
    if as_json:
        rest = {"history": detail.history, "failure_id": detail.failure_id}
        echo_json({"id": detail.id, **(plain(detail.timeout) or {}), **rest})
        return
    views = Views(operations.now(), zone)
    if detail.timeout:
        _echo_timeout(detail.timeout, detail.failure_id, views)
    else:
        last = detail.history[-1]
        echo_fields({"Id": detail.id, "Saga": last.saga_type, "Key": last.key, "Status": "ended"})
    if detail.history:
        echo_section("History")
        views.events(detail.history)


@timeouts.command()
@click.option("--at", metavar="TIME", help="The new due time: 2031-03-04T10:00Z, or +2h from now.")
@click.option("--by", type=options.DURATION, help="Move the due time: 3d later, -2h earlier.")
@click.option("--payload", metavar="JSON", help="A new payload, or @FILE that holds one.")
@_change
def reschedule(at: str | None, by: timedelta | None, payload: str | None, **given: Any) -> None:
    """Move one timeout, or all that match the filters."""
    request = _Request.of(**given)
    due = options.typed_time(at, given["zone"], request.now)
    if request.id is None:
        if payload is not None:
            raise click.UsageError("--payload changes one timeout. Give its ID.")
        shift = None if by is None else Shift(by)
        request.change_all(BulkChange("reschedule", due, shift, request.run), ("Move", "Moved"))
        return
    request.warn_if_past(due, by)
    moved = request.operations.timeouts.reschedule(
        request.id, at=due, by=by, message=inline_or_file(payload), **request.conditions
    )
    echo(f"Timeout {moved.id} is due {request.views.when(moved.due_at)}, version {moved.version}.")
    if moved.paused:
        echo(_KEPT)


@timeouts.command()
@_change
def trigger(**given: Any) -> None:
    """Make one timeout due now, or all that match the filters."""
    request = _Request.of(**given)
    if request.id is None:
        request.change_all(BulkChange("trigger", run=request.run), ("Trigger", "Triggered"))
        return
    due = request.operations.timeouts.trigger(request.id, **request.conditions)
    echo(
        f"Timeout {due.id} is due now. {_KEPT if due.paused else 'The next free worker fires it.'}"
    )


@timeouts.command()
@_change
def cancel(**given: Any) -> None:
    """Cancel one timeout, or all that match the filters."""
    request = _Request.of(**given)
    if request.id is None:
        request.change_all(BulkChange("cancel", run=request.run), ("Cancel", "Cancelled"))
        return
    if (timeout := request.operations.timeouts.get(request.id)) and timeout.type == SLEEP:
        options.warn(CANCELLED_SLEEP, yes=request.yes)
    request.operations.timeouts.cancel(request.id, **request.conditions)
    echo(f"Timeout {request.id.lower()} is cancelled.")


@dataclass(frozen=True)
class _Request:
    """What the three changes have in common."""

    operations: Operations
    now: datetime
    views: Views
    id: str | None
    where: TimeoutFilter
    filters: dict[str, Any]
    conditions: dict[str, Any]
    run: str
    dry_run: bool
    yes: bool

    @classmethod
    def of(
        cls,
        *,
        id: str | None,
        expected_version: int | None,
        reason: str | None,
        actor: str | None,
        everything: bool,
        dry_run: bool,
        yes: bool,
        run: str,
        **filters: Any,
    ) -> _Request:
        operations = current_operations(actor)
        where = _filter(operations, **filters)
        filtered = where != TimeoutFilter()
        options.id_or_filter(id, filtered=filtered, everything=everything, dry_run=dry_run)
        if id is None and expected_version is not None:
            raise click.UsageError("--expected-version is about one timeout. Give its ID.")
        conditions = {"expected_version": expected_version, "reason": reason}
        now = operations.now()
        views = Views(now, filters["zone"])
        return cls(operations, now, views, id, where, filters, conditions, run, dry_run, yes)

    def warn_if_past(self, at: datetime | None, by: timedelta | None) -> None:
        if timeout := self.operations.timeouts.get(str(self.id)):
            due = at or (Shift(by).applied_to(timeout.due_at) if by else self.now)
            if due < self.now:
                warning = f"{self.views.when(due)} is in the past, so it fires at once."
                options.warn(warning, yes=self.yes)

    def change_all(self, change: BulkChange, verb: tuple[str, str]) -> None:
        timeouts = self.operations.timeouts
        preview = timeouts.preview(self.where, change, self.now)
        if preview.already_done:
            echo(
                f"Leaving out {counted(preview.already_done, 'timeout')} that already had this "
                "change. To repeat it on purpose, add --run with a new name."
            )
        new_times = preview.new_times if change.action == "reschedule" else ()
        run_bulk(
            self.operations.bulk,
            timeouts.order(self.where, change, self.now),
            preview,
            partial(self.views.timeouts, new_times=new_times),
            filters=self.filters,
            verb=verb,
            detail=describe(change.details(), self.views.time),
            warnings=preview.warnings,
            reason=self.conditions["reason"],
            dry_run=self.dry_run,
            yes=self.yes,
        )


def _filter(operations: Operations, **given: Any) -> TimeoutFilter:
    statuses = {given["status"], *(each for each in ("overdue", "failed") if given[each])} - {None}
    if len(statuses) > 1:
        raise click.UsageError("A failed timeout is not counted as overdue. Give one status.")
    return typed_filter(operations, TimeoutFilter, given | {"status": next(iter(statuses), None)})


def _echo_timeout(timeout: Timeout, failure_id: str | None, views: Views) -> None:
    echo_fields(
        {
            "Id": timeout.id,
            "Saga": timeout.saga_type,
            "Key": timeout.key,
            "Type": timeout.type,
            "Name": timeout.name,
            "Due": views.when(timeout.due_at),
            "Repeats": rule(timeout),
            "Version": timeout.version,
            "Status": flag(timeout) or "pending",
            "Error": failure_id and f"see: sagas failed show {failure_id}",
        }
    )
    echo_section("Payload")
    echo_body(timeout.payload)
