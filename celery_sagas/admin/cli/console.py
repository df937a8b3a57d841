"""`sagas console`."""

from typing import Any

import click

from celery_sagas.admin.cli.context import current_sagas
from celery_sagas.admin.cli.serving import checked_site, serving_options


@click.command()
@serving_options(default_port=8765)
def console(**options: Any) -> None:
    """Serve the web console and its JSON API."""
    site = checked_site(**options)
    from celery_sagas.admin.console.app import build_console

    site.serve(build_console(current_sagas(), site.access), "console")
