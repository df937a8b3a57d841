"""The endpoints that the monitor syncs with, and when it next asks each for a page."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.monitor.tables import endpoints, timeouts

# Between two syncs, and between two pages of a sync that has found nothing wrong.
BETWEEN_SYNCS, BETWEEN_PAGES = timedelta(minutes=1), timedelta(seconds=3)
# Reports that were only overtaken have this long to arrive.
AFTER_DOUBT = timedelta(seconds=2)

_e = endpoints.c


def pending_of(endpoint: str, after: str) -> sa.Select[Any]:
    """Select the ids of an endpoint's pending timeouts, in the order of a snapshot."""
    t = timeouts.c
    chosen = (t.endpoint == endpoint, t.status == "pending", t.id > after)
    return sa.select(t.id).where(*chosen).order_by(t.id)


def meet(connection: sa.Connection, now: datetime, addresses: Mapping[str, str]) -> None:
    """Begin to sync with those of the endpoints that are new."""
    known = set(connection.scalars(sa.select(_e.name).where(_e.name.in_(addresses))))
    for name in addresses.keys() - known:
        flags = {"wanted": True, "hurried": False, "unread": False}
        row = {"name": name, "address": addresses[name], "ask_at": now, "erasures": {}, **flags}
        connection.execute(endpoints.insert().values(row))


def doubt(connection: sa.Connection, now: datetime, names: Collection[str]) -> None:
    """Sync with these endpoints soon, and at full speed."""
    if names:
        these, soon = endpoints.update().where(_e.name.in_(names)), now + AFTER_DOUBT
        connection.execute(these.values(wanted=True))
        connection.execute(
            these.where(_e.request_id.is_(None), _e.ask_at > soon).values(ask_at=soon)
        )


def restart(connection: sa.Connection, now: datetime, name: str, address: str) -> None:
    """Sync from the beginning, now. An answer that is on its way will be ignored."""
    meet(connection, now, {name: address})
    fresh = {"position": None, "request_id": None, "asked_at": None, "wanted": True, "ask_at": now}
    connection.execute(endpoints.update().where(_e.name == name).values(fresh))


def hear(connection: sa.Connection, now: datetime, names: Collection[str]) -> None:
    """Note that these endpoints have answered an operation, so their satellites are at work."""
    if names:
        connection.execute(endpoints.update().where(_e.name.in_(names)).values(heard_at=now))
