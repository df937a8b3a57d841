"""Long lists and bulk changes."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

import click

from celery_sagas.admin.cli.output import counted, echo, printable, remark
from celery_sagas.api.errors import ChangeRejected
from celery_sagas.api.ids import new_id
from celery_sagas.operations.bulk import REMEMBERED, Bulk, Order, Preview, Progress
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.filters import with_zones
from celery_sagas.operations.paging import Page
from celery_sagas.operations.plain import plain

T = TypeVar("T")

_TABLE_ROWS = 50
_PAGE = 500
_AGAIN = "Run the same command again to do the rest."
_NAMED = 20


class Pages(Protocol[T]):
    def __call__(self, *, limit: int, after: str | None) -> Page[T]: ...


def echo_list(
    pages: Pages[T],
    table: Callable[[list[T]], None],
    noun: str,
    *,
    limit: int | None,
    everything: bool,
    as_json: bool,
) -> None:
    if limit is None and not (everything or as_json):
        limit = _TABLE_ROWS
    items = items_of(pages, min(limit + 1, _PAGE) if limit else _PAGE)
    if as_json:
        _echo_array(islice(items, limit))
    elif shown := list(islice(items, limit)):
        table(shown)
    else:
        echo(f"No {noun}s.")
    if next(items, None) is not None:
        remark("There are more. Narrow the list, or pass --limit or --all.")


def run_bulk(
    bulk: Bulk[Any],
    order: Order,
    preview: Preview[T],
    table: Callable[[list[T]], None],
    *,
    filters: Mapping[str, object],
    verb: tuple[str, str],
    detail: str = "",
    warnings: Sequence[str] = (),
    reason: str | None = None,
    dry_run: bool,
    yes: bool,
) -> None:
    """Show, ask, then make the change. `verb` is the imperative and the past: Move, Moved."""
    noun = order.kind.removesuffix("s")
    if not preview.count:
        echo(f"No {noun}s to {verb[0].lower()}.")
        return
    table(preview.sample)
    if rest := preview.count - len(preview.sample):
        echo(f"... and {rest:,} more")
    for warning in warnings:
        echo(warning)
    proposal = f"{verb[0]} {counted(preview.count, noun)}{detail}"
    if dry_run:
        echo(f"Would {proposal[0].lower()}{proposal[1:]}.")
        return
    # These are read before the question, to name any that change while it is asked.
    rest_of_targets = iter(order.targets)
    first = list(islice(rest_of_targets, REMEMBERED))
    order = replace(order, targets=chain(first, rest_of_targets))
    if not yes:
        click.confirm(f"{proposal}?", abort=True, err=True)
    typed = {name: value for name, value in filters.items() if value and name != "zone"}
    if isinstance(zone := filters.get("zone"), tzinfo):
        typed = with_zones(typed, zone)
    row = bulk.start(order, id=new_id(), filters=typed, previewed=preview.count, reason=reason)
    row = finish(bulk, row, _AGAIN, proposal)
    echo(f"{verb[1]} {counted(row.changed, noun)}{detail}.")
    echo_left_alone(bulk, row)


def echo_left_alone(bulk: Bulk[Any], row: BulkRow, most: int | None = _NAMED) -> None:
    if not row.skipped:
        return
    echo(f"Left alone: {row.skipped:,}.")
    found, named = items_of(partial(bulk.left_alone, row.id), most or _PAGE), 0
    for each in islice(found, most):
        named += 1
        echo(printable(f"  {each.name or each.id}: {each.why}"))
    if next(found, None):
        echo(f"  Run sagas bulk show {row.id} to see the rest.")
    elif unnamed := row.skipped - named:
        echo(f"  {unnamed:,} no longer matched when the preview was confirmed.")


def finish(bulk: Bulk[Any], row: BulkRow, advice: str, label: str = "") -> BulkRow:
    steps = (Progress(each.changed, each.skipped) for each in bulk.steps(row.id))
    follow(steps, row.total, label or f"{row.action.capitalize()} {row.kind}", advice)
    if (row := bulk.get(row.id)).status == "stopped":
        who = f" by {row.stopped_by}" if row.stopped_by else ""
        raise ChangeRejected("Stopped", f"It was stopped{who}, after {row.changed:,} {row.kind}.")
    return row


def follow(steps: Iterator[Progress], total: int, label: str, advice: str = _AGAIN) -> Progress:
    done = Progress()
    with click.progressbar(length=total, label=label, show_pos=True, file=sys.stderr) as bar:
        try:
            for done in steps:
                bar.update(done.changed + done.skipped - bar.pos)
        except BaseException:
            remark(f"\nStopped after {done.changed:,}. {advice}")
            raise
    return done


def items_of(pages: Pages[T], size: int) -> Iterator[T]:
    page = pages(limit=size, after=None)
    yield from page.items
    while page.next is not None:
        page = pages(limit=size, after=page.next)
        yield from page.items


def _echo_array(items: Iterator[object]) -> None:
    # An item at a time, so that a million timeouts need no more memory than a page.
    opening = "["
    for item in items:
        click.echo(f"{opening}\n  {json.dumps(plain(item))}", nl=False)
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")
