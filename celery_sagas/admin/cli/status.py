"""`sagas status`: is the work getting done?"""

from __future__ import annotations

from datetime import timedelta, tzinfo

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations
from celery_sagas.admin.cli.output import echo, echo_json, echo_table
from celery_sagas.admin.cli.views import Views


@click.command()
@click.option(
    "--max-age",
    type=options.DURATION,
    default="5m",
    show_default=True,
    help="How long work may wait before it is overdue.",
)
@click.option(
    "--max-failed",
    type=click.IntRange(min=0),
    metavar="N",
    help="Also fail above N failed messages.",
)
@click.option(
    "--max-call-age",
    type=options.DURATION,
    help="Also fail if a call has not reported after this long.",
)
@options.zone
@options.as_json
def status(
    max_age: timedelta,
    max_failed: int | None,
    max_call_age: timedelta | None,
    zone: tzinfo | None,
    as_json: bool,
) -> None:
    """Count the waiting work, and fail if any is overdue. For probes."""
    figures = current_operations().status(
        max_age=max_age, max_failed=max_failed, max_call_age=max_call_age, zone=zone
    )
    if as_json:
        echo_json(figures)
    else:
        when = Views(figures.now, zone).when
        echo_table(
            (figures.endpoint, "count", "oldest"),
            [
                ("Messages ready", f"{figures.backlog:,}", when(figures.oldest_unhandled)),
                ("Messages delayed", f"{figures.delayed:,}", None),
                ("Messages held", f"{figures.held:,}", None),
                ("Messages failed", f"{figures.failed:,}", None),
                ("Timeouts pending", f"{figures.pending_timeouts:,}", None),
                ("Timeouts due", f"{figures.due_timeouts:,}", when(figures.oldest_due)),
                ("Timeouts failed", f"{figures.failed_timeouts:,}", None),
                ("Schedules due", f"{figures.due_schedules:,}", when(figures.oldest_due_schedule)),
                ("Schedules paused", f"{figures.paused_schedules:,}", None),
                ("Unsent", f"{figures.unsent:,}", when(figures.oldest_unsent)),
                *(
                    (f"Calls {status.replace('_', ' ')}", f"{each.count:,}", when(each.oldest))
                    for status, each in figures.calls.items()
                    if each.count or status in ("queued", "running")
                ),
                ("Sagas paused", f"{figures.paused_sagas:,}", None),
                ("Waiting for them", f"{figures.kept:,}", None),
                ("Workers", f"{figures.workers:,}", None),
            ],
        )
        for note in figures.notes:
            echo(f"\n{note}")
        for slow in figures.slow_handlers:
            echo(f"\n{slow.type} {slow.message_id} is at:\n{slow.stack.rstrip()}")
        echo("\n" + ("\n".join(figures.problems) or "Nothing is overdue."))
    if not figures.ok:
        raise click.exceptions.Exit(1)
