"""Which timeouts a filter means, and which of them a bulk change would touch."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.admin.monitor.changes import under_way
from celery_sagas.admin.monitor.reports import normal_id, storable
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.monitor.tables import operations, timeouts
from celery_sagas.admin.operations import BulkChange, TimeoutFilter
from celery_sagas.admin.operations.bulk import Target
from celery_sagas.api.timeouts import OVERDUE_AFTER

Condition = sa.ColumnElement[bool]

_SELECTED_AT_ONCE = 1000


@dataclass(frozen=True)
class FleetFilter(TimeoutFilter):
    endpoint: str | None = None


def matching(table: sa.Table, where: FleetFilter) -> list[Condition]:
    values = {**asdict(where), "saga_type": where.saga}
    values["saga_id"] = where.saga_id and normal_id(where.saga_id)
    names = ("endpoint", "saga_type", "key", "saga_id", "type")
    return [table.c[name] == storable(values[name]) for name in names if values[name] is not None]


def pending(where: FleetFilter, now: datetime) -> list[Condition]:
    due = timeouts.c.due_at
    conditions = [timeouts.c.status == "pending", *matching(timeouts, where)]
    if where.status == "overdue":
        conditions.append(due <= now - OVERDUE_AFTER)
    if where.due_after:
        conditions.append(due >= where.due_after)
    if where.due_before:
        conditions.append(due < where.due_before)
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
                self.chosen, due, dict, limit=_SELECTED_AT_ONCE, after=after, newest_first=False
            )
            for row in page.items:
                # One that cannot move refuses the change before it starts.
                self._change.due(row["due_at"])
                yield row["id"], row["version"]
            if (after := page.next) is None:
                return
