"""`sagas list`, `show` and `diagram`."""

from __future__ import annotations

from datetime import tzinfo
from functools import partial
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, current_sagas, note_unknown_saga
from celery_sagas.admin.cli.many import echo_list
from celery_sagas.admin.cli.output import echo, echo_body, echo_fields, echo_json, echo_section
from celery_sagas.admin.cli.views import Views
from celery_sagas.admin.operations import NotFound, SagaDetail, SagaFilter
from celery_sagas.admin.operations.diagram import mermaid
from celery_sagas.admin.operations.names import Names
from celery_sagas.admin.operations.plain import plain
from celery_sagas.api import codec
from celery_sagas.api.errors import suggestion


@click.command("list")
@click.option("--saga", metavar="NAME", help="Only of this saga type.")
@click.option("--key", help="Only those with this key.")
@click.option(
    "--status",
    type=click.Choice(["live", "completed", "waiting"], case_sensitive=False),
    help="Waiting: messages are held for it, and it has not started.",
)
@options.zone
@options.listing
def list_sagas(
    zone: tzinfo | None, limit: int | None, everything: bool, as_json: bool, **filters: Any
) -> None:
    """List sagas, by key."""
    operations = current_operations()
    note_unknown_saga(filters["saga"])
    pages = partial(operations.sagas.list, SagaFilter(**filters))
    table = Views(operations.now(), zone).sagas
    echo_list(pages, table, "saga", limit=limit, everything=everything, as_json=as_json)


@click.command()
@click.argument("saga", metavar="{SAGA KEY | ID}")
@click.argument("key", required=False, metavar="")
@options.zone
@options.as_json
def show(saga: str, key: str | None, zone: tzinfo | None, as_json: bool) -> None:
    """Show a saga's state, timeouts, waiting messages and timeline."""
    operations = current_operations()
    if key is None and saga in operations.sagas.types():
        raise click.UsageError(f"Give the key too: sagas show {saga} KEY")
    detail = operations.sagas.get_by_id(saga) if key is None else operations.sagas.get(saga, key)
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
            }
        )
    else:
        _echo_saga(detail, Views(operations.now(), zone))


@click.command()
@click.argument("saga", required=False)
def diagram(saga: str | None) -> None:
    """Draw the registered sagas, or one, as a Mermaid flowchart."""
    registry = current_sagas()._parts.registry
    only = Names(registry).sagas(saga)
    if only and registry.saga(only[0]) is None:
        known = [each.name for each in registry.sagas]
        raise NotFound(f'No saga is registered as "{saga}".{suggestion(only[0], known)}')
    echo(mermaid(registry, only))


def _echo_saga(detail: SagaDetail, views: Views) -> None:
    saga = detail.saga
    echo_fields(
        {
            "Saga": saga.type,
            "Key": saga.key,
            "Status": saga.status,
            "Ending": saga.ending,
            "Id": saga.id,
            "Started": views.when(saga.started_at),
            "Updated": views.when(saga.updated_at),
        }
    )
    if detail.state:
        echo_section("State")
        echo_body(detail.state)
    if detail.timeouts.items:
        echo_section("Timeouts")
        views.timeouts(detail.timeouts.items)
    if detail.timeouts.next:
        echo("There are more: see sagas timeouts list --key KEY --all.")
    if detail.messages:
        echo_section("Messages" + (", only the oldest" if detail.more_messages else ""))
        views.messages(detail.messages)
    if detail.timeline:
        echo_section("Timeline" + (", only the latest entries" if detail.more_events else ""))
        views.events(detail.timeline)
