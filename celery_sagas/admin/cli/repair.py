"""`sagas steps`, `rewind` and `export`."""

from __future__ import annotations

from datetime import tzinfo
from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, named_saga
from celery_sagas.admin.cli.output import echo, echo_json
from celery_sagas.admin.cli.saga_changes import change_options, change_sagas
from celery_sagas.admin.cli.views import Views


@click.command()
@options.one_saga
@options.zone
@options.as_json
def steps(saga: str, key: str | None, zone: tzinfo | None, as_json: bool) -> None:
    """List a workflow's steps, with their times and results."""
    operations = current_operations()
    found = operations.sagas.steps_of(named_saga(operations, saga, key))
    if as_json:
        echo_json(found)
    elif found:
        Views(operations.now(), zone).steps(found)
    else:
        echo("No steps.")


@click.command()
@click.option("--to", required=True, metavar="STEP", help="Its number or name. For many, its name.")
@click.option(
    "--undo/--no-undo", default=None, help="Run the forgotten steps' undos, or drop them."
)
@click.option(
    "--force", is_flag=True, help="Let a call that is undone be given its old flow.uuid() again."
)
@change_options
def rewind(to: str, **given: Any) -> None:
    """Run a workflow again from one of its steps, or all that match."""
    change_sagas("rewind", to=int(to) if to.isdecimal() and len(to) < 10 else to, **given)


@click.command()
@options.one_saga
def export(saga: str, key: str | None) -> None:
    """Print an instance as JSON, for Harness.load. Nothing in it is masked."""
    operations = current_operations()
    click.echo(operations.sagas.export(*named_saga(operations, saga, key).address))
