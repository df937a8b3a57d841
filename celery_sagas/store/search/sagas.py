"""Finding sagas, and keys that have messages but no saga yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import Address, SagaRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.search import paging
from celery_sagas.store.search.instances import has_status
from celery_sagas.store.search.messages import IS_EARLY
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import history, journal, lookups, messages, sagas

_s, _m, _l, _j, _h = sagas.c, messages.c, lookups.c, journal.c, history.c
_COLUMNS: list[Any] = [
    sa.null() if each is _s.state else each for each in columns_of(sagas, SagaRow)
]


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
    # Leave out those that started or were paused later; and those that changed at all.
    as_of: datetime | None = None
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
    if query.as_of:
        select = select.where(sa.func.coalesce(_s.paused_at, _s.started_at) <= query.as_of)
    if since := query.unchanged_since:
        # Beginning to abort saves no state, so only the history has its time.
        aborted = sa.exists().where(_h.key == _s.key, _h.at > since, _h.saga_id == _s.id)
        select = select.where(
            sa.func.coalesce(_s.updated_at, _s.started_at) <= since,
            (_s.status != "aborting") | ~aborted,
        )
    return select
