"""`sagas list`, `show`, `journal`, `unreceived` and `diagram`."""

from __future__ import annotations

from datetime import tzinfo
from functools import partial
from itertools import islice
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import (
    current_operations,
    current_sagas,
    named_saga,
    typed_filter,
)
from celery_sagas.admin.cli.many import echo_list, items_of
from celery_sagas.admin.cli.output import (
    echo,
    echo_body,
    echo_fields,
    echo_json,
    echo_section,
    remark,
)
from celery_sagas.admin.cli.views import Views, key_of
from celery_sagas.admin.operations.diagram import mermaid
from celery_sagas.api import codec
from celery_sagas.api.errors import NotFound
from celery_sagas.engine.journal import MOST_ENTRIES
from celery_sagas.events.models import EventView
from celery_sagas.instances.models import InstanceFilter, SagaDetail
from celery_sagas.operations.names import Names
from celery_sagas.operations.paging import Page
from celery_sagas.operations.plain import plain


@click.command("list")
@options.filters(InstanceFilter)
@options.listing
def list_sagas(limit: int | None, everything: bool, as_json: bool, **filters: Any) -> None:
    """List sagas, by key."""
    operations = current_operations()
    pages = partial(operations.sagas.page, typed_filter(operations, InstanceFilter, filters))
    table = Views(operations.now(), filters["zone"]).sagas
    echo_list(pages, table, "saga", limit=limit, everything=everything, as_json=as_json)


@click.command()
@options.one_saga
@options.zone
@options.as_json
def show(saga: str, key: str | None, zone: tzinfo | None, as_json: bool) -> None:
    """Show a saga's state, what it waits for, and the latest of its story."""
    operations = current_operations()
    detail = operations.sagas.detail(named_saga(operations, saga, key), timeline=as_json)
    if as_json:
        echo_json(
            {
                **plain(detail.saga),
                "state": detail.state and codec.parse("The state", detail.state.encode()),
                "timeouts": detail.timeouts.items,
                "more_timeouts": detail.timeouts.next is not None,
                "messages": detail.messages,
                "more_messages": detail.more_messages,
                "timeline": detail.timeline,
                "more_events": detail.more_events,
                "calls": detail.calls.items,
                "more_calls": detail.calls.next is not None,
                "waits_for": detail.waits_for,
                "steps": detail.steps,
            }
        )
    else:
        _echo_saga(
            detail, operations.journals.of(detail.saga.address), Views(operations.now(), zone)
        )


@click.command()
@options.one_saga
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the latest N entries.")
@options.zone
@options.as_json
def journal(
    saga: str, key: str | None, limit: int | None, zone: tzinfo | None, as_json: bool
) -> None:
    """Tell a saga's whole story, oldest first."""
    operations = current_operations()
    found = named_saga(operations, saga, key)
    latest = items_of(partial(operations.journals.of, found.address), min(limit or 500, 500))
    entries = list(islice(latest, limit))[::-1]
    if as_json:
        echo_json(entries)
    else:
        Views(operations.now(), zone).story(entries)
    if next(latest, None):
        remark("There are earlier entries. Leave out --limit to see them.")
    _remark_on_journal(operations.sagas.detail(found, timeline=False))


@click.command()
@click.option("--type", metavar="NAME", help="Only of this message type.")
@options.zone
@options.listing
def unreceived(
    type: str | None, zone: tzinfo | None, limit: int | None, everything: bool, as_json: bool
) -> None:
    """List published events that no saga or handler took, newest first."""
    operations = current_operations()
    pages = partial(operations.journals.unreceived, type)
    table = Views(operations.now(), zone).unreceived
    echo_list(pages, table, "unreceived event", limit=limit, everything=everything, as_json=as_json)


@click.command()
@click.argument("saga", required=False)
def diagram(saga: str | None) -> None:
    """Draw the registered sagas, or one, as a Mermaid flowchart."""
    registry = current_sagas()._parts.registry
    only = Names(registry).sagas(saga)
    if only and registry.saga(only[0]) is None:
        raise NotFound(Names(registry).no_such_saga(saga))
    echo(mermaid(registry, only))


def _echo_saga(detail: SagaDetail, story: Page[EventView], views: Views) -> None:
    saga = detail.saga
    echo_fields(
        {
            "Saga": saga.saga_type,
            "Key": key_of(saga),
            "Status": saga.status,
            "Waits for": "; ".join(detail.waits_for),
            "Parent": views.relative(saga.parent),
            "Id": saga.id,
            "Version": saga.version or None,
            "Paused": views.when(saga.paused_at),
            "Started": views.when(saga.started_at),
            "Updated": views.when(saga.updated_at),
            "Ended": views.when(saga.ended_at),
        }
    )
    if detail.state:
        echo_section("State")
        echo_body(detail.state)
    if steps := detail.steps:
        echo_section("Steps" + (", only the latest: see sagas steps" * (steps[0].number > 1)))
        views.steps(steps)
    if detail.calls.items:
        echo_section("Calls")
        views.calls(detail.calls.items)
    if detail.calls.next:
        echo("There are more: see sagas calls list --key KEY --all.")
    if detail.timeouts.items:
        echo_section("Timeouts")
        views.timeouts(detail.timeouts.items)
    if detail.timeouts.next:
        echo("There are more: see sagas timeouts list --key KEY --all.")
    if detail.messages:
        echo_section("Messages" + (", only the oldest" if detail.more_messages else ""))
        views.messages(detail.messages)
    if story.items:
        echo_section(
            "Story" + (", only the latest entries: see sagas journal" if story.next else "")
        )
        views.story(reversed(story.items))


def _remark_on_journal(detail: SagaDetail) -> None:
    if detail.trimmed:
        remark(f"A journal keeps its latest {MOST_ENTRIES:,} entries, and this saga has had more.")
    if detail.journal != "full":
        remark('To keep bodies and changed values too, set sagas_journal = "full".')
