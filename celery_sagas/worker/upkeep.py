"""The dispatcher's statements: looking for work, announcing delayed rows, and pruning."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.rows import Address
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.dialects.base import Part, Rows
from celery_sagas.store.messages import FLOOR, UNLEASED
from celery_sagas.store.receipts import IS_ANSWER, IS_SEEN
from celery_sagas.store.sagas import SagaRows
from celery_sagas.store.sql import (
    ENDPOINT,
    LATER,
    MOMENT,
    MOST,
    NOW,
    Sweep,
    among,
    belongs_here,
    delete_using,
    update_using,
    using,
)
from celery_sagas.store.tables import (
    bulk,
    bulk_batches,
    calls,
    messages,
    receipts,
    sagas,
    tasks,
    timeouts,
)

_m = messages.c


def _first(column: sa.Column[Any], *conditions: Any) -> Any:
    here = column.table.c.endpoint == ENDPOINT
    return sa.select(column).where(here, *conditions).order_by(column).limit(1).scalar_subquery()


_LATER = sa.select(LATER)
_SURVEY = sa.select(
    NOW,
    _first(_m.available_at, _m.available_at >= FLOOR, UNLEASED),
    _first(_m.available_at, _m.available_at > NOW),
    _first(timeouts.c.due_at, timeouts.c.status == "waiting", timeouts.c.due_at >= FLOOR),
    _first(tasks.c.available_at, tasks.c.available_at >= FLOOR),
    _first(tasks.c.check_at, tasks.c.state == "scheduled", tasks.c.check_at.is_not(None)),
    _first(tasks.c.check_at, tasks.c.state == "ready", tasks.c.check_at.is_not(None)),
)
_ANNOUNCE = Sweep(
    update_using(messages).values(has_wake_up=True),
    using(sa.select(_m.seq), messages, "messages_available")
    .where(_m.endpoint == ENDPOINT, _m.available_at > MOMENT, _m.has_wake_up == sa.false())
    .where(_m.available_at <= sa.bindparam("until", type_=UtcTime()))
    .order_by(_m.available_at)
    .limit(MOST)
    .with_for_update(skip_locked=True),
    _m.available_at,
)


def _expired(age: sa.Column[Any], index: str, *columns: sa.Column[Any]) -> sa.Select[Any]:
    table: Any = age.table
    oldest = sa.select(*columns).where(table.c.endpoint == ENDPOINT, age < MOMENT).order_by(age)
    return using(oldest.limit(MOST).with_for_update(skip_locked=True), table, index)


_OLD_RECEIPTS = _expired(receipts.c.at, "receipts_at", receipts.c.message_id)
_DELETE_RECEIPTS = delete_using(receipts).where(belongs_here(receipts))
_PRUNE = [
    Sweep(
        _DELETE_RECEIPTS.where(IS_ANSWER),
        # A withdrawn message is dropped only for as long as its row says so.
        _OLD_RECEIPTS.where(IS_ANSWER, receipts.c.status != "withdrawn"),
    ),
    Sweep(_DELETE_RECEIPTS.where(IS_SEEN), _OLD_RECEIPTS.where(IS_SEEN)),
    Sweep(delete_using(calls), _expired(calls.c.abandoned_at, "calls_abandoned", calls.c.id)),
    Sweep(
        delete_using(bulk).where(bulk.c.endpoint == ENDPOINT),
        _expired(bulk.c.ages_from, "bulk_age", bulk.c.id),
    ),
    Sweep(
        delete_using(bulk_batches),
        _expired(bulk_batches.c.ages_from, "bulk_batches_age", bulk_batches.c.seq),
    ),
]
_EXPIRED_MARKERS = _expired(sagas.c.completed_at, "sagas_completed", sagas.c.saga_type, sagas.c.key)
_OF_TYPES = among(sagas.c.saga_type, "types")
_EXPIRED_OF_TYPES = _EXPIRED_MARKERS.where(_OF_TYPES)
_EXPIRED_OF_OTHERS = _EXPIRED_MARKERS.where(sa.not_(_OF_TYPES))


class Survey(NamedTuple):
    """The database's time, and when each kind of work is next due."""

    now: datetime
    message: datetime | None
    delayed_message: datetime | None
    waiting_timeout: datetime | None
    outbox: datetime | None
    # A cron rule's occurrence, or the time at which a task begins to wait for its limit.
    scheduled: datetime | None
    inline_call: datetime | None

    @property
    def oldest(self) -> datetime:
        times = self.message, self.waiting_timeout, self.outbox, self.inline_call
        return min(filter(None, (self.now, *times)))


class Upkeep(Part):
    def survey(self, floor: datetime = EARLIEST) -> Survey:
        [found] = self._sql.ask(_SURVEY, floor=floor)
        return Survey(*found)

    def waiting_lanes(self, patience: timedelta) -> Iterator[tuple[int, datetime]]:
        """Each lane in which a row has been ready for that long, and since when."""
        lanes, ago = self._sql.lanes(), self._sql.ask(_LATER, **self._sql.after(-patience))
        return _waiting(lanes, ago)

    def announce(self, now: datetime, until: datetime, most: int) -> list[datetime]:
        """Take on the wake-ups of delayed rows that have none. Returns their times."""
        return [at for (at,) in self._sql.sweep(_ANNOUNCE, moment=now, until=until, most=most)]

    def prune(self, before: datetime, most: int, own: Mapping[str, datetime] | None = None) -> bool:
        """Delete up to ``most`` expired rows of each table. Returns whether more may remain.

        ``own`` has the saga types whose markers are kept until another time.
        """
        own = own or {}
        usual = _EXPIRED_OF_OTHERS if own else _EXPIRED_MARKERS
        markers = [self._sql.ask(usual, moment=before, most=most, types=list(own))]
        for name, moment in own.items():
            markers.append(self._sql.ask(_EXPIRED_OF_TYPES, moment=moment, most=most, types=[name]))
        found = [self._sql.sweep(each, moment=before, most=most) for each in _PRUNE]
        expired = [Address(*row) for rows in markers for row in rows]
        SagaRows(self._sql).delete(expired)
        LookupRows(self._sql).forget(expired)
        return any(len(list(rows)) == most for rows in (*markers, *found))


def _waiting(lanes: Rows, ago: Rows) -> Iterator[tuple[int, datetime]]:
    """A generator, so that the statements can share a round trip with later ones."""
    [(latest,)] = ago
    yield from ((lane, first) for lane, first in lanes if first and first <= latest)
