"""The statements that find timeouts."""

import heapq
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.timeouts import OVERDUE_AFTER, SLEEP
from celery_sagas.engine.rows import TimeoutRow
from celery_sagas.operations import paging
from celery_sagas.operations.filters import bound
from celery_sagas.operations.names import Names, exact, ids
from celery_sagas.store.dialects.base import Sql, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import events, messages, sagas, timeouts
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.timeouts.statements import FAILED, IS_PAUSED, PENDING

_t, _e = timeouts.c, events.c
_AT_ONCE = 1000
_STATUSES = {None: (*PENDING, *FAILED), "pending": PENDING, "overdue": PENDING, "failed": FAILED}


class TimeoutSearch:
    """The timeouts that match a filter at ``now``, and also meet the ``conditions``."""

    def __init__(
        self, names: Names, where: TimeoutFilter, now: datetime, *conditions: paging.Condition
    ) -> None:
        self._statuses, self._saga_ids = _STATUSES[where.status], ids(where.saga_id)
        self._keys = names.keys(where.saga, where.key)
        select = sa.select(*columns_of(timeouts, TimeoutRow)).where(
            *conditions,
            *paging.matching(
                (_t.saga_type, names.sagas(where.saga)),
                (_t.key, self._keys),
                (_t.type, names.types(where.type)),
                (_t.name, exact("A timeout's name", where.name)),
            ),
        )
        if start := bound(where.due_after, "due_after"):
            select = select.where(_t.due_at >= start)
        if end := bound(where.due_before, "due_before"):
            select = select.where(due_before(end))
        self._select = select.where(is_overdue(now)) if where.status == "overdue" else select

    def page(self, sql: Sql, after: Sequence[Any] | None, limit: int | None) -> list[TimeoutRow]:
        """Read by due time, then id. ``after`` is those two of the previous page's last row."""
        ranges = [
            rows_as(TimeoutRow, paging.page(sql, select, (_t.due_at, _t.id), after, limit))
            for select in self._ranges(sql)
        ]
        merged = heapq.merge(*ranges, key=lambda row: (row.due_at, row.id))
        # A timeout whose status changed between two of the statements was read twice.
        return list(islice({row.id: row for row in merged}.values(), limit))

    def count(self, sql: Sql, up_to: int | None = None) -> int:
        total = int(sum(sql.execute(_counters(self._ranges(sql), up_to)).one()))
        return total if up_to is None else min(total, up_to)

    def count_between(self, sql: Sql, spans: Sequence[tuple[datetime, datetime]]) -> list[int]:
        within = (_t.due_at >= sa.bindparam("start"), _t.due_at < sa.bindparam("end"))
        counters = _counters([select.where(*within) for select in self._ranges(sql)], None)
        return [int(sum(sql.execute(counters, start=a, end=b).one())) for a, b in spans]

    def _ranges(self, sql: Sql) -> list[sa.Select[Any]]:
        """Return statements that each read one index range, and together cover the search."""
        owners = self._saga_ids
        if owners is None and self._keys:
            keyed = sagas.c.endpoint == ENDPOINT, sagas.c.key.in_(self._keys)
            owners = list(sql.execute(sa.select(sagas.c.id).where(*keyed)).scalars())
        if owners is None:
            here = self._select.where(_t.endpoint == ENDPOINT)
            return [here.where(_t.status == status) for status in self._statuses]
        owned = self._select.where(belongs_here(timeouts), _t.status.in_(self._statuses))
        return [owned.where(_t.saga_id == owner) for owner in owners]


def paused(sql: Sql, among: Sequence[str]) -> set[str]:
    """Return the ids of those timeouts whose sagas are paused."""
    parts = (among[start : start + _AT_ONCE] for start in range(0, len(among), _AT_ONCE))
    selects = (sa.select(_t.id).where(_t.id.in_(part), IS_PAUSED) for part in parts)
    return {id for select in selects for id in sql.execute(select).scalars()}


def repeats() -> paging.Condition:
    return _t.cron.is_not(None)


def is_sleep() -> paging.Condition:
    return _t.type == SLEEP


def due_before(moment: datetime) -> paging.Condition:
    return _t.due_at < moment


def is_overdue(now: datetime) -> paging.Condition:
    """Match the overdue timeouts. A paused saga's are never overdue."""
    return due_before(now - OVERDUE_AFTER + timedelta.resolution) & ~IS_PAUSED


def unchanged_since(moment: datetime) -> paging.Condition:
    """Match the timeouts that were not requested, rescheduled or failed after that time."""
    entry = messages.c.message_id == _t.trigger_id
    failures = sa.select(sa.func.count()).where(entry, messages.c.failed_at > moment)
    has_not_failed = (_t.status != "failed") | (failures.scalar_subquery() == 0)
    return ~_changed(_e.at > moment) & has_not_failed


def untouched_by(operation_id: str, *, or_failed: bool) -> paging.Condition:
    untouched = ~_changed(_e.operation_id == operation_id)
    return untouched | (_t.status == "failed") if or_failed else untouched


def _changed(condition: paging.Condition) -> paging.Condition:
    # A scalar subquery is run for each timeout. PostgreSQL would turn EXISTS into a join, planned
    # on the belief that no row has this operation's id, while every batch adds more that do.
    changes = sa.select(sa.func.count()).where(
        _e.timeout_id == _t.id, _e.event.in_(("requested", "rescheduled")), condition
    )
    return changes.scalar_subquery() > 0


def _counters(ranges: list[sa.Select[Any]], up_to: int | None) -> sa.Select[Any]:
    if up_to is not None:
        # In index order, or PostgreSQL scans the table in the hope of soon meeting enough.
        ranges = [select.order_by(_t.due_at) for select in ranges]
    counts = (paging.counting(select, up_to).scalar_subquery() for select in ranges)
    return sa.select(sa.literal_column("0"), *counts)
