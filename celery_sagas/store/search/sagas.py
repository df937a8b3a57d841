"""Finding sagas, and keys that have messages but no saga yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import Address, SagaRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.search import paging
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import messages, sagas

_s, _m = sagas.c, messages.c


@dataclass(frozen=True)
class SagaQuery:
    """None means any."""

    statuses: Sequence[str] | None = None
    saga_types: Sequence[str] | None = None
    keys: Sequence[str] | None = None


class SagaSearch(Part):
    def page(self, query: SagaQuery, after: Sequence[Any] | None, limit: int) -> list[SagaRow]:
        """By key, then type, without their state."""
        columns = [sa.null() if each is _s.state else each for each in columns_of(sagas, SagaRow)]
        select = sa.select(*columns).where(
            _s.endpoint == ENDPOINT,
            *paging.matching(
                (_s.status, query.statuses), (_s.saga_type, query.saga_types), (_s.key, query.keys)
            ),
        )
        return rows_as(
            SagaRow, paging.page(self._sql, select, (_s.key, _s.saga_type), after, limit)
        )

    def awaited(
        self, query: SagaQuery, after: Sequence[Any] | None, limit: int, *, in_vain: bool = False
    ) -> list[Address]:
        """The sagas for which messages are held, or were until they failed, in the same order."""
        failed = (_m.kind == "share") & _m.available_at.is_(None)
        select = sa.select(_m.saga_type, _m.key).distinct()
        select = select.where(
            _m.endpoint == ENDPOINT,
            _m.key.is_not(None),
            failed if in_vain else _m.held == sa.true(),
            *paging.matching((_m.saga_type, query.saga_types), (_m.key, query.keys)),
        )
        rows = paging.page(self._sql, select, (_m.key, _m.saga_type), after, limit)
        return [Address(row.saga_type, row.key) for row in rows]
