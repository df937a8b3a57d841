"""`sagas monitor`."""

from typing import Any

import click

from celery_sagas.admin.cli.serving import checked_site, serving_options


@click.command()
@click.option(
    "--database-url",
    required=True,
    envvar="SAGAS_MONITOR_DATABASE_URL",
    show_envvar=True,
    help="The monitor's own database, such as sqlite:///monitor.db. It creates its tables.",
)
@click.option("--queue", help="The endpoints' sagas_report_queue, if it is not the default.")
@click.option(
    "--retention",
    default="30d",
    show_default=True,
    help="How long to remember a timeout that has ended.",
)
@serving_options(default_port=8766)
@click.pass_obj
def monitor(
    context: Any, /, database_url: str, queue: str | None, retention: str, **options: Any
) -> None:
    """Serve one console for many endpoints.

    It needs only their broker: celery -b URL sagas monitor --database-url URL
    """
    site = checked_site(**options)
    from celery_sagas.admin.monitor.app import build_monitor_console
    from celery_sagas.admin.monitor.service import Monitor
    from celery_sagas.operations.times import parse_duration

    running = Monitor(context.app, database_url, queue=queue, retention=parse_duration(retention))
    with running:
        site.serve(build_monitor_console(running, site.access), "monitor")
