"""Timeout rows. Except for staging, they change only under their saga's lock."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from celery_sagas.engine.rows import TimeoutRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    MOMENT,
    MOST,
    Sweep,
    among,
    belongs_here,
    delete_using,
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import events, messages, sagas, timeouts

_t, _m = timeouts.c, messages.c
PENDING = ("waiting", "staged")
FAILED = ("failed",)
# Its saga keeps it waiting: it is paused, or is a workflow that has failed.
IS_PAUSED = _t.saga_id.in_(
    sa.union_all(
        *(
            sa.select(sagas.c.id).where(each.is_not(None))
            for each in sagas.c["paused_at", "failed_at"]
        )
    )
)
_COLUMNS = columns_of(timeouts, TimeoutRow)
_SELECT = sa.select(*_COLUMNS)
_THESE = among(_t.id, "ids")
_OF_SAGAS = among(_t.saga_id, "ids")

_GET = using(_SELECT.where(_THESE, belongs_here(timeouts)), timeouts)
_LOCK = _GET.with_for_update()
_NAMED = using(
    _SELECT.where(_t.saga_id == sa.bindparam("saga"), _t.name == sa.bindparam("named")),
    timeouts,
    "timeouts_name",
)
_ALL_OF_SAGAS = one_plan(using(_SELECT.where(_OF_SAGAS), timeouts, "timeouts_saga"))
_TYPES_OF_SAGAS = _ALL_OF_SAGAS.where(among(_t.type, "types"))
_DELETE = delete_using(timeouts).where(_THESE)
_SET_STATUS = update_using(timeouts).where(_THESE, _t.trigger_id == sa.bindparam("trigger"))
_STAGE = Sweep(
    update_using(timeouts).values(status="staged"),
    using(sa.select(_t.id), timeouts, "timeouts_due")
    .where(_t.endpoint == ENDPOINT, _t.status == "waiting", _t.due_at <= MOMENT)
    .order_by(_t.due_at, _t.id)
    .limit(MOST)
    .with_for_update(skip_locked=True),
    *_COLUMNS,
)

_COPIED = ("endpoint", "saga_type", "key", "saga_id", "type", "version", "due_at")
_RECORD_ENDED = one_plan(
    sa.insert(events)
    .inline()
    .from_select(
        [*_COPIED, "timeout_id", "event", "at", "ages_from", "in_journal", "details"],
        _ALL_OF_SAGAS.with_only_columns(
            *(_t[name] for name in _COPIED),
            _t.id,
            sa.literal_column("'ended'"),
            MOMENT.label("at"),
            MOMENT.label("ages_from"),
            sa.false(),
            sa.literal_column("'{}'"),
        ),
    )
)
_STAGED = sa.select(_t.id).where(_OF_SAGAS, _t.status == "staged")
_LOCK_STAGED = using(_STAGED, timeouts, "timeouts_saga").with_for_update()
_DELETE_FAILED = Sweep(
    delete_using(messages),
    using(using(sa.select(_m.seq), messages, "messages_failed"), timeouts, "timeouts_saga")
    .where(_OF_SAGAS, _t.status == "failed")
    .where(_m.message_id == _t.trigger_id, _m.failed_at.is_not(None))
    .correlate(None),
)
_DELETE_OF_SAGAS = one_plan(delete_using(timeouts, "timeouts_saga").where(_OF_SAGAS))
_OUTLINES = (
    sa.select(_t.id, _t.trigger_id, sa.func.length(_t.payload))
    .where(_t.id > sa.bindparam("after"), belongs_here(timeouts))
    .order_by(_t.id)
    .limit(MOST)
)


class Outline(NamedTuple):
    id: str
    trigger_id: str
    # Of its payload, in bytes.
    size: int


class TimeoutRows(Part):
    def get(self, ids: Collection[str], *, lock: bool = False) -> Iterator[TimeoutRow]:
        """Read these timeouts. ``lock`` also sees past a caller's MySQL snapshot."""
        found = [self._sql.ask(_LOCK if lock else _GET, ids=list(ids))] if ids else []
        return (row for each in found for row in rows_as(TimeoutRow, each))

    def outlines(self, after: str, most: int) -> list[Outline]:
        """Return the timeouts whose ids come next, without reading their payloads."""
        return [Outline(*row) for row in self._sql.execute(_OUTLINES, after=after, most=most)]

    def named(self, saga_id: str, name: str) -> list[TimeoutRow]:
        return rows_as(TimeoutRow, self._sql.ask(_NAMED, saga=saga_id, named=name))

    def of_sagas(self, ids: Collection[str], types: Collection[str] | None) -> list[TimeoutRow]:
        statement = _ALL_OF_SAGAS if types is None else _TYPES_OF_SAGAS
        return rows_as(TimeoutRow, self._sql.ask(statement, ids=list(ids), types=list(types or ())))

    def add(self, rows: Sequence[TimeoutRow]) -> None:
        self._sql.insert(timeouts, rows)

    def delete(self, ids: Collection[str]) -> None:
        if ids:
            self._sql.do(_DELETE, ids=list(ids))

    def end(self, saga_ids: list[str], now: datetime) -> None:
        """These sagas' timeouts end with them, and leave the failed list. None is loaded."""
        if saga_ids:
            self._sql.do(_RECORD_ENDED, ids=saga_ids, moment=now)
            # This waits for a worker that is parking one of them, so that the next sees its row.
            self._sql.do(_LOCK_STAGED, ids=saga_ids)
            self._sql.sweep(_DELETE_FAILED, ids=saga_ids)
            self._sql.do(_DELETE_OF_SAGAS, ids=saga_ids)

    def stage(self, until: datetime, most: int) -> list[TimeoutRow]:
        """Mark the soonest waiting timeouts as staged. The caller adds their message rows."""
        rows = rows_as(TimeoutRow, self._sql.sweep(_STAGE, moment=until, most=most))
        return sorted(rows, key=lambda row: (row.due_at, row.id))

    def stop_repeating(self, row: TimeoutRow) -> None:
        self._sql.do(_SET_STATUS, ids=[row.id], trigger=row.trigger_id, cron=None, zone=None)

    def set_status(self, timeout_id: str, trigger_id: str, status: str) -> None:
        """Set the status, unless the timeout has since been moved, cancelled or fired."""
        self._sql.do(_SET_STATUS, ids=[timeout_id], trigger=trigger_id, status=status)
