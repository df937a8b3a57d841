"""The dispatcher's statements: looking for work, announcing delayed rows, and pruning."""

from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_sagas.core.rows import Address
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.part import Part
from celery_sagas.store.sql import ENDPOINT, NOW, among, delete_using, using
from celery_sagas.store.tables import calls, history, messages, outbox, sagas, seen, timeouts

_m = messages.c
_MOMENT = sa.bindparam("moment", type_=UtcTime())
_UNTIL = sa.bindparam("until", type_=UtcTime())
_MOST = sa.bindparam("most", type_=sa.Integer)


def _first(column: sa.Column[Any], *conditions: Any) -> Any:
    here = column.table.c.endpoint == ENDPOINT
    return sa.select(column).where(here, *conditions).order_by(column).limit(1).scalar_subquery()


_UNLEASED = sa.or_(_m.leased_until.is_(None), _m.leased_until <= NOW)
_SURVEY = sa.select(
    NOW,
    _first(_m.available_at, _m.available_at.is_not(None), _UNLEASED),
    _first(_m.available_at, _m.available_at > NOW),
    _first(timeouts.c.due_at, timeouts.c.status == "waiting"),
    _first(outbox.c.available_at),
)
_UNANNOUNCED = using(
    sa.select(_m.seq, _m.available_at)
    .where(_m.endpoint == ENDPOINT, _m.available_at > _MOMENT, _m.available_at <= _UNTIL)
    .where(_m.announced == sa.false())
    .order_by(_m.available_at)
    .limit(_MOST)
    .with_for_update(skip_locked=True),
    messages,
    "messages_available",
)


def _expired(age: sa.Column[Any], index: str, *columns: sa.Column[Any]) -> sa.Select[Any]:
    table: Any = age.table
    oldest = sa.select(*columns).where(table.c.endpoint == ENDPOINT, age < _MOMENT).order_by(age)
    return using(oldest.limit(_MOST).with_for_update(skip_locked=True), table, index)


_PRUNE = [
    (
        _expired(history.c.at, "history_at", history.c.seq),
        delete_using(history).where(among(history.c.seq, "found")),
    ),
    (
        _expired(seen.c.seen_at, "seen_at", seen.c.message_id),
        delete_using(seen).where(seen.c.endpoint == ENDPOINT, among(seen.c.message_id, "found")),
    ),
    (
        _expired(calls.c.abandoned_at, "calls_abandoned", calls.c.id),
        delete_using(calls).where(among(calls.c.id, "found")),
    ),
]
_EXPIRED_MARKERS = _expired(sagas.c.completed_at, "sagas_completed", sagas.c.saga_type, sagas.c.key)


class Survey(NamedTuple):
    """The database's time, and when each kind of work is next due."""

    now: datetime
    message: datetime | None
    delayed_message: datetime | None
    waiting_timeout: datetime | None
    outbox: datetime | None


class Upkeep(Part):
    def survey(self) -> Survey:
        return Survey(*self._store.execute(_SURVEY).one())

    def announce(self, now: datetime, until: datetime, most: int) -> list[datetime]:
        """Take on the wake-ups of delayed rows that have none. Returns their times."""
        rows = self._store.execute(_UNANNOUNCED, moment=now, until=until, most=most).all()
        self._store.messages.update([seq for seq, _ in rows], announced=True)
        return [at for _, at in rows]

    def prune(self, before: datetime, most: int) -> bool:
        """Delete up to ``most`` expired rows of each table. Returns whether more may remain."""
        execute = self._store.execute
        markers = [Address(*row) for row in execute(_EXPIRED_MARKERS, moment=before, most=most)]
        self._store.sagas.delete(markers)
        counts = [len(markers)]
        for select, delete in _PRUNE:
            if found := list(execute(select, moment=before, most=most).scalars()):
                execute(delete, found=found)
            counts.append(len(found))
        return most in counts
