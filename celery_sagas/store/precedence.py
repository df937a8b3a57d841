"""Finding the unfinished work that a timeout must not overtake."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.part import Part
from celery_sagas.store.sql import ENDPOINT, among, belongs_here, delete_using, using
from celery_sagas.store.tables import messages, timeouts, waits

_m, _w, _t = messages.c, waits.c, timeouts.c
_BEFORE = sa.bindparam("before", type_=UtcTime())
_OLDER = (_m.ordered_at < _BEFORE, _m.failed_at.is_(None), sa.not_(among(_m.seq, "own")))

_UNROUTED = using(
    sa.select(_m.ordered_at, _m.type, _m.body, _m.headers)
    .where(_m.endpoint == ENDPOINT, _m.routed == sa.false(), among(_m.type, "types"), *_OLDER)
    .order_by(_m.ordered_at)
    .limit(sa.bindparam("most", type_=sa.Integer)),
    messages,
    "messages_unrouted",
)
_ADDRESSED = using(
    sa.select(_m.saga_type, _m.key, sa.func.min(_m.ordered_at))
    .where(belongs_here(messages), among(_m.key, "keys"), _m.kind != "timeout", *_OLDER)
    .group_by(_m.saga_type, _m.key),
    messages,
    "messages_key",
)
_WAITING = (
    sa.select(_w.saga_type, _w.key, sa.func.min(_m.ordered_at))
    .join_from(waits, messages, _m.seq == _w.message_seq)
    .where(_w.endpoint == ENDPOINT, among(_w.key, "keys"), *_OLDER)
    .group_by(_w.saga_type, _w.key)
)
_ROUTED = sa.union_all(_ADDRESSED, _WAITING)
_EARLIER_TIMEOUTS = using(
    sa.select(_t.saga_type, _t.key, sa.func.min(_t.due_at))
    .where(among(_t.saga_id, "ids"), _t.due_at < _BEFORE, _t.status != "failed")
    .where(sa.not_(among(_t.trigger_id, "firing")))
    .group_by(_t.saga_type, _t.key),
    timeouts,
    "timeouts_saga",
)
_FORGET = delete_using(waits).where(among(_w.message_seq, "seqs"))


@dataclass
class _Wait:
    message_seq: int
    saga_type: str
    key: str


class Precedence(Part):
    def unrouted(
        self, types: Collection[str], before: datetime, own: list[int], most: int
    ) -> Sequence[tuple[datetime, str, bytes, dict[str, str]]]:
        """The oldest rows of these types whose sagas are known only by decoding them."""
        found = self._store.execute(_UNROUTED, types=list(types), before=before, own=own, most=most)
        return [(at, name, body, headers) for at, name, body, headers in found]

    def routed(
        self, keys: list[str], before: datetime, own: list[int]
    ) -> list[tuple[Address, datetime]]:
        """For each saga with one of these keys, the time of its oldest recorded message."""
        found = self._store.execute(_ROUTED, keys=keys, before=before, own=own)
        return [(Address(saga_type, key), at) for saga_type, key, at in found]

    def earlier_timeouts(
        self, saga_ids: list[str], before: datetime, firing: list[str]
    ) -> list[tuple[Address, datetime]]:
        found = self._store.execute(_EARLIER_TIMEOUTS, ids=saga_ids, before=before, firing=firing)
        return [(Address(saga_type, key), at) for saga_type, key, at in found]

    def record(self, routes: Iterable[tuple[StoredMessage, Collection[Address]]]) -> None:
        """Note the sagas of locked rows that are about to wait."""
        fresh = [(row, refs) for row, refs in routes if not row.routed]
        self._store.insert(waits, [_Wait(row.seq, *ref) for row, refs in fresh for ref in refs])
        self._store.messages.update([row.seq for row, _ in fresh], routed=True)

    def forget(self, rows: Iterable[StoredMessage]) -> None:
        if seqs := [row.seq for row in rows if row.routed and row.key is None]:
            self._store.execute(_FORGET, seqs=seqs)
