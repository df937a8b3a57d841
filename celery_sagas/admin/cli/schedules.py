"""`sagas schedules`: the tasks that wait in the database for their time."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta, tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, typed_filter
from celery_sagas.admin.cli.many import echo_list
from celery_sagas.admin.cli.output import echo, echo_json, printable
from celery_sagas.admin.cli.views import Views
from celery_sagas.admin.operations import Operations
from celery_sagas.operations.times import Shift
from celery_sagas.schedules.models import ScheduledTask, ScheduleFilter
from celery_sagas.schedules.prompts import prompts

_change = options.together(
    click.argument("id", metavar="{KEY | ID}"),
    options.expected_version("Change nothing unless the task is at this version."),
    options.signed,
    options.zone,
    options.confirmed,
)


@click.group()
def schedules() -> None:
    """Find, move, run, skip, pause and cancel scheduled tasks."""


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
@click.argument("id", metavar="{KEY | ID}")
@options.zone
@options.as_json
def show(id: str, zone: tzinfo | None, as_json: bool) -> None:
    """Show a task, with its arguments."""
    operations = current_operations()
    task, views = operations.schedules.detail(id), Views(operations.now(), zone)
    if as_json:
        echo_json(task)
        return
    views.schedules([task])
    echo()
    for line in task.arguments.splitlines():
        echo(printable(line))
    for task_id, at in task.later_runs.items():
        echo(f"The run {task_id} was moved to {views.when(at)}.")


@schedules.command()
@click.argument("id", metavar="[KEY | ID]", required=False)
@options.zone
@options.as_json
def history(id: str | None, zone: tzinfo | None, as_json: bool) -> None:
    """Show who changed a task and why, or the latest changes to any, even a cancelled one."""
    operations = current_operations()
    tasks = operations.schedules
    events = tasks.recent_changes().items[::-1] if id is None else tasks.shown_history(id)
    if as_json:
        echo_json(events)
    elif events:
        Views(operations.now(), zone).schedule_events(events)
    else:
        echo("No change is recorded.")


@dataclass
class _Request:
    """A change to the task as it was when the command began."""

    operations: Operations
    views: Views
    task: ScheduledTask
    conditions: dict[str, Any]
    yes: bool

    @classmethod
    def read(
        cls,
        id: str,
        expected_version: int | None,
        reason: str | None,
        actor: str | None,
        zone: tzinfo | None,
        yes: bool,
    ) -> _Request:
        operations = current_operations(actor)
        task = operations.schedules.detail(id)
        version = task.version if expected_version is None else expected_version
        conditions = {"expected_version": version, "reason": reason}
        return cls(operations, Views(operations.now(), zone), task, conditions, yes)

    def make(self, action: str, **more: Any) -> Any:
        """Make the change. For a rule, first say what will happen."""
        if self.task.cron and (prompt := prompts(self.task, self.views.time).get(action)):
            options.warn(prompt, yes=self.yes)
        return getattr(self.operations.schedules, action)(self.task, **self.conditions, **more)

    def echo_due(self, task: ScheduledTask) -> None:
        echo(f"Task {task.task} is due {self.views.when(task.due_at)}.")


@schedules.command()
@click.option("--at", metavar="TIME", help="The new due time: 2031-03-04T10:00Z, or +2h from now.")
@click.option("--by", type=options.DURATION, help="Move the due time: 3d later, -2h earlier.")
@_change
def reschedule(at: str | None, by: timedelta | None, **given: Any) -> None:
    """Move a task. If it repeats, only this run moves."""
    request = _Request.read(**given)
    now = request.operations.now()
    typed = options.typed_time(at, given["zone"], now)
    due = typed if by is None else Shift(by).applied_to(request.task.due_at)
    if due and due < now:
        warning = f"{request.views.time(due)} is in the past, so it runs at once."
        options.warn(warning, yes=request.yes)
    request.echo_due(request.make("reschedule", at=typed, by=by))


@schedules.command()
@_change
def trigger(**given: Any) -> None:
    """Make a task due now. If it repeats, this uses up its next run."""
    task = _Request.read(**given).make("trigger")
    echo(f"Task {task.task} is due now. The next free worker publishes it.")


@schedules.command("run-now")
@_change
def run_now(**given: Any) -> None:
    """Run a repeating task once more, and leave its other runs as they are."""
    request = _Request.read(**given)
    echo(f"Task {request.task.task} runs once more, as {request.make('run_now')}.")


@schedules.command()
@_change
def skip(**given: Any) -> None:
    """Drop a repeating task's next run."""
    request = _Request.read(**given)
    request.echo_due(request.make("skip"))


@schedules.command()
@_change
def pause(**given: Any) -> None:
    """Stop a repeating task until it is resumed."""
    echo(f"Task {_Request.read(**given).make('pause').task} is paused.")


@schedules.command()
@_change
def resume(**given: Any) -> None:
    """Let a paused task go on. The runs that it missed are not made up."""
    request = _Request.read(**given)
    request.echo_due(request.make("resume"))


@schedules.command()
@_change
def cancel(**given: Any) -> None:
    """Cancel a task. If it repeats, this ends the repetition."""
    request = _Request.read(**given)
    request.make("cancel")
    echo(f"Task {request.task.task} is cancelled.")
