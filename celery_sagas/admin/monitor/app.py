"""Put the monitor's pages together."""

from collections.abc import Collection
from dataclasses import replace

from flask import Flask, g, request
from jinja2 import ChoiceLoader, PackageLoader, PrefixLoader

from celery_sagas.admin.console.web.bulk_pages import TIMEOUTS, BulkPages
from celery_sagas.admin.console.web.guards import Access
from celery_sagas.admin.console.web.shell import COUNT_CAP, create_shell
from celery_sagas.admin.console.web.timeout_pages import TimeoutPages
from celery_sagas.admin.monitor.fleet import Fleet
from celery_sagas.admin.monitor.selection import FleetFilter
from celery_sagas.admin.monitor.service import Monitor
from celery_sagas.admin.monitor.views import FleetForm, api, fleet, pages


def create_monitor_console(
    monitor: Monitor,
    *,
    read_only: bool = False,
    password: str | None = None,
    allowed_hosts: Collection[str] = (),
    auth: bool = True,
) -> Flask:
    """Return the monitor's pages as a WSGI app, with the same access rules as `create_console`.

    Some process must also run the monitor itself.
    """
    return build_monitor_console(monitor, Access(password, allowed_hosts, read_only, auth))


def build_monitor_console(monitor: Monitor, access: Access) -> Flask:
    def fleet_for_request(actor: str) -> Fleet:
        made = monitor.fleet(actor, submission=g.submission)
        # A form is typed by hand, and has a box to tick. The API takes a payload as it is.
        made.timeouts.allows_new_fields = not request.form or "new_fields" in request.form
        return made

    app = create_shell(
        "celery_sagas.admin.monitor",
        lambda: "Saga monitor",
        access,
        fleet_for_request,
        {
            "Overview": ("/", lambda: len(fleet().health.problems)),
            "Timeouts": ("/timeouts", _overdue),
            "Operations": ("/operations", lambda: fleet().count_unanswered()),
            "Bulk": ("/bulk", lambda: len(fleet().bulk.unfinished())),
            "Parked": ("/parked", lambda: fleet().count_parked(COUNT_CAP)),
        },
    )
    # So that a page of ours can extend the console's page of the same name.
    shared = PrefixLoader({"console": PackageLoader("celery_sagas.admin.console")})
    app.jinja_env.loader = ChoiceLoader([*filter(None, [app.jinja_env.loader]), shared])
    bulk = BulkPages([replace(TIMEOUTS, filters=FleetFilter, form=FleetForm)]).blueprint
    timeouts = TimeoutPages(FleetFilter, ("pending", "overdue")).blueprint
    for blueprint in (pages, timeouts, bulk, api.blueprint):
        app.register_blueprint(blueprint)
    return app


def _overdue() -> int:
    return fleet().timeouts.count(FleetFilter(status="overdue"), up_to=COUNT_CAP)
