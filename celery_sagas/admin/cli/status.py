"""`sagas status`: is the work getting done?"""

from __future__ import annotations

from datetime import timedelta, tzinfo

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations
from celery_sagas.admin.cli.output import echo, echo_json, echo_table
from celery_sagas.admin.cli.views import Views
from celery_sagas.admin.operations.plain import plain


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
    now = current_operations().status(
        max_age=max_age, max_failed=max_failed, max_call_age=max_call_age, zone=zone
    )
    if as_json:
        echo_json({"ok": now.ok, **plain(now)})
    else:
        when = Views(now.now, zone).when
        echo_table(
            (now.endpoint, "count", "oldest"),
            [
                ("Messages ready", f"{now.backlog:,}", when(now.oldest_unhandled)),
                ("Messages delayed", f"{now.delayed:,}", None),
                ("Messages held", f"{now.held:,}", None),
                ("Messages failed", f"{now.failed:,}", None),
                ("Timeouts pending", f"{now.pending_timeouts:,}", None),
                ("Timeouts due", f"{now.due_timeouts:,}", when(now.oldest_due)),
                ("Timeouts failed", f"{now.failed_timeouts:,}", None),
                ("Unsent", f"{now.unsent:,}", when(now.oldest_unsent)),
                *(
                    (f"Calls {status.replace('_', ' ')}", f"{each.count:,}", when(each.oldest))
                    for status, each in now.calls.items()
                    if each.count or status in ("queued", "running")
                ),
                ("Sagas paused", f"{now.paused_sagas:,}", None),
                ("Kept for them", f"{now.kept:,}", None),
                ("Workers", f"{now.workers:,}", None),
            ],
        )
        for note in now.notes:
            echo(f"\n{note}")
        for slow in now.slow_handlers:
            echo(f"\n{slow.type} {slow.message_id} is at:\n{slow.stack.rstrip()}")
        echo("\n" + ("\n".join(now.problems) or "Nothing is overdue."))
    if not now.ok:
        raise click.exceptions.Exit(1)
