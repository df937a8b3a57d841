"""Finding the unfinished work that a row must not overtake."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from celery_sagas.core import lanes
from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.messages import STEPPED_BACK, UNLEASED
from celery_sagas.store.sql import (
    ENDPOINT,
    MOST,
    NOW,
    among,
    belongs_here,
    delete_using,
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import messages, timeouts, waits

_m, _w, _t = messages.c, waits.c, timeouts.c
_BEFORE = sa.bindparam("before", type_=UtcTime())
_OLDER = (_m.ordered_at <= _BEFORE, _m.failed_at.is_(None), sa.not_(among(_m.seq, "own")))
READY, RESTING = 1, 2
_FREE = sa.case(
    (sa.not_(UNLEASED), 0), (_m.available_at <= NOW, READY), (STEPPED_BACK, RESTING), else_=0
)
_KIND = sa.case((_m.held == sa.true(), "held"), else_=sa.type_coerce(_m.kind, sa.String))


def _older(by: sa.Column[Any], name: sa.Column[Any], *conditions: Any) -> sa.Select[Any]:
    columns = by, name, _m.seq, _m.ordered_at, _KIND, _FREE
    found = sa.select(*columns).where(among(by, "keys"), *conditions, *_OLDER)
    return found.order_by(by, _m.ordered_at, _m.seq).limit(MOST)


# A row's saga is named in the row, in the waits, or by its hint.
_HERE = belongs_here(messages)
_NAMED = one_plan(using(_older(_m.key, _m.saga_type, _HERE), messages, "messages_key"))
_WAITING = _older(_w.key, _w.saga_type, belongs_here(waits), _m.seq == _w.message_seq)
_HINTED = _older(_m.key_hash, _m.lane, _HERE, _m.routed == sa.false())
_HINTED = one_plan(using(_HINTED, messages, "messages_key_hash"))
_UNDECODED = using(
    sa.select(*columns_of(messages, StoredMessage), _FREE)
    .where(_m.endpoint == ENDPOINT, among(_m.lane, "lanes"), _m.available_at <= _BEFORE)
    .where(_m.routed == sa.false(), sa.not_(among(_m.seq, "own")))
    .limit(MOST),
    messages,
    "messages_lane",
)
_EARLIER_TIMEOUTS = using(
    sa.select(_t.saga_id, sa.func.min(_t.due_at))
    .where(among(_t.saga_id, "ids"), _t.due_at < _BEFORE, _t.status != "failed")
    .where(sa.not_(among(_t.trigger_id, "firing")))
    .group_by(_t.saga_id),
    timeouts,
    "timeouts_saga",
)
_UNCLAIMED = using(
    sa.select(_m.seq)
    .where(among(_m.seq, "seqs"), _m.token.is_(None), _m.routed == sa.false())
    .with_for_update(skip_locked=True),
    messages,
)
_UPDATE = update_using(messages).where(among(_m.seq, "seqs"))
_FORGET = delete_using(waits).where(among(_w.message_seq, "seqs"))


@dataclass
class _Wait:
    message_seq: int
    saga_type: str
    key: str


class Order(Part):
    def older(
        self, source: str, keys: list[Any], before: datetime, own: list[int], most: int
    ) -> Rows:
        """Rows of key, saga type, seq, time, kind and whether it can be claimed, by key.

        For the source "hinted", the first two are a key's hash and a lane.
        """
        statement = {"named": _NAMED, "waiting": _WAITING, "hinted": _HINTED}[source]
        return self._sql.ask(statement, keys=keys, before=before, own=own, most=most)

    def undecoded(
        self, in_lanes: list[int], before: datetime, own: list[int], most: int
    ) -> list[tuple[StoredMessage, bool]]:
        """Rows whose sagas are known only by decoding them, and whether they can be claimed."""
        found = list(self._sql.ask(_UNDECODED, lanes=in_lanes, before=before, own=own, most=most))
        rows = rows_as(StoredMessage, (row[:-1] for row in found))
        return [(row, bool(each[-1])) for row, each in zip(rows, found, strict=True)]

    def earlier_timeouts(self, saga_ids: list[str], before: datetime, firing: list[str]) -> Rows:
        """Each saga's id, and when its first other timeout was due."""
        return self._sql.ask(_EARLIER_TIMEOUTS, ids=saga_ids, before=before, firing=firing)

    def lock_unclaimed(self, seqs: list[int]) -> set[int]:
        return {seq for (seq,) in self._sql.ask(_UNCLAIMED, seqs=seqs)}

    def record(self, routes: Sequence[tuple[StoredMessage, Collection[Address] | None]]) -> None:
        """Note the sagas of locked rows. None is for a row whose sagas cannot be found."""
        found = [_Wait(row.seq, *each) for row, addresses in routes for each in addresses or ()]
        self._sql.insert(waits, found)
        marked = sorted((row.type, addresses is not None, row.seq) for row, addresses in routes)
        for (name, routed), group in groupby(marked, lambda each: each[:2]):
            lane = lanes.lane_of(name, lanes.RECORDED)
            self._sql.do(_UPDATE, seqs=[each[2] for each in group], routed=routed, lane=lane)

    def forget(self, rows: Iterable[StoredMessage]) -> None:
        if seqs := [row.seq for row in rows if row.routed and row.key is None]:
            self._sql.do(_FORGET, seqs=seqs)
