"""`sagas bulk`: the changes that were made to many things at once."""

from __future__ import annotations

from datetime import tzinfo

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations
from celery_sagas.admin.cli.many import echo_left_alone, echo_list, finish
from celery_sagas.admin.cli.output import echo, echo_fields
from celery_sagas.admin.cli.views import Views


@click.group()
def bulk() -> None:
    """List, show, resume and stop bulk changes."""


@bulk.command("list")
@options.zone
@options.listing
def list_bulk(zone: tzinfo | None, limit: int | None, everything: bool, as_json: bool) -> None:
    """List bulk changes, newest first."""
    operations = current_operations()
    pages, table = operations.bulk.list, Views(operations.now(), zone).bulk
    echo_list(pages, table, "bulk change", limit=limit, everything=everything, as_json=as_json)


@bulk.command()
@click.argument("id")
@options.zone
def show(id: str, zone: tzinfo | None) -> None:
    """Show a bulk change, its selection, and what it left alone."""
    operations = current_operations()
    row = operations.bulk.get(id)
    Views(operations.now(), zone).bulk([row])
    echo()
    echo_fields(row.filters or {"Selection": f"all {row.kind}"})
    echo_left_alone(operations.bulk, row, None)


@bulk.command()
@click.argument("id")
def resume(id: str) -> None:
    """Finish a bulk change that was cut short."""
    changes = current_operations().bulk
    row = finish(changes, changes.get(id), f"Run sagas bulk resume {id} to do the rest.")
    echo(f"Changed {row.changed:,} of {row.total:,} {row.kind}, and left {row.skipped:,} alone.")
    echo_left_alone(changes, row)


@bulk.command()
@click.argument("id")
def stop(id: str) -> None:
    """Give up what is left of a bulk change."""
    row = current_operations().bulk.stop(id)
    echo(f"It is {row.status}, with {row.changed:,} of {row.total:,} {row.kind} changed.")
