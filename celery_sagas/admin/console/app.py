"""Put the console together."""

from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING

from flask import Flask, g

from celery_sagas.admin.console import pages
from celery_sagas.admin.console.api import api
from celery_sagas.admin.console.failed_pages import failed
from celery_sagas.admin.console.limit_pages import limits
from celery_sagas.admin.console.queries import CALLS, FAILED, SAGAS, operations
from celery_sagas.admin.console.saga_pages import sagas as saga_pages
from celery_sagas.admin.console.task_pages import calls, schedules
from celery_sagas.admin.console.web.bulk_pages import TIMEOUTS, BulkPages
from celery_sagas.admin.console.web.guards import Access
from celery_sagas.admin.console.web.shell import COUNT_CAP, create_shell
from celery_sagas.admin.console.web.timeout_pages import TimeoutPages
from celery_sagas.admin.operations import Operations
from celery_sagas.failed.models import FailedFilter
from celery_sagas.store import schema
from celery_sagas.timeouts.models import TimeoutFilter

if TYPE_CHECKING:
    from celery_sagas.endpoint import Sagas


def create_console(
    sagas: "Sagas",
    *,
    read_only: bool = False,
    password: str | None = None,
    allowed_hosts: Collection[str] = (),
    auth: bool = True,
) -> Flask:
    """Return the web console as a WSGI app.

    The app refuses every visitor unless it has a ``password``, or is mounted with ``django_urls``
    or ``mount_in_flask``. ``auth=False`` lets in whoever connects from this machine, for a proxy
    that signs people in.
    """
    return build_console(sagas, Access(password, allowed_hosts, read_only, auth))


def build_console(sagas: "Sagas", access: Access) -> Flask:
    # Only a check that passes is remembered, so a console that was started too early recovers.
    check_tables = cache(lambda: schema.check(sagas._parts.runtime.database))

    def operations_for_request(actor: str) -> Operations:
        check_tables()
        return Operations(sagas, actor=actor, submission=g.submission)

    app = create_shell(
        "celery_sagas.admin.console",
        lambda: sagas.settings.endpoint,
        access,
        operations_for_request,
        {
            "Overview": ("/", None),
            "Timeouts": ("/timeouts", _overdue),
            "Sagas": ("/sagas", None),
            "Workflows": ("/workflows", None),
            "Calls": ("/calls", None),
            "Schedules": ("/schedules", None),
            "Limits": ("/limits", None),
            "Failed": ("/failed", _failed),
            "Bulk": ("/bulk", lambda: len(operations().bulk.unfinished())),
        },
    )
    timeouts = TimeoutPages(TimeoutFilter, ("pending", "overdue", "failed")).blueprint
    bulk = BulkPages([TIMEOUTS, SAGAS, CALLS, FAILED]).blueprint
    sections = pages.overview, timeouts, saga_pages, calls, schedules, failed, bulk
    for blueprint in (*sections, limits, api.blueprint):
        app.register_blueprint(blueprint)
    return app


def _overdue() -> int:
    return operations().timeouts.count(TimeoutFilter(status="overdue"), up_to=COUNT_CAP)


def _failed() -> int:
    return operations().failed.count(FailedFilter(), up_to=COUNT_CAP)
