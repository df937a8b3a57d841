"""Rows that wait for the broker."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import OutboxRow, StoredOutboxRow
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.part import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, among, delete_using, update_using, using
from celery_sagas.store.tables import outbox

_o = outbox.c
_THESE = among(_o.seq, "seqs")
_DUE = using(
    sa.select(*columns_of(outbox, StoredOutboxRow))
    .where(_o.endpoint == ENDPOINT, _o.available_at <= sa.bindparam("moment", type_=UtcTime()))
    .order_by(_o.available_at, _o.seq)
    .limit(sa.bindparam("most", type_=sa.Integer))
    .with_for_update(skip_locked=True),
    outbox,
    "outbox_available",
)
_UPDATE = update_using(outbox).where(_THESE)
_DELETE = delete_using(outbox).where(_THESE)
_UNSCHEDULE = delete_using(outbox, "outbox_key").where(
    _o.endpoint == ENDPOINT, _o.key == sa.bindparam("named")
)


class Outbox(Part):
    def add(self, rows: Sequence[OutboxRow]) -> None:
        """A row with a key replaces the pending row with that key."""
        self._store.insert(outbox, [row for row in rows if row.key is None])
        keyed = [row for row in rows if row.key is not None]
        self._store.insert(outbox, keyed, "replace", ("endpoint", "key"))

    def claim(self, most: int, now: datetime, until: datetime) -> list[StoredOutboxRow]:
        """Lease the oldest due rows. They give up their keys: it is too late to move them."""
        rows = rows_as(StoredOutboxRow, self._store.execute(_DUE, moment=now, most=most))
        self.update([row.seq for row in rows], available_at=until, key=None)
        return rows

    def update(self, seqs: Collection[int], **values: Any) -> None:
        if seqs:
            self._store.execute(_UPDATE, seqs=list(seqs), **values)

    def delete(self, seqs: Collection[int]) -> int:
        return int(self._store.execute(_DELETE, seqs=list(seqs)).rowcount) if seqs else 0

    def unschedule(self, key: str) -> bool:
        return bool(self._store.execute(_UNSCHEDULE, named=key).rowcount)
