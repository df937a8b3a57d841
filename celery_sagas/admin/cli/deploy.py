"""`sagas migrate`, `check` and `reindex`: the steps of a deploy."""

import sys

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, current_sagas
from celery_sagas.admin.cli.output import counted, echo, echo_json, echo_table
from celery_sagas.admin.operations.checks import run_checks
from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.instances.models import InstanceFilter
from celery_sagas.operations.names import Names


@click.command()
def migrate() -> None:
    """Create or upgrade the tables. Safe to run on every deploy."""
    current_sagas().migrate()
    echo("The saga tables are up to date.")


@click.command()
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@options.as_json
def check(strict: bool, as_json: bool) -> None:
    """Check settings, schema, broker, clocks, stored types, lookups and workflows."""
    findings = run_checks(current_sagas())
    if as_json:
        echo_json(findings)
    else:
        echo_table(("check", "result", ""), ((f.check, f.level, f.message) for f in findings))
    if any(f.level == "error" or (strict and f.level == "warning") for f in findings):
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("saga", required=False)
def reindex(saga: str | None) -> None:
    """Put live sagas in their lookups: those of one type, or of all.

    Run it once no older worker is left. If it is cut short, run it again and it goes on from there.
    """
    sagas, operations = current_sagas(), current_operations()
    registry = sagas._parts.registry
    chosen = [each for each in registry.sagas if each.lookups]
    if names := Names(registry).sagas(saga):
        if (named := registry.saga(names[0])) is None:
            raise NotFound(Names(registry).no_such_saga(saga))
        if not named.lookups:
            raise InvalidArgument(
                f"{named.name} has no lookups. The class keyword lookups= declares them."
            )
        chosen = [named]
    for each in chosen:
        total = operations.sagas.count(InstanceFilter(status="unfinished", saga=each.name))
        with click.progressbar(
            length=total, label=each.name, show_pos=True, file=sys.stderr
        ) as bar:
            done = sagas.reindex(each.cls, progress=lambda count: bar.update(count - bar.pos))
        echo(f"Indexed {counted(done, f'{each.name} saga')} by {', '.join(each.lookups)}.")
    if not chosen:
        echo("No saga has lookups.")
