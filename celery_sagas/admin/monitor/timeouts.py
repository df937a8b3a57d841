"""The fleet's timeouts, behind the same methods as one endpoint's, so that they share pages."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.monitor import changes, state
from celery_sagas.admin.monitor.reports import normal_id
from celery_sagas.admin.monitor.results import Event, FleetPreview, Timeout, TimeoutDetail
from celery_sagas.admin.monitor.selection import (
    FleetFilter,
    FleetHistoryFilter,
    Selection,
    matching,
    pending,
)
from celery_sagas.admin.monitor.tables import operations, reports, timeouts
from celery_sagas.api.errors import NotFound
from celery_sagas.api.timeouts import OVERDUE_AFTER, SLEEP
from celery_sagas.api.times import instant
from celery_sagas.operations.bulk import SAMPLE, Order
from celery_sagas.operations.paging import Page
from celery_sagas.timeouts.bulk import BulkChange
from celery_sagas.timeouts.models import DueBucket

# A timeout that its saga moves at every heartbeat has a history with no end.
_MOST_EVENTS = 200
_MOST_OPERATIONS = 10

# An endpoint of the first release does not say who asked, but of our own operations we know.
_EVENTS = sa.select(
    *(column for column in reports.c if column.name not in ("actor", "why", "key")),
    # A rejection has no key if its saga was not found, or not looked for.
    sa.func.coalesce(reports.c.key, operations.c.key).label("key"),
    sa.func.coalesce(operations.c.actor, reports.c.actor).label("actor"),
    sa.func.coalesce(operations.c.reason, reports.c.why).label("why"),
    operations.c.action,
).outerjoin(operations, operations.c.id == reports.c.operation_id)


class FleetTimeouts(changes.TimeoutChanges):
    def page(
        self, where: FleetFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[Timeout]:
        query = changes.WITH_PAYLOAD.where(*pending(where, self.now))
        due, make = timeouts.c.due_at, self._timeout
        return self.store.page(query, due, make, limit=limit, after=after, newest_first=False)

    def count(self, where: FleetFilter, *, up_to: int | None = None) -> int:
        return self.store.count(sa.select(timeouts).where(*pending(where, self.now)), up_to)

    def due_chart(self, where: FleetFilter, edges: Sequence[datetime]) -> Sequence[DueBucket]:
        query, due = sa.select(timeouts).where(*pending(where, self.now)), timeouts.c.due_at
        return [
            DueBucket(start, end, self.store.count(query.where(due >= start, due < end)))
            for start, end in pairwise(edges)
        ]

    def recent_changes(
        self, where: FleetHistoryFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[Event]:
        query = _EVENTS.where(*matching(reports, where))
        return self.store.page(query, reports.c.changed_at, _event, limit=limit, after=after)

    def detail(self, id: str) -> TimeoutDetail:
        id = normal_id(id)
        # Read first, so that a request never shows as applied beside the timeout as it was before.
        latest = self.operations(timeout_id=id, limit=_MOST_OPERATIONS)
        found = self.store.rows(changes.WITH_PAYLOAD.where(timeouts.c.id == id))
        history = self._history_of(id, found[0] if found else None)
        if not history:
            raise NotFound(f'No report has told of a timeout with the id "{id[:100]}".')
        status: Any = found[0]["status"] if found else "unknown"
        return TimeoutDetail(
            id=id,
            timeout=self._timeout(found[0]) if status == "pending" else None,
            status=status,
            endpoint=found[0]["endpoint"] if found else history[-1].endpoint,
            history=history[-_MOST_EVENTS:],
            more_events=len(history) > _MOST_EVENTS,
            operations=latest.items,
            more_operations=latest.next is not None,
        )

    def preview(self, where: FleetFilter, change: BulkChange, as_of: datetime) -> FleetPreview:
        # A batch of reports that began before `as_of` counts as previewed, so let it commit.
        with self.store.writing():
            pass
        selection, due = Selection(where, change, as_of), timeouts.c.due_at
        count = self.store.count(selection.chosen)
        first = changes.with_payload(selection.chosen).order_by(due, timeouts.c.id).limit(SAMPLE)
        sample = [self._timeout(row) for row in self.store.rows(first)]
        in_past = count if change.at and change.at <= as_of else 0
        if change.by:
            edge = change.by.reversed().applied_to(as_of)
            in_past = self.store.count(selection.chosen.where(due < edge))
        sleeps = selection.chosen.where(timeouts.c.type == SLEEP)
        paused = selection.chosen.where(timeouts.c.paused)
        repeating = selection.chosen.where(timeouts.c.cron.is_not(None))
        moved = [] if change.action == "cancel" else sample
        return FleetPreview(
            count=count,
            sample=sample,
            as_of=as_of,
            already_done=self.store.count(selection.had_it_before),
            new_times=[change.due(each.due_at or as_of) or as_of for each in moved],
            in_past=in_past,
            sleeps=self.store.count(sleeps) if change.action == "cancel" else 0,
            paused=self.store.count(paused) if change.action == "trigger" else 0,
            repeating=self.store.count(repeating) if change.action == "cancel" else 0,
            under_way=self.store.count(selection.busy),
        )

    def order(self, where: FleetFilter, change: BulkChange, as_of: datetime) -> Order:
        as_of = instant(as_of, "as_of")
        return change.order(where, as_of, Selection(where, change, as_of).targets(self.store))

    def _history_of(self, id: str, row: dict[str, Any] | None) -> Sequence[Event]:
        its_own = _EVENTS.where(reports.c.timeout_id == id)
        latest = its_own.order_by(reports.c.changed_at.desc(), reports.c.version.desc())
        rows = self.store.rows(latest.limit(_MOST_EVENTS + 1))
        if row and row["status"] == "ended":
            completion = (reports.c.saga_id == row["saga_id"], reports.c.kind == "completed")
            newest = (reports.c.changed_at.desc(), reports.c.id)
            rows += self.store.rows(_EVENTS.where(*completion).order_by(*newest).limit(1))
        rows.sort(key=lambda r: (r["changed_at"], r["version"] or 2**31, r["kind"] in state.ENDING))
        return [_event(row) for row in rows]

    def _timeout(self, row: dict[str, Any]) -> Timeout:
        is_late = row["due_at"] <= self.now - OVERDUE_AFTER
        return Timeout(**row, overdue=is_late and not row["paused"])


def _event(row: dict[str, Any]) -> Event:
    return Event(
        **{**row, "at": row["changed_at"], "rejection": row["reason"], "reason": row["why"]}
    )
