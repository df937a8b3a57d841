"""`sagas schedules`: the tasks that wait in the database for their time."""

from __future__ import annotations

from datetime import timedelta, tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, typed_filter
from celery_sagas.admin.cli.many import echo_list
from celery_sagas.admin.cli.output import echo, echo_json
from celery_sagas.admin.cli.views import Views, rule
from celery_sagas.operations.times import Shift
from celery_sagas.schedules.models import ScheduleFilter

_task = click.argument("id", metavar="{KEY | ID}")


@click.group()
def schedules() -> None:
    """Find, move, fire and cancel scheduled tasks."""


@schedules.command("list")
@options.filters(ScheduleFilter)
@options.listing
def list_schedules(limit: int | None, everything: bool, as_json: bool, **filters: Any) -> None:
    """List scheduled tasks, soonest first."""
    operations = current_operations()
    pages = partial(operations.schedules.page, typed_filter(operations, ScheduleFilter, filters))
    table = Views(operations.now(), filters["zone"]).schedules
    echo_list(pages, table, "scheduled task", limit=limit, everything=everything, as_json=as_json)


@schedules.command()
@_task
@options.zone
@options.as_json
def history(id: str, zone: tzinfo | None, as_json: bool) -> None:
    """Show when a task was requested, moved and cancelled, and by whom."""
    operations = current_operations()
    events = operations.schedules.shown_history(id)
    if as_json:
        echo_json(events)
    elif events:
        Views(operations.now(), zone).events(events)
    else:
        echo("No change to it is recorded.")


@schedules.command()
@_task
@click.option("--at", metavar="TIME", help="The new due time: 2031-03-04T10:00Z, or +2h from now.")
@click.option("--by", type=options.DURATION, help="Move the due time: 3d later, -2h earlier.")
@options.zone
@options.confirmed
def reschedule(
    id: str, at: str | None, by: timedelta | None, zone: tzinfo | None, yes: bool
) -> None:
    """Move a task. If it repeats, only its next occurrence moves."""
    operations = current_operations()
    task, now = operations.schedules.detail(id), operations.now()
    given, views = options.typed_time(at, zone, now), Views(now, zone)
    due = given if by is None else Shift(by).applied_to(task.due_at)
    if due and due < now:
        options.warn(f"{views.time(due)} is in the past, so it runs at once.", yes=yes)
    moved = operations.schedules.reschedule(task.id, at=given, by=by)
    echo(f"Task {moved.task} is due {views.when(moved.due_at)}.")


@schedules.command()
@_task
def trigger(id: str) -> None:
    """Make a task due now. If it repeats, this takes the place of its next occurrence."""
    tasks = current_operations().schedules
    task = tasks.trigger(tasks.detail(id))
    echo(f"Task {task.task} is due now. The next free worker publishes it.")


@schedules.command()
@_task
@options.confirmed
def cancel(id: str, yes: bool) -> None:
    """Cancel a task. If it repeats, this ends the repetition."""
    tasks = current_operations().schedules
    if (task := tasks.detail(id)).cron:
        options.warn(f"It repeats ({rule(task)}), and this ends every occurrence.", yes=yes)
    tasks.cancel(task)
    echo(f"Task {task.task} is cancelled.")
