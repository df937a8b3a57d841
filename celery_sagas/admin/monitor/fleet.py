"""Everything that the monitor's pages and API ask, for one request."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cached_property

import sqlalchemy as sa

from celery_sagas.admin.console.web.display import readable
from celery_sagas.admin.monitor.bulk import fleet_bulk
from celery_sagas.admin.monitor.changes import with_status
from celery_sagas.admin.monitor.endpoints import restart
from celery_sagas.admin.monitor.health import Health
from celery_sagas.admin.monitor.reports import storable
from celery_sagas.admin.monitor.results import Endpoint, Parked, Status, SyncStatus
from celery_sagas.admin.monitor.store import MonitorStore, Row
from celery_sagas.admin.monitor.tables import endpoints, operations, parked, reports, timeouts
from celery_sagas.admin.monitor.timeouts import FleetTimeouts
from celery_sagas.api.errors import NotFound
from celery_sagas.api.limits import check_endpoint
from celery_sagas.api.timeouts import OVERDUE_AFTER
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import masked

# Nothing ever answers some operations, so each raises the alarm for this long and no longer.
_ALARMING = timedelta(days=1)
# A list shows a body's start. It reads further, so that a password across the cut is still known.
_BODY_SHOWN, _BODY_READ = 10_000, 11_000
_SILENT_AFTER = timedelta(seconds=30)
_IDLE: Row = {"pending": 0, "overdue": 0, "next_due": None}
_GONE = "That message is no longer parked."


class Fleet:
    def __init__(
        self,
        store: MonitorStore,
        actor: str,
        wake_sender: Callable[[], None],
        health: Callable[[datetime], Health],
        submission: str | None = None,
    ) -> None:
        self._store, self._health, self._wake_sender = store, health, wake_sender
        self.timeouts = FleetTimeouts(store, actor, wake_sender, submission)
        self.bulk = fleet_bulk(store, actor, wake_sender)

    def now(self) -> datetime:
        return self.timeouts.now

    @cached_property
    def health(self) -> Health:
        return self._health(self.now())

    def endpoints(self) -> list[str]:
        return sorted({*self._last_changes(), *self._syncs()})

    def silent(self, name: str) -> Endpoint | None:
        """Return the endpoint, without its figures, if it does not answer."""
        endpoint = Endpoint(name=name, last_change=None, **_IDLE, **self._syncs().get(name, {}))
        return endpoint if endpoint.is_silent and not self.health.is_blind else None

    def sync(self, name: str) -> None:
        """Compare the endpoint's whole list now. It need not have sent a report yet."""
        theirs = sa.select(reports.c.address).where(reports.c.endpoint == storable(name))
        known = self._store.rows(theirs.order_by(reports.c.changed_at.desc()).limit(1))
        address = known[0]["address"] if known else f"{check_endpoint(name)}.SagaTimeouts"
        with self._store.writing() as connection:
            restart(connection, self._store.now(), storable(name), address)
        self._wake_sender()

    def stop_syncing(self, name: str) -> None:
        """Ask the endpoint for no more snapshots, until a report of its own offers them again."""
        with self._store.writing() as connection:
            connection.execute(endpoints.delete().where(endpoints.c.name == storable(name)))

    def status(self) -> Status:
        due = sa.case((~timeouts.c.paused, timeouts.c.due_at))
        figures = sa.select(
            timeouts.c.endpoint,
            sa.func.count().label("pending"),
            sa.func.count(sa.case((due <= self.now() - OVERDUE_AFTER, 1))).label("overdue"),
            sa.func.min(due).label("next_due"),
        )
        pending = figures.where(timeouts.c.status == "pending").group_by(timeouts.c.endpoint)
        busy = {row["endpoint"]: row for row in self._store.rows(pending)}
        changes, syncs = self._last_changes(), self._syncs()
        [last] = self._store.rows(sa.select(sa.func.max(reports.c.received_at).label("at")))
        unsent = sa.select(operations).where(operations.c.send_after.is_not(None))
        return Status(
            now=self.now(),
            endpoints=[
                Endpoint(
                    name=name,
                    last_change=changes.get(name),
                    **busy.get(name, _IDLE),
                    **syncs.get(name, {}),
                )
                for name in sorted({*changes, *syncs})
            ],
            last_report=last["at"],
            unsent=self._store.count(unsent),
            unanswered=self.count_unanswered(),
            parked=self.count_parked(),
            waiting_reports=self.health.waiting_reports,
            problems=self.health.problems,
        )

    def count_unanswered(self) -> int:
        recent = operations.c.requested_at > self.now() - _ALARMING
        query = sa.select(operations).where(recent, with_status("unanswered", self.now()))
        return self._store.count(query)

    def count_parked(self, up_to: int | None = None) -> int:
        return self._store.count(sa.select(parked), up_to)

    def parked(self, *, limit: int = 50, after: str | None = None) -> Page[Parked]:
        start = sa.func.substr(parked.c.body, 1, _BODY_READ, type_=parked.c.body.type).label("body")
        query = sa.select(*(column for column in parked.c if column.name != "body"), start)
        return self._store.page(query, parked.c.received_at, _parked, limit=limit, after=after)

    def parked_body(self, id: str) -> str:
        for row in self._store.rows(sa.select(parked.c.body).where(parked.c.id == storable(id))):
            return masked(readable(row["body"]))
        raise NotFound(_GONE)

    def discard_parked(self, id: str) -> None:
        with self._store.writing() as connection:
            if not connection.execute(parked.delete().where(parked.c.id == storable(id))).rowcount:
                raise NotFound(_GONE)

    def discard_all_parked(self, as_of: datetime) -> None:
        with self._store.writing() as connection:
            connection.execute(parked.delete().where(parked.c.received_at <= as_of))

    def _syncs(self) -> dict[str, Row]:
        return {
            row["name"]: {
                "address": row["address"],
                "sync": _sync_status(row, self.now()),
                "checked_at": row["checked_at"],
            }
            for row in self._store.rows(sa.select(endpoints))
        }

    def _last_changes(self) -> dict[str, datetime]:
        """When each endpoint last changed something: one step down the index for each."""
        name, at = reports.c.endpoint, reports.c.changed_at
        first = query = sa.select(name, at).order_by(name.desc(), at.desc()).limit(1)
        found = {}
        while rows := self._store.rows(query):
            found[rows[0]["endpoint"]] = rows[0]["changed_at"]
            query = first.where(name < rows[0]["endpoint"])
        return found


def _sync_status(row: Row, now: datetime) -> SyncStatus:
    # A request may be waiting behind the operations of a bulk change.
    if (asked := row["asked_at"]) and now - max(asked, row["heard_at"] or asked) >= _SILENT_AFTER:
        return "no consumer" if row["unread"] else "no answer"
    return (
        "syncing" if row["wanted"] or (row["hurried"] and row["position"] is not None) else "synced"
    )


def _parked(row: Row) -> Parked:
    # To SQLite, a part of no bytes is NULL.
    text = masked(readable(row["body"] or b""))
    is_whole = row["size"] <= _BODY_SHOWN
    return Parked(**{**row, "body": text if is_whole else text[:_BODY_SHOWN]}, is_whole=is_whole)
