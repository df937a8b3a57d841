"""Unfinished messages: storing, claiming and finishing them."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.times import NEVER
from celery_sagas.engine import lanes
from celery_sagas.engine.rows import Address, MessageRow, StoredMessage, by_type
from celery_sagas.engine.writes import LEASE, in_lane
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.receipts import SeenRow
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
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import messages, receipts

_m = messages.c
_THESE = among(_m.seq, "seqs")
_COLUMNS = columns_of(messages, StoredMessage)


def _finding(index: str, *conditions: Any) -> sa.Select[Any]:
    return using(sa.select(_m.seq).where(*conditions), messages, index)


_ADD_NOW = (
    sa.insert(messages)
    .values(endpoint=ENDPOINT, ordered_at=NOW, available_at=NOW)
    .values(held=sa.false(), has_wake_up=sa.true())
    .inline()
)
_ADD_CLAIMED_NOW = _ADD_NOW.values(token=sa.bindparam("claim"), leased_until=LATER, claims=1)
_NOW_FIELDS = ("message_id", "kind", "type", "body", "headers", "meta", "key_hash", "routed")

UNLEASED = sa.or_(_m.leased_until.is_(None), _m.leased_until <= NOW)
STEPPED_BACK = sa.and_(_m.held == sa.false(), _m.deferrals > 0, _m.attempts == 0, _m.conflicts == 0)
FLOOR = sa.bindparam("floor", type_=UtcTime())
_LEASE = update_using(messages).values(
    token=sa.bindparam("claim"), leased_until=LATER, claims=_m.claims + 1
)


def _claiming(index: str, *conditions: Any) -> Sweep:
    ready = _finding(index, UNLEASED, *conditions)
    return Sweep(_LEASE, ready.with_for_update(skip_locked=True), *_COLUMNS)


def _oldest_first(index: str, *conditions: Any) -> Sweep:
    ready = _m.available_at.between(FLOOR, NOW)
    sweep = _claiming(index, _m.endpoint == ENDPOINT, ready, *conditions)
    oldest = sweep.find.order_by(_m.available_at, _m.seq).limit(MOST)
    sweep.find = one_plan(oldest, only_if=index == "messages_available")
    return sweep


_CLAIM = _oldest_first("messages_available")
_CLAIM_IN_LANE = _oldest_first("messages_lane", _m.lane == sa.bindparam("in_lane"))
_CLAIM_THESE = _claiming("PRIMARY", _THESE, sa.or_(_m.available_at <= NOW, STEPPED_BACK))
_GET = using(sa.select(*_COLUMNS).where(_THESE), messages)
_MINE = _finding("PRIMARY", _THESE, _m.token == sa.bindparam("claim"))
_LOCK_MINE = _MINE.with_for_update()
_UPDATE = update_using(messages).where(_THESE)
_HAND_BACK = _UPDATE.values(token=None, leased_until=None, claims=_m.claims - 1)
_TAKE_BACK_DEATH = _UPDATE.where(_m.deaths > 0).values(deaths=_m.deaths - 1)
_DELETE = delete_using(messages).where(_THESE)

_FOR_KEYS = (belongs_here(messages), among(_m.key, "keys"))
_JUST_CLAIMED = one_plan(
    using(sa.select(*_COLUMNS), messages, "messages_key").where(
        *_FOR_KEYS, _m.token == sa.bindparam("claim")
    )
)
_HELD = _m.held == sa.true()
_MAKE_READY = update_using(messages).values(held=False, available_at=_m.ordered_at)
_RELEASE = Sweep(
    _MAKE_READY,
    one_plan(_finding("messages_key", *_FOR_KEYS, _m.saga_type == sa.bindparam("name"), _HELD)),
)
_RELEASE_STEPPED_BACK = Sweep(
    _MAKE_READY,
    _finding("messages_key", *_FOR_KEYS, _m.available_at > MOMENT, STEPPED_BACK)
    .order_by(_m.ordered_at)
    .limit(MOST)
    .with_for_update(skip_locked=True),
)
_DELAYED = (among(_m.message_id, "ids"), _m.available_at > MOMENT)
_DROP_DEADLINES = Sweep(
    delete_using(messages), _finding("messages_key_hash", among(_m.key_hash, "hashes"), *_DELAYED)
)
# Held for a saga to start. One that a paused saga keeps is held too, with no end.
IS_EARLY = (_m.held == sa.true()) & (_m.available_at < NEVER)
# The failure that a call will be given if its task does not report in time.
IS_DEADLINE = sa.and_(
    _m.kind == "outcome", _m.held == sa.false(), _m.error.is_(None), _m.key_hash.is_not(None)
)


def _given(row: MessageRow) -> dict[str, Any]:
    names = _NOW_FIELDS if row.key is None else (*_NOW_FIELDS, "saga_type", "key", "saga_id")
    return {name: getattr(row, name) for name in names}


class Messages(Part):
    def add(self, rows: Sequence[MessageRow]) -> None:
        self._sql.insert(messages, rows)

    def add_now(self, row: MessageRow, lane: int) -> None:
        """Store one message as ready, without first asking the time."""
        self._sql.do(_ADD_NOW, lane=lane, **_given(row))

    def add_claimed_now(self, rows: Sequence[MessageRow], token: str) -> list[StoredMessage]:
        """Store rows that each name their saga, and that the caller will handle at once."""
        for row in rows:
            lease = self._sql.after(LEASE)
            self._sql.do(_ADD_CLAIMED_NOW, lane=in_lane(row), claim=token, **lease, **_given(row))
        stored = self._sql.ask(_JUST_CLAIMED, keys=[row.key for row in rows], claim=token)
        return rows_as(StoredMessage, stored)

    def add_claimed(self, row: MessageRow, token: str, now: datetime) -> StoredMessage:
        """Store a row that the caller will handle at once."""
        times = {"ordered_at": row.ordered_at or now, "available_at": now}
        values = {**vars(row), **times, "lane": in_lane(row)}
        values |= {"token": token, "leased_until": now + LEASE, "claims": 1}
        result = self._sql.execute(sa.insert(messages).values(endpoint=ENDPOINT), **values)
        return self.get([result.inserted_primary_key[0]])[0]

    def unseen(self, times: dict[str, datetime | None]) -> set[str]:
        """Record the ids, and give those that are new. A repeat does not harm the transaction."""
        # In id order, so that two senders of the same ids cannot deadlock.
        rows = [SeenRow(*each) for each in sorted(times.items())]
        return self._sql.insert_new(receipts, rows, "message_id")

    def claim(
        self, token: str, lease: timedelta, most: int, floor: datetime, lane: int | None = None
    ) -> list[StoredMessage]:
        """Lease the oldest ready rows that nobody has leased or locked, from the floor on."""
        if lane is None:
            return self._claim(_CLAIM, token, lease, most=most, floor=floor)
        return self._claim(_CLAIM_IN_LANE, token, lease, most=most, floor=floor, in_lane=lane)

    def claim_these(self, token: str, lease: timedelta, seqs: list[int]) -> list[StoredMessage]:
        return self._claim(_CLAIM_THESE, token, lease, seqs=seqs)

    def get(self, seqs: list[int]) -> list[StoredMessage]:
        return rows_as(StoredMessage, self._sql.ask(_GET, seqs=seqs))

    def lock_mine(self, token: str, seqs: list[int]) -> Rows:
        """Lock those of the rows that still carry the token."""
        if self._sql.waits_before_filtering:
            seqs = [seq for (seq,) in self._sql.ask(_MINE, seqs=seqs, claim=token)]
        return self._sql.ask(_LOCK_MINE, seqs=seqs, claim=token) if seqs else ()

    def update(self, seqs: Collection[int], **values: Any) -> None:
        if seqs:
            self._sql.do(_UPDATE, seqs=list(seqs), **values)

    def hand_back(self, seqs: Collection[int], **values: Any) -> None:
        """End the claim on locked rows, and take it off their count."""
        if seqs:
            self._sql.do(_HAND_BACK, seqs=list(seqs), **values)

    def take_back_death(self, seqs: list[int]) -> None:
        self._sql.do(_TAKE_BACK_DEATH, seqs=seqs)

    def delete(self, seqs: list[int]) -> None:
        if seqs:
            self._sql.do(_DELETE, seqs=seqs)

    def release(self, addresses: Collection[Address]) -> list[Rows]:
        """Make the rows held for these sagas ready, at their original time."""
        return [
            self._sql.sweep(_RELEASE, name=name, keys=keys) for name, keys in by_type(addresses)
        ]

    def release_stepped_back(self, keys: Collection[str], now: datetime, most: int) -> Rows:
        """Make the oldest rows that stepped back from these keys ready, at their original time."""
        return (
            self._sql.sweep(_RELEASE_STEPPED_BACK, keys=list(keys), moment=now, most=most)
            if keys
            else ()
        )

    def drop_deadlines(self, ids: list[str], now: datetime) -> None:
        """Delete calls' deadlines, except those that are due, which a worker may be handling."""
        if ids:
            hashes = list(map(lanes.hash_of, ids))
            self._sql.sweep(_DROP_DEADLINES, ids=ids, hashes=hashes, moment=now)

    def _claim(
        self, sweep: Sweep, token: str, lease: timedelta, **rest: Any
    ) -> list[StoredMessage]:
        found = self._sql.sweep(sweep, claim=token, **self._sql.after(lease), **rest)
        return rows_as(StoredMessage, found)
