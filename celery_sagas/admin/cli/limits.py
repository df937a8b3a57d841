"""`sagas limits`: what runs and waits in each limit, and changing one while the workers run."""

from __future__ import annotations

from datetime import tzinfo

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations
from celery_sagas.admin.cli.output import echo, echo_fields, echo_json, echo_section, echo_table
from celery_sagas.admin.cli.views import Views
from celery_sagas.limits.listing import SHARES_SHOWN
from celery_sagas.limits.models import LimitStatus, ShareStatus, changes_in_words
from celery_sagas.limits.state import Signed

_LOAD = "running", "queued", "waiting", "oldest waiting", "waiting for", "held"
_name = click.argument("name")
_share = click.option("--share", help="Only this share.")


@click.group()
def limits() -> None:
    """See what waits for the limits, and change or pause one."""


@limits.command("list")
@options.zone
@options.as_json
def list_limits(zone: tzinfo | None, as_json: bool) -> None:
    """List the limits, with what runs and waits in each."""
    operations = current_operations()
    found, views = operations.limits.list(), Views(operations.now(), zone)
    if as_json:
        echo_json(found)
    elif found:
        rows = ((each.name, changes_in_words(each.ceilings), *_load(each, views)) for each in found)
        echo_table(("limit", "allows", *_LOAD), rows)
    else:
        echo("sagas_limits has no limits.")


@limits.command()
@_name
@click.option("--all", "everything", is_flag=True, help=f"List all shares, not {SHARES_SHOWN}.")
@options.zone
@options.as_json
def show(name: str, everything: bool, zone: tzinfo | None, as_json: bool) -> None:
    """Show a limit and its busiest shares."""
    operations = current_operations()
    limit = operations.limits.detail(name, shares=None if everything else SHARES_SHOWN)
    views = Views(operations.now(), zone)
    if as_json:
        echo_json(limit)
        return
    echo_fields(
        {
            "Limit": limit.name,
            "Allows": changes_in_words(limit.ceilings),
            "In place of": changes_in_words(limit.replaced),
            "Changed": limit.changed and _signature(limit.changed, views),
            **dict(zip(map(str.capitalize, _LOAD), _load(limit, views), strict=True)),
        }
    )
    if limit.shares:
        echo_section(f"Shares: {len(limit.shares):,} of {limit.share_count:,}")
        rows = ((each.share or "(none)", *_load(each, views)) for each in limit.shares)
        echo_table(("share", *_LOAD), rows)


@limits.command()
@_name
@options.zone
@options.as_json
def history(name: str, zone: tzinfo | None, as_json: bool) -> None:
    """Show when a limit was changed, paused and resumed, and by whom."""
    operations = current_operations()
    events, views = operations.limits.shown_history(name), Views(operations.now(), zone)
    if as_json:
        echo_json(events)
    elif events:
        rows = (
            (views.time(e.at), e.event, changes_in_words(e.changes), e.actor, e.reason)
            for e in events
        )
        echo_table(("at", "event", "what", "by", "reason"), rows)
    else:
        echo("No change to it is recorded.")


@limits.command("set")
@_name
@click.option("--rate", metavar="RATE", help="How often tasks may start, such as 10/s.")
@click.option("--rate-per-share", metavar="RATE", help="How often one share's tasks may start.")
@click.option("--concurrency", metavar="N", help="How many tasks may run at once.")
@click.option(
    "--concurrency-per-share", metavar="N", help="How many of one share's tasks may run at once."
)
@options.signed
def set_limit(name: str, reason: str | None, actor: str | None, **typed: str | None) -> None:
    """Override a limit's values in sagas_limits. The value "none" means no limit."""
    given = {key: text for key, text in typed.items() if text is not None}
    current_operations(actor).limits.set_typed(name, given, reason)
    _echo_ceilings(name)


@limits.command()
@_name
@options.signed
def reset(name: str, reason: str | None, actor: str | None) -> None:
    """Go back to the values in sagas_limits."""
    current_operations(actor).limits.reset(name, reason=reason)
    _echo_ceilings(name)


@limits.command()
@_name
@_share
@options.signed
def pause(name: str, share: str | None, reason: str | None, actor: str | None) -> None:
    """Let no task of a limit, or of one share, start."""
    current_operations(actor).limits.pause(name, share=share, reason=reason)
    echo(f"{_subject(name, share)} is paused. The tasks that are running go on.")


@limits.command()
@_name
@_share
@options.signed
def resume(name: str, share: str | None, reason: str | None, actor: str | None) -> None:
    """End the pause and the back-off of a limit, or of one share."""
    listing = current_operations(actor).limits
    listing.resume(name, share=share, reason=reason)
    echo(f"{_subject(name, share)} is resumed.")
    limit = listing.detail(name, shares=1)
    if limit.paused:
        echo("The whole limit is still paused.")
    elif share is None and any(each.paused for each in limit.shares):
        echo("Some of its shares are still paused. Resume each with --share.")


def _subject(name: str, share: str | None) -> str:
    return f"Limit {name}" if share is None else f"Share {share!r} of {name}"


def _echo_ceilings(name: str) -> None:
    ceilings = current_operations().limits.detail(name, shares=0).ceilings
    echo(f"Limit {name} now allows: {changes_in_words(ceilings) or 'anything'}.")


def _load(of: LimitStatus | ShareStatus, views: Views) -> tuple[str | None, ...]:
    held = (until := views.when(of.backed_off_until)) and f"backed off until {until}"
    held = f"paused {_signature(of.paused, views)}" if of.paused else held
    counts = (f"{each:,}" for each in (of.running, of.queued, of.waiting))
    return *counts, views.when(of.oldest_waiting), of.why, held


def _signature(signed: Signed, views: Views) -> str:
    by, why = signed.actor and f" by {signed.actor}", signed.reason and f": {signed.reason}"
    return f"{views.when(signed.at)}{by or ''}{why or ''}"
