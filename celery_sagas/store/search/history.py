"""Finding entries of the history."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.history import Change
from celery_sagas.store.dialects.base import Part, columns_of
from celery_sagas.store.search import paging
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import history

_h = history.c


@dataclass(frozen=True)
class HistoryQuery:
    """None means any."""

    timeouts_only: bool = False
    saga_types: Sequence[str] | None = None
    keys: Sequence[str] | None = None
    saga_ids: Sequence[str] | None = None
    types: Sequence[str] | None = None
    events: Sequence[str] | None = None
    times: Sequence[datetime] | None = None


class HistorySearch(Part):
    def page(
        self, query: HistoryQuery, after: Sequence[Any] | None, limit: int
    ) -> list[tuple[int, Change]]:
        """Entries with their serial numbers, newest first."""
        select = sa.select(_h.seq, *columns_of(history, Change)).where(
            _h.endpoint == ENDPOINT if query.keys is None else belongs_here(history),
            *paging.matching(
                (_h.saga_type, query.saga_types),
                (_h.key, query.keys),
                (_h.saga_id, query.saga_ids),
                (_h.type, query.types),
                (_h.event, query.events),
            ),
        )
        if query.times:
            select = select.where(_h.at.in_(query.times))
        if query.timeouts_only:
            select = select.where(_h.timeout_id.is_not(None))
        rows = paging.page(self._sql, select, (_h.at, _h.seq), after, limit, descending=True)
        return [(row.seq, Change(*row[1:])) for row in rows]
