"""Finding failed messages, and those that wait for one saga."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.search import paging
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import messages, waits

_m = messages.c
_SELECT = sa.select(*columns_of(messages, StoredMessage)).where(_m.endpoint == ENDPOINT)


@dataclass(frozen=True)
class FailedQuery:
    """None means any."""

    types: Sequence[str] | None = None
    error: str | None = None
    failed_from: datetime | None = None
    failed_before: datetime | None = None


class MessageSearch(Part):
    def failed(
        self, query: FailedQuery, after: Sequence[Any] | None, limit: int
    ) -> list[StoredMessage]:
        """Latest failure first."""
        order = (_m.failed_at, _m.seq)
        found = paging.page(self._sql, _failed(query), order, after, limit, descending=True)
        return rows_as(StoredMessage, found)

    def failed_in_stored_order(
        self, query: FailedQuery, after: int | None, limit: int
    ) -> list[StoredMessage]:
        select = _failed(query).where(_m.seq > (after or 0)).order_by(_m.available_at, _m.seq)
        return rows_as(StoredMessage, self._sql.execute(select.limit(limit)))

    def count_failed(self, query: FailedQuery, up_to: int | None = None) -> int:
        return int(self._sql.execute(paging.counting(_failed(query), up_to)).scalar_one())

    def of_saga(self, ref: Address, limit: int) -> list[StoredMessage]:
        """The oldest rows known to be for the saga, leaving out its timeouts' own."""
        retrying = sa.select(waits.c.message_seq).where(
            waits.c.endpoint == ENDPOINT, waits.c.key == ref.key, waits.c.saga_type == ref.saga_type
        )
        own = (_m.key == ref.key, _m.saga_type == ref.saga_type)
        rows = {
            row.seq: row
            for conditions in (
                (*own, (_m.kind != "timeout") | _m.error.is_not(None)),
                (_m.seq.in_(retrying),),
            )
            for row in rows_as(
                StoredMessage,
                self._sql.execute(_SELECT.where(*conditions).order_by(_m.ordered_at).limit(limit)),
            )
        }
        return sorted(rows.values(), key=lambda row: (row.ordered_at, row.seq))[:limit]


def _failed(query: FailedQuery) -> sa.Select[Any]:
    select = _SELECT.where(_m.available_at.is_(None), *paging.matching((_m.type, query.types)))
    if query.error is not None:
        select = select.where(_m.error.icontains(query.error, autoescape=True))
    if query.failed_from is not None:
        select = select.where(_m.failed_at >= query.failed_from)
    if query.failed_before is not None:
        select = select.where(_m.failed_at < query.failed_before)
    return select
