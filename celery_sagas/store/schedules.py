"""Tasks that repeat, and the outbox's rows as far as they are scheduled tasks."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.cron import ScheduledTask
from celery_sagas.core.rows import ScheduleRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, MOMENT, MOST, NOW, among, delete_using, using
from celery_sagas.store.tables import outbox, schedules

_s, _o = schedules.c, outbox.c
_SELECT = sa.select(*columns_of(schedules, ScheduleRow)).where(_s.endpoint == ENDPOINT)
_LOCK = using(_SELECT.where(among(_s.key, "keys")), schedules).with_for_update()
_DUE = using(_SELECT.where(_s.due_at <= MOMENT), schedules, "schedules_due")
_DUE = _DUE.order_by(_s.due_at).limit(MOST).with_for_update(skip_locked=True)
_DELETE = delete_using(schedules).where(_s.endpoint == ENDPOINT, among(_s.key, "keys"))
# A row's two times differ once a worker has taken it. A called task is listed as a call.
_IS_SCHEDULED = (
    _o.endpoint == ENDPOINT,
    _o.kind == "task",
    _o.available_at == _o.due_at,
    sa.or_(_o.available_at > NOW, _o.key.is_not(None)),
    sa.type_coerce(_o.meta, sa.Text) == "{}",
)


class Schedules(Part):
    def lock(self, key: str) -> ScheduleRow | None:
        return next(iter(rows_as(ScheduleRow, self._sql.ask(_LOCK, keys=[key]))), None)

    def lock_due(self, now: datetime, most: int) -> list[ScheduleRow]:
        return rows_as(ScheduleRow, self._sql.ask(_DUE, moment=now, most=most))

    def save(self, rows: Sequence[ScheduleRow]) -> None:
        self._sql.insert(schedules, rows, "replace", ("endpoint", "key"))

    def delete(self, keys: Collection[str]) -> None:
        if keys:
            self._sql.do(_DELETE, keys=list(keys))

    def page(
        self, named: str | None, after: tuple[datetime, str] | None, limit: int | None
    ) -> list[ScheduledTask]:
        """Soonest first. ``named`` is a key or a task id."""
        sources = (
            sa.select(_s.task_id, _s.type, _s.due_at, _s.key, _s.cron, _s.zone).where(
                _s.endpoint == ENDPOINT
            ),
            sa.select(_o.message_id, _o.type, _o.available_at, _o.key).where(*_IS_SCHEDULED),
        )
        found: list[ScheduledTask] = []
        for select in sources:
            id, _, due, key, *_ = select.selected_columns
            if named is not None:
                select = select.where(sa.or_(sa.type_coerce(id, key.type) == named, key == named))
            if after is not None:
                select = select.where(due >= after[0], sa.or_(due > after[0], id > after[1]))
            rows = self._sql.execute(select.order_by(due, id).limit(limit))
            found += [ScheduledTask(*row) for row in rows]
        return sorted(found, key=lambda each: (each.due_at, each.id))[:limit]

    def lock_single(self, task_id: str) -> list[Any]:
        """The numbers of the outbox's rows for a task that does not repeat."""
        found = sa.select(_o.seq).where(*_IS_SCHEDULED, _o.message_id == task_id)
        return list(self._sql.execute(found.with_for_update()).scalars())
