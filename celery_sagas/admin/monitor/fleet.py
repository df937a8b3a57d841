"""Everything that the monitor's pages and API ask, for one request."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.monitor.changes import with_status
from celery_sagas.admin.monitor.paging import fetch_page
from celery_sagas.admin.monitor.reports import storable
from celery_sagas.admin.monitor.results import Endpoint, Parked, Status
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.monitor.tables import operations, parked, reports, timeouts
from celery_sagas.admin.monitor.timeouts import FleetTimeouts
from celery_sagas.admin.operations import NotFound, Page
from celery_sagas.api.timeouts import OVERDUE_AFTER

_PENDING = timeouts.c.status == "pending"
# Nothing ever answers some operations, so each raises the alarm for this long and no longer.
_ALARMING = timedelta(days=1)


class Fleet:
    def __init__(
        self,
        store: MonitorStore,
        actor: str,
        wake_sender: Callable[[], None] = lambda: None,
        problems: Sequence[str] = (),
    ) -> None:
        self._store, self._problems = store, problems
        self.timeouts = FleetTimeouts(store, actor, wake_sender)

    def now(self) -> datetime:
        return self.timeouts.now

    def endpoints(self) -> list[str]:
        """Those with pending timeouts: one step down the index for each, however many they hold."""
        names: list[str] = []
        first = (
            sa.select(timeouts.c.endpoint).where(_PENDING).order_by(timeouts.c.endpoint).limit(1)
        )
        while rows := self._store.rows(first.where(timeouts.c.endpoint > "".join(names[-1:]))):
            names.append(rows[0]["endpoint"])
        return names

    def status(self) -> Status:
        due = timeouts.c.due_at
        figures = sa.select(
            timeouts.c.endpoint.label("name"),
            sa.func.count().label("pending"),
            sa.func.count(sa.case((due <= self.now() - OVERDUE_AFTER, 1))).label("overdue"),
            sa.func.min(due).label("next_due"),
        )
        rows = self._store.rows(figures.where(_PENDING).group_by("name").order_by("name"))
        [last] = self._store.rows(sa.select(sa.func.max(reports.c.received_at).label("at")))
        unsent = sa.select(operations).where(operations.c.send_after.is_not(None))
        return Status(
            now=self.now(),
            endpoints=[Endpoint(**row) for row in rows],
            last_report=last["at"],
            unsent=self._store.count(unsent),
            unanswered=self.count_unanswered(),
            parked=self.count_parked(),
            problems=list(self._problems),
        )

    def count_unanswered(self) -> int:
        recent = operations.c.requested_at > self.now() - _ALARMING
        query = sa.select(operations).where(recent, with_status("unanswered", self.now()))
        return self._store.count(query)

    def count_parked(self, up_to: int | None = None) -> int:
        return self._store.count(sa.select(parked), up_to)

    def parked(self, *, limit: int = 50, after: str | None = None) -> Page[Parked]:
        start = sa.func.substr(parked.c.body, 1, 10_000, type_=parked.c.body.type).label("body")
        query = sa.select(*(column for column in parked.c if column.name != "body"), start)
        make: Callable[[dict[str, Any]], Parked] = Parked.model_validate
        return fetch_page(self._store, query, parked.c.received_at, make, limit=limit, after=after)

    def discard_parked(self, id: str) -> None:
        with self._store.writing() as connection:
            if not connection.execute(parked.delete().where(parked.c.id == storable(id))).rowcount:
                raise NotFound("That message is no longer parked.")

    def discard_all_parked(self, as_of: datetime) -> None:
        with self._store.writing() as connection:
            connection.execute(parked.delete().where(parked.c.received_at <= as_of))
