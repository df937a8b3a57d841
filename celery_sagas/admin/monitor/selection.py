"""Which timeouts a filter means, and which of them a bulk change would touch."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

import sqlalchemy as sa

from celery_sagas.admin.monitor.changes import under_way
from celery_sagas.admin.monitor.reports import normal_id, storable
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.monitor.tables import operations, timeouts
from celery_sagas.api.timeouts import OVERDUE_AFTER
from celery_sagas.operations.bulk import SELECTED_AT_ONCE, Target
from celery_sagas.operations.filters import bound
from celery_sagas.operations.names import check_text
from celery_sagas.timeouts.bulk import BulkChange
from celery_sagas.timeouts.models import TimeoutFilter, TimeoutHistoryFilter

Condition = sa.ColumnElement[bool]


class FleetHistoryFilter(TimeoutHistoryFilter):
    endpoint: str | None = None
    """Only those of this endpoint."""


class FleetFilter(FleetHistoryFilter, TimeoutFilter):
    # Reports do not tell that a timeout's handler failed.
    status: Literal["pending", "overdue"] | None = None


def matching(table: sa.Table, where: FleetHistoryFilter) -> list[Condition]:
    values = {**vars(where), "saga_type": where.saga}
    values["saga_id"] = where.saga_id and normal_id(where.saga_id)
    names = ("endpoint", "saga_type", "key", "saga_id", "type")
    given = {name: check_text(name, values[name]) for name in names if values[name] is not None}
    return [table.c[name] == storable(text) for name, text in given.items()]


def pending(where: FleetFilter, now: datetime) -> list[Condition]:
    due = timeouts.c.due_at
    conditions = [timeouts.c.status == "pending", *matching(timeouts, where)]
    if where.status == "overdue":
        conditions += [due <= now - OVERDUE_AFTER, ~timeouts.c.paused]
    if where.name is not None:
        conditions.append(timeouts.c.name == storable(check_text("name", where.name)))
    if start := bound(where.due_after, "due_after"):
        conditions.append(due >= start)
    if end := bound(where.due_before, "due_before"):
        conditions.append(due < end)
    return conditions


class Selection:
    """The timeouts that matched at `as_of`, and that nothing has changed since."""

    def __init__(self, where: FleetFilter, change: BulkChange, as_of: datetime) -> None:
        self._change = change
        known = sa.select(timeouts).where(*pending(where, as_of), timeouts.c.received_at <= as_of)
        same = (
            sa.select(sa.func.count())
            .where(operations.c.timeout_id == timeouts.c.id)
            .where(operations.c.bulk_change == change.operation_id)
            .where(operations.c.outcome == "applied")
            .scalar_subquery()
        )
        free = known.where(~under_way(as_of))
        self.busy = known.where(under_way(as_of))
        self.had_it_before = free.where(same > 0)
        self.chosen = free if change.again else free.where(same == 0)

    def targets(self, store: MonitorStore) -> Iterator[Target]:
        due, after = timeouts.c.due_at, None
        while True:
            page = store.page(
                self.chosen, due, dict, limit=SELECTED_AT_ONCE, after=after, newest_first=False
            )
            for row in page.items:
                # One that cannot move refuses the change before it starts.
                self._change.due(row["due_at"])
                yield row["id"], row["version"]
            if (after := page.next) is None:
                return
