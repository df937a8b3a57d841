"""Totals over an endpoint: how much waits, since when, and under which type names."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_sagas.api.timeouts import OVERDUE_AFTER
from celery_sagas.api.times import NEVER
from celery_sagas.operations.paging import Condition
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.messages import IS_DEADLINE, IS_EARLY
from celery_sagas.store.receipts import IS_SEEN, WITH_IDS
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import messages, sagas, tasks, timeouts
from celery_sagas.tasks.statements import IS_SCHEDULED
from celery_sagas.timeouts.statements import FAILED, IS_PAUSED, PENDING

_m, _t, _o, _s = messages.c, timeouts.c, tasks.c, sagas.c


class Tally(NamedTuple):
    total: int
    oldest: datetime | None


class Totals(NamedTuple):
    ready: Tally
    delayed: Tally
    held: Tally
    failed: Tally
    pending_timeouts: Tally
    due_timeouts: Tally
    overdue_timeouts: Tally
    failed_timeouts: Tally
    unsent: Tally
    inline_calls: Tally
    kept: Tally
    paused_sagas: Tally
    due_schedules: Tally
    overdue_schedules: Tally
    paused_schedules: Tally


class Census(Part):
    def totals(self, now: datetime) -> Totals:
        # A timeout's message row is counted as its timeout.
        ours = _m.kind != "timeout"
        later = _m.available_at > now
        return Totals(
            ready=self._tally(_m.available_at, _m.available_at <= now, ours),
            delayed=self._tally(_m.available_at, later, ours, _m.held == sa.false(), ~IS_DEADLINE),
            held=self._tally(_m.ordered_at, later, IS_EARLY),
            failed=self._tally(_m.failed_at, _m.available_at.is_(None)),
            pending_timeouts=self._tally(_t.due_at, _t.status.in_(PENDING)),
            due_timeouts=self._tally(
                _t.due_at, _t.status.in_(PENDING), _t.due_at <= now, ~IS_PAUSED
            ),
            overdue_timeouts=self._tally(
                _t.due_at, _t.status.in_(PENDING), _t.due_at <= now - OVERDUE_AFTER, ~IS_PAUSED
            ),
            failed_timeouts=self._tally(_t.due_at, _t.status.in_(FAILED)),
            unsent=self._tally(_o.due_at, _o.due_at <= now, _o.available_at.is_not(None)),
            inline_calls=self._tally(_o.check_at, _o.state == "ready"),
            kept=self._tally(_m.ordered_at, _m.available_at == NEVER, _m.held == sa.true()),
            paused_sagas=self._tally(_s.paused_at, _s.paused_at.is_not(None)),
            due_schedules=self._schedules_due(now),
            overdue_schedules=self._schedules_due(now - OVERDUE_AFTER),
            paused_schedules=self._tally(_o.paused_at, *IS_SCHEDULED, _o.paused_at.is_not(None)),
        )

    def saga_types(self) -> list[tuple[str, int, int]]:
        """Type, count and highest state version of the sagas that have not completed."""
        live = self._grouped((_s.saga_type,), _s.status != "completed")
        return self._rows(live.add_columns(sa.func.max(_s.state_version)))

    def timeout_types(self) -> list[tuple[str, str, int]]:
        """Saga type, timeout type and count."""
        return self._rows(self._grouped((_t.saga_type, _t.type)))

    def message_types(self) -> list[tuple[str, int]]:
        """Type and count of the unfinished messages that need their class to be handled."""
        kinds = _m.kind.in_(("message", "share", "reply"))
        return self._rows(self._grouped((_m.type,), kinds, _m.available_at.is_not(None)))

    def count_seen(self, message_ids: Collection[str]) -> int:
        known = sa.select(sa.func.count()).where(*WITH_IDS, IS_SEEN)
        return int(self._sql.execute(known, ids=list(message_ids)).scalar_one())

    def _tally(self, time: sa.Column[Any], *conditions: Condition) -> Tally:
        select = sa.select(sa.func.count(), sa.func.min(time))
        here = select.where(time.table.c.endpoint == ENDPOINT, *conditions)
        return Tally(*self._sql.execute(here).one())

    def _schedules_due(self, by: datetime) -> Tally:
        """Count what a worker should have seen to by then. A paused rule has neither time."""
        time = sa.func.coalesce(_o.check_at, _o.available_at)
        select = sa.select(sa.func.count(), sa.func.min(time)).where(*IS_SCHEDULED, time <= by)
        return Tally(*self._sql.execute(select).one())

    def _grouped(
        self, columns: tuple[sa.Column[Any], ...], *conditions: Condition
    ) -> sa.Select[Any]:
        select = sa.select(*columns, sa.func.count()).group_by(*columns).order_by(*columns)
        return select.where(columns[0].table.c.endpoint == ENDPOINT, *conditions)

    def _rows(self, select: sa.Select[Any]) -> list[Any]:
        return [tuple(row) for row in self._sql.execute(select)]
