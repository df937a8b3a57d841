"""Finding timeouts."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import TimeoutRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.search import paging
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import history, messages, sagas, timeouts

PENDING = ("waiting", "staged")
FAILED = ("failed",)

_t, _h = timeouts.c, history.c
# Its saga keeps it waiting: it is paused, or is a workflow that has failed.
IS_PAUSED = _t.saga_id.in_(
    sa.union_all(
        *(
            sa.select(sagas.c.id).where(each.is_not(None))
            for each in sagas.c["paused_at", "failed_at"]
        )
    )
)


@dataclass(frozen=True)
class TimeoutQuery:
    """An empty collection or None means any."""

    statuses: Sequence[str] = (*PENDING, *FAILED)
    saga_types: Sequence[str] | None = None
    keys: Sequence[str] | None = None
    due_from: datetime | None = None
    due_before: datetime | None = None
    # The due time and id at which the previous page ended.
    after: Sequence[Any] | None = None
    saga_ids: Sequence[str] | None = None
    types: Sequence[str] | None = None
    names: Sequence[str] | None = None
    # Leave out those that this operation changed, and those that changed or failed after this time.
    spared_by: str | None = None
    unchanged_since: datetime | None = None
    # With spared_by: keep those that the operation changed and that have failed since.
    unless_failed: bool = False
    # Only those that are overdue, or only those that are not. A paused saga's never are.
    overdue_before: datetime | None = None
    overdue: bool = True


class TimeoutSearch(Part):
    def page(self, query: TimeoutQuery, limit: int | None) -> list[TimeoutRow]:
        """By due time, then id."""
        ranges = [
            rows_as(
                TimeoutRow, paging.page(self._sql, select, (_t.due_at, _t.id), query.after, limit)
            )
            for select in self._ranges(query)
        ]
        merged = heapq.merge(*ranges, key=lambda row: (row.due_at, row.id))
        # A timeout whose status changed between two of the statements was read twice.
        return list(islice({row.id: row for row in merged}.values(), limit))

    def paused(self, ids: Sequence[str]) -> set[str]:
        """Those of the timeouts whose sagas are paused."""
        found = sa.select(_t.id).where(_t.id.in_(ids), IS_PAUSED)
        return set(self._sql.execute(found).scalars()) if ids else set()

    def count(self, query: TimeoutQuery, up_to: int | None = None) -> int:
        return self._count(_counters(self._ranges(query), up_to), up_to)

    def count_between(
        self, query: TimeoutQuery, spans: Sequence[tuple[datetime, datetime]]
    ) -> list[int]:
        within = (_t.due_at >= sa.bindparam("start"), _t.due_at < sa.bindparam("end"))
        counters = _counters([select.where(*within) for select in self._ranges(query)], None)
        return [self._count(counters, None, start=start, end=end) for start, end in spans]

    def _count(self, counters: sa.Select[Any], up_to: int | None, **span: datetime) -> int:
        total = int(sum(self._sql.execute(counters, **span).one()))
        return total if up_to is None else min(total, up_to)

    def _ranges(self, query: TimeoutQuery) -> list[sa.Select[Any]]:
        """Statements that each read one index range, and together cover the query."""
        select = sa.select(*columns_of(timeouts, TimeoutRow)).where(*_conditions(query))
        owners = self._owners(query)
        if owners is None:
            here = select.where(_t.endpoint == ENDPOINT)
            return [here.where(_t.status == status) for status in query.statuses]
        owned = select.where(belongs_here(timeouts), _t.status.in_(query.statuses))
        return [owned.where(_t.saga_id == owner) for owner in owners]

    def _owners(self, query: TimeoutQuery) -> Sequence[str] | None:
        if query.saga_ids or not query.keys:
            return query.saga_ids or None
        keyed = sa.select(sagas.c.id).where(
            sagas.c.endpoint == ENDPOINT, sagas.c.key.in_(query.keys)
        )
        return list(self._sql.execute(keyed).scalars())


def _conditions(query: TimeoutQuery) -> list[paging.Condition]:
    conditions = paging.matching(
        (_t.saga_type, query.saga_types),
        (_t.key, query.keys),
        (_t.type, query.types),
        (_t.name, query.names),
    )
    if query.due_from is not None:
        conditions.append(_t.due_at >= query.due_from)
    if query.due_before is not None:
        conditions.append(_t.due_at < query.due_before)
    if query.overdue_before is not None:
        late = (_t.due_at < query.overdue_before) & ~IS_PAUSED
        conditions.append(late if query.overdue else ~late)
    if query.spared_by is not None:
        spared = ~_changed(_h.operation_id == query.spared_by)
        conditions.append(spared | (_t.status == "failed") if query.unless_failed else spared)
    if query.unchanged_since is not None:
        conditions.append(~_changed(_h.at > query.unchanged_since))
        entry = messages.c.message_id == _t.trigger_id
        failures = sa.select(sa.func.count()).where(
            entry, messages.c.failed_at > query.unchanged_since
        )
        conditions.append((_t.status != "failed") | (failures.scalar_subquery() == 0))
    return conditions


def _changed(condition: paging.Condition) -> paging.Condition:
    # A scalar subquery is run for each timeout. PostgreSQL would turn EXISTS into a join, planned
    # on the belief that no row has this operation's id, while every batch adds more that do.
    changes = sa.select(sa.func.count()).where(
        _h.timeout_id == _t.id, _h.event.in_(("requested", "rescheduled")), condition
    )
    return changes.scalar_subquery() > 0


def _counters(ranges: list[sa.Select[Any]], up_to: int | None) -> sa.Select[Any]:
    if up_to is not None:
        # In index order, or PostgreSQL scans the table in the hope of soon meeting enough.
        ranges = [select.order_by(_t.due_at) for select in ranges]
    counts = (paging.counting(select, up_to).scalar_subquery() for select in ranges)
    return sa.select(sa.literal_column("0"), *counts)
