"""Rows that wait for the broker."""

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import OutboxRow, StoredOutboxRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    LATER,
    MOST,
    NOW,
    Sweep,
    among,
    delete_using,
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import outbox

_o = outbox.c
_THESE = among(_o.seq, "seqs")
_CLAIM = Sweep(
    update_using(outbox).values(available_at=LATER, key=None),
    one_plan(using(sa.select(_o.seq), outbox, "outbox_available"))
    .where(_o.endpoint == ENDPOINT, _o.available_at <= NOW)
    .order_by(_o.available_at, _o.seq)
    .limit(MOST)
    .with_for_update(skip_locked=True),
    *columns_of(outbox, StoredOutboxRow),
)
_UPDATE = update_using(outbox).where(_THESE)
_DELETE = delete_using(outbox).where(_THESE)
_KEYED = (_o.endpoint == ENDPOINT, among(_o.key, "keys"))
_UNSCHEDULE = delete_using(outbox, "outbox_key").where(*_KEYED)
_LOCK_KEYED = using(sa.select(_o.seq).where(*_KEYED).with_for_update(), outbox, "outbox_key")


class Outbox(Part):
    def add(self, rows: Sequence[OutboxRow], keyed: Mapping[str, OutboxRow | None]) -> None:
        """A row with a key replaces the pending row with that key, and None deletes it."""
        self._sql.insert(outbox, rows)
        self._sql.insert(outbox, list(filter(None, keyed.values())), "replace", ("endpoint", "key"))
        if gone := [key for key, row in keyed.items() if row is None]:
            self._sql.do(_UNSCHEDULE, keys=gone)

    def claim(self, most: int, lease: timedelta) -> list[StoredOutboxRow]:
        """Lease the oldest due rows. They give up their keys: it is too late to move them."""
        rows = rows_as(
            StoredOutboxRow, self._sql.sweep(_CLAIM, most=most, **self._sql.after(lease))
        )
        return sorted(rows, key=lambda row: (row.due_at, row.seq))

    def forget(self, seqs: Collection[int]) -> None:
        """As ``delete``, at less cost, since it does not count them."""
        if seqs:
            self._sql.do(_DELETE, seqs=list(seqs))

    def update(self, seqs: Collection[int], **values: Any) -> None:
        if seqs:
            self._sql.do(_UPDATE, seqs=list(seqs), **values)

    def delete(self, seqs: Collection[int]) -> int:
        return int(self._sql.execute(_DELETE, seqs=list(seqs)).rowcount) if seqs else 0

    def lock_schedule(self, key: str) -> bool:
        return bool(list(self._sql.ask(_LOCK_KEYED, keys=[key])))
