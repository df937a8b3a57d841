"""Unfinished messages: storing, claiming and finishing them."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from celery_sagas.api.limits import escape
from celery_sagas.core.rows import MessageRow, Address, StoredMessage
from celery_sagas.store.columns import MYSQL, UtcTime, json_text
from celery_sagas.store.part import Part, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    NOW,
    POSTGRESQL_NOW,
    among,
    belongs_here,
    delete_using,
    update_using,
    using,
)
from celery_sagas.store.tables import messages, seen

_m = messages.c
_MOMENT = sa.bindparam("moment", type_=UtcTime())
_THESE = among(_m.seq, "seqs")
_COLUMNS = columns_of(messages, StoredMessage)

_ADD_NOW = (
    sa.insert(messages)
    .values(endpoint=ENDPOINT, ordered_at=NOW, available_at=NOW)
    .values(routed=sa.false(), held=sa.false(), announced=sa.true())
    .inline()
)
# The same in the driver's own terms, which saves a tenth of a send's CPU time.
_ADD_NOW_POSTGRESQL = f"""
    INSERT INTO {messages.name} (endpoint, message_id, kind, type, body, headers, meta,
                                 ordered_at, available_at, routed, held, announced)
    VALUES (%s, %s, %s, %s, %s, %s, %s, {POSTGRESQL_NOW}, {POSTGRESQL_NOW}, false, false, true)"""
_CLAIMED_AT = sa.func.coalesce(_MOMENT, NOW, type_=UtcTime())
_READY = using(
    sa.select(_m.seq)
    .where(_m.endpoint == ENDPOINT, _m.available_at <= _CLAIMED_AT)
    .where(sa.or_(_m.leased_until.is_(None), _m.leased_until <= _CLAIMED_AT))
    .order_by(_m.available_at, _m.seq)
    .limit(sa.bindparam("most", type_=sa.Integer))
    .with_for_update(skip_locked=True),
    messages,
    "messages_available",
)
_LEASE = update_using(messages).values(
    token=sa.bindparam("claim"), leased_until=sa.bindparam("until"), claims=_m.claims + 1
)
# As an array, the subquery runs once; as a join, PostgreSQL may run it for each row.
_CLAIM = {
    "postgresql": _LEASE.where(_m.seq == sa.any_(sa.func.array(_READY.scalar_subquery()))),
    "sqlite": _LEASE.where(_m.seq.in_(_READY)),
}
_CLAIM_RETURNING = {name: each.returning(*_COLUMNS) for name, each in _CLAIM.items()}
_CLAIM_NOW = _CLAIM_RETURNING["postgresql"].values(
    leased_until=NOW + sa.bindparam("lease", type_=sa.Interval)
)
_LEASE_THESE = _LEASE.where(_THESE)
_GET = using(sa.select(*_COLUMNS).where(_THESE), messages)
_MINE = using(sa.select(_m.seq).where(_THESE, _m.token == sa.bindparam("claim")), messages)
_LOCK_MINE = _MINE.with_for_update()
_UPDATE = update_using(messages).where(_THESE)
_HAND_BACK = _UPDATE.values(token=None, leased_until=None, claims=_m.claims - 1)
_COUNT_DEATHS = _UPDATE.values(deaths=_m.deaths + sa.bindparam("step"))
_DELETE = delete_using(messages).where(_THESE)
_FOR_KEYS = (belongs_here(messages), among(_m.key, "keys"))
_HELD = using(
    sa.select(_m.seq, _m.saga_type, _m.key).where(*_FOR_KEYS, _m.held == sa.true()),
    messages,
    "messages_key",
)
_RELEASE = _UPDATE.values(held=False, available_at=_m.ordered_at)
_STEPPED_BACK = using(
    sa.select(_m.seq)
    .where(*_FOR_KEYS, _m.available_at > _MOMENT, _m.deferrals > 0, _m.attempts == 0)
    .where(_m.held == sa.false())
    .order_by(_m.ordered_at)
    .limit(sa.bindparam("most", type_=sa.Integer))
    .with_for_update(skip_locked=True),
    messages,
    "messages_key",
)
_DELAYED = using(
    sa.select(_m.seq).where(
        *_FOR_KEYS, _m.message_id == sa.bindparam("id"), _m.available_at > _MOMENT
    ),
    messages,
    "messages_key",
)

_SEEN = {"endpoint": ENDPOINT, "message_id": sa.bindparam("id"), "seen_at": _MOMENT}
_REMEMBER: dict[str, Any] = {
    "postgresql": postgresql.insert(seen).values(_SEEN).on_conflict_do_nothing(),
    "sqlite": sqlite.insert(seen).values(_SEEN).on_conflict_do_nothing(),
    **dict.fromkeys(MYSQL, sa.insert(seen).values(_SEEN).prefix_with("IGNORE")),
}
_REMEMBER = {
    name: each.execution_options(preserve_rowcount=True) for name, each in _REMEMBER.items()
}


class Messages(Part):
    def add(self, rows: Sequence[MessageRow]) -> None:
        self._store.insert(messages, rows)

    def add_now(self, row: MessageRow) -> None:
        """Store one unaddressed message as ready, without first asking the time."""
        store = self._store
        if store.backend == "postgresql" and store.clock is None:
            names = store.endpoint, escape(row.message_id), row.kind, escape(row.type)
            content = row.body, json_text(row.headers), json_text(row.meta)
            store.connection.exec_driver_sql(_ADD_NOW_POSTGRESQL, names + content)
            return
        store.execute(
            _ADD_NOW,
            message_id=row.message_id,
            kind=row.kind,
            type=row.type,
            body=row.body,
            headers=row.headers,
            meta=row.meta,
        )

    def first_sight(self, message_id: str, moment: datetime) -> bool:
        """Record the id, and say whether it is new. A repeat does not harm the transaction."""
        statement = _REMEMBER[self._store.backend]
        return bool(self._store.execute(statement, id=message_id, moment=moment).rowcount)

    def claim(self, token: str, most: int, now: datetime, until: datetime) -> list[StoredMessage]:
        """Lease the oldest ready rows that nobody has leased or locked."""
        execute = self._store.execute
        if self._store.backend in MYSQL:
            seqs = list(execute(_READY, moment=now, most=most).scalars())
            if not seqs:
                return []
            execute(_LEASE_THESE, seqs=seqs, claim=token, until=until)
            return self.get(seqs)
        statement = _CLAIM_RETURNING[self._store.backend]
        result = execute(statement, moment=now, most=most, claim=token, until=until)
        return rows_as(StoredMessage, result)

    def claim_now(self, token: str, most: int, lease: timedelta) -> list[StoredMessage]:
        """Claim by the database's clock, which on PostgreSQL needs no query of its own."""
        if self._store.backend != "postgresql":
            now = self._store.now()
            return self.claim(token, most, now, now + lease)
        result = self._store.execute(_CLAIM_NOW, moment=None, most=most, claim=token, lease=lease)
        return rows_as(StoredMessage, result)

    def add_claimed(self, row: MessageRow, token: str, until: datetime) -> StoredMessage:
        """Store a row that the caller will handle at once."""
        values = {**vars(row), "token": token, "leased_until": until, "claims": 1}
        result = self._store.execute(sa.insert(messages).values(endpoint=ENDPOINT), **values)
        assert result.inserted_primary_key is not None
        return self.get([result.inserted_primary_key[0]])[0]

    def get(self, seqs: list[int]) -> list[StoredMessage]:
        return rows_as(StoredMessage, self._store.execute(_GET, seqs=seqs))

    def lock_mine(self, token: str, seqs: list[int]) -> set[int]:
        """Lock those of the rows that still carry the token."""
        if self._store.backend in MYSQL:
            # MySQL would wait for a row's lock before looking at its token.
            seqs = list(self._store.execute(_MINE, seqs=seqs, claim=token).scalars())
        if not seqs:
            return set()
        return set(self._store.execute(_LOCK_MINE, seqs=seqs, claim=token).scalars())

    def update(self, seqs: Collection[int], **values: Any) -> None:
        if seqs:
            self._store.execute(_UPDATE, seqs=list(seqs), **values)

    def hand_back(self, seqs: Collection[int], **values: Any) -> None:
        """End the claim on locked rows, and take it off their count."""
        if seqs:
            self._store.execute(_HAND_BACK, seqs=list(seqs), **values)

    def count_death(self, seq: int, step: int) -> None:
        self._store.execute(_COUNT_DEATHS, seqs=[seq], step=step)

    def delete(self, rows: Sequence[StoredMessage]) -> None:
        if rows:
            self._store.execute(_DELETE, seqs=[row.seq for row in rows])
            self._store.precedence.forget(rows)

    def release(self, refs: Collection[Address]) -> bool:
        """Make the rows held for these sagas ready, at their original time."""
        if not refs:
            return False
        held = self._store.execute(_HELD, keys=[ref.key for ref in refs])
        seqs = [seq for seq, saga_type, key in held if (saga_type, key) in refs]
        if seqs:
            self._store.execute(_RELEASE, seqs=seqs)
        return bool(seqs)

    def hasten(self, keys: Collection[str], now: datetime, most: int) -> bool:
        """Make the oldest rows that stepped back from these keys ready, at their original time."""
        if not keys:
            return False
        found = self._store.execute(_STEPPED_BACK, keys=list(keys), moment=now, most=most)
        if seqs := list(found.scalars()):
            self._store.execute(_RELEASE, seqs=seqs)
        return bool(seqs)

    def withdraw(self, key: str, message_id: str, now: datetime) -> None:
        """Delete a saga's delayed row, unless it is due and so may be in a worker's hands."""
        found = self._store.execute(_DELAYED, keys=[key], id=message_id, moment=now)
        if seqs := list(found.scalars()):
            self._store.execute(_DELETE, seqs=seqs)
