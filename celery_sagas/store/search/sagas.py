"""Finding sagas, and keys that have messages but no saga yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import Address, SagaRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.search import paging
from celery_sagas.store.search.instances import ENDING, has_status
from celery_sagas.store.search.messages import IS_EARLY
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import journal, lookups, messages, sagas

_s, _m, _l, _j = sagas.c, messages.c, lookups.c, journal.c
_INSTEAD: dict[str, Any] = {"state": sa.null(), "ending": ENDING}
_COLUMNS = [_INSTEAD.get(each.name, each) for each in columns_of(sagas, SagaRow)]


@dataclass(frozen=True)
class SagaQuery:
    """None means any."""

    statuses: Sequence[str] | None = None
    saga_types: Sequence[str] | None = None
    keys: Sequence[str] | None = None
    ids: Sequence[str] | None = None
    # One of an instance's statuses, which tell a pause and each ending apart.
    standing: str | None = None
    # For each lookup, the entries in the index of which a saga must have one.
    holding: Sequence[Sequence[str]] = ()
    started_by: datetime | None = None
    unchanged_since: datetime | None = None


class SagaSearch(Part):
    def page(self, query: SagaQuery, after: Sequence[Any] | None, limit: int) -> list[SagaRow]:
        """By key, then type, without their state."""
        found = paging.page(self._sql, _select(query), (_s.key, _s.saga_type), after, limit)
        return rows_as(SagaRow, found)

    def count(self, query: SagaQuery) -> int:
        return int(self._sql.execute(paging.counting(_select(query), None)).scalar_one())

    def awaited(
        self, query: SagaQuery, after: Sequence[Any] | None, limit: int, *, in_vain: bool = False
    ) -> list[Address]:
        """The sagas for which messages are held, or were until they failed, in the same order."""
        failed = (_m.kind == "share") & _m.available_at.is_(None)
        select = sa.select(_m.saga_type, _m.key).distinct()
        select = select.where(
            _m.endpoint == ENDPOINT,
            _m.key.is_not(None),
            failed if in_vain else IS_EARLY,
            *paging.matching((_m.saga_type, query.saga_types), (_m.key, query.keys)),
        )
        rows = paging.page(self._sql, select, (_m.key, _m.saga_type), after, limit)
        return [Address(row.saga_type, row.key) for row in rows]

    def in_journal(self, query: SagaQuery) -> list[Address]:
        """Those with the keys that have a story, whether or not they ever started."""
        select = (
            sa.select(_j.saga_type, _j.key)
            .distinct()
            .where(
                belongs_here(journal),
                _j.saga_type != "",
                _j.key.in_(query.keys or ()),
                *paging.matching((_j.saga_type, query.saga_types)),
            )
        )
        return [Address(*row) for row in self._sql.execute(select)]


def _select(query: SagaQuery) -> sa.Select[Any]:
    select = sa.select(*_COLUMNS).where(
        belongs_here(sagas) if query.ids else _s.endpoint == ENDPOINT,
        *paging.matching(
            (_s.status, query.statuses),
            (_s.saga_type, query.saga_types),
            (_s.key, query.keys),
            (_s.id, query.ids),
        ),
    )
    for entries in query.holding:
        own = _l.key == _s.key, _l.saga_type == _s.saga_type
        select = select.where(sa.exists().where(_l.entry.in_(entries), *own))
    if query.standing:
        select = select.where(has_status(query.standing))
    if query.started_by:
        select = select.where(_s.started_at <= query.started_by)
    if query.unchanged_since:
        select = select.where(_s.updated_at <= query.unchanged_since)
    return select
