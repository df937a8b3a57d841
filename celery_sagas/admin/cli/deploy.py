"""`sagas migrate` and `sagas check`: the two steps of a deploy."""

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_sagas
from celery_sagas.admin.cli.output import echo, echo_json, echo_table
from celery_sagas.admin.operations.checks import run_checks


@click.command()
def migrate() -> None:
    """Create or upgrade the tables. Safe to run on every deploy."""
    current_sagas().migrate()
    echo("The saga tables are up to date.")


@click.command()
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@options.as_json
def check(strict: bool, as_json: bool) -> None:
    """Check settings, schema, broker, clocks and stored types. For deploys."""
    findings = run_checks(current_sagas())
    if as_json:
        echo_json(findings)
    else:
        echo_table(("check", "result", ""), ((f.check, f.level, f.message) for f in findings))
    if any(f.level == "error" or (strict and f.level == "warning") for f in findings):
        raise click.exceptions.Exit(1)
