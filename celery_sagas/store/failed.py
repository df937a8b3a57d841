"""The failed list: message rows that no worker may claim."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.core.rows import MessageRow, StoredMessage
from celery_sagas.store.part import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, among, belongs_here, using
from celery_sagas.store.tables import messages

_m = messages.c
_SELECT = sa.select(*columns_of(messages, StoredMessage))
_PAGE = (
    _SELECT.where(_m.endpoint == ENDPOINT, _m.available_at.is_(None))
    .where(_m.seq > sa.bindparam("after"))
    .order_by(_m.available_at, _m.seq)
)
_WITH_IDS = using(
    _SELECT.where(among(_m.message_id, "ids"), _m.failed_at.is_not(None))
    .where(belongs_here(messages))
    .order_by(_m.seq),
    messages,
    "messages_failed",
)


class Failed(Part):
    def page(self, after: int, limit: int | None) -> list[StoredMessage]:
        return rows_as(StoredMessage, self._store.execute(_PAGE.limit(limit), after=after))

    def with_ids(self, ids: Collection[str], *, lock: bool = False) -> list[StoredMessage]:
        if not ids:
            return []
        statement = _WITH_IDS.with_for_update() if lock else _WITH_IDS
        return rows_as(StoredMessage, self._store.execute(statement, ids=list(ids)))

    def park(self, row: StoredMessage, error: str, now: datetime) -> None:
        """Put a locked row in the failed list, and bring the object up to date."""
        self._store.precedence.forget([row])
        row.error, row.failed_at, row.available_at, row.routed = error, now, None, True
        self._store.messages.hand_back(
            [row.seq],
            attempts=row.attempts,
            error=error,
            failed_at=now,
            available_at=None,
            held=False,
            routed=True,
        )

    def add(self, row: MessageRow, error: str, now: datetime, attempts: int) -> StoredMessage:
        """Put something in the failed list that was never ready."""
        row.ordered_at = now
        stored = self._store.messages.add_claimed(row, "", now)
        stored.attempts = attempts
        self.park(stored, error, now)
        return stored

    def revive(self, row: StoredMessage) -> None:
        """Make a locked row ready, at its original time and with all its retries."""
        counts = ("attempts", "rounds", "claims", "deaths", "disconnects", "deferrals")
        self._store.messages.update(
            [row.seq],
            available_at=row.ordered_at,
            failed_at=None,
            routed=row.key is not None,
            body=row.body,
            meta=row.meta,
            **dict.fromkeys(counts, 0),
        )
