"""The statements that find failed messages, and those that wait for one saga."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.engine import lanes
from celery_sagas.engine.rows import Address, StoredMessage
from celery_sagas.failed.causes import Failure
from celery_sagas.failed.models import FailedFilter
from celery_sagas.operations import paging
from celery_sagas.operations.filters import bound
from celery_sagas.operations.names import Names
from celery_sagas.store.columns import LongText, json_text
from celery_sagas.store.dialects.base import Sql, columns_of, rows_as
from celery_sagas.store.messages import IS_DEADLINE
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import messages, waits

_m = messages.c
_SELECT = sa.select(*columns_of(messages, StoredMessage)).where(_m.endpoint == ENDPOINT)
# An error starts with its cause, which is cut at 2,000 characters.
_START_OF_ERROR = sa.func.substr(_m.error, 1, 2500, type_=LongText())
_META = sa.type_coerce(_m.meta, sa.Text)


class FailedSearch:
    """The entries that match a filter, but for its error and kind, and had failed by ``as_of``."""

    def __init__(self, names: Names, where: FailedFilter, as_of: datetime | None = None) -> None:
        types = paging.matching((_m.type, names.types(where.type)))
        select = _SELECT.where(_m.available_at.is_(None), *types)
        saga_types, keys = names.sagas_and_lookups(where.saga), names.keys(where.saga, where.key)
        if keys or saga_types:
            own, noted = (
                paging.matching((table.c.saga_type, saga_types), (table.c.key, keys))
                for table in (messages, waits)
            )
            linked = sa.select(waits.c.message_seq).where(belongs_here(waits), *noted)
            select = select.where(
                sa.and_(*own) | _m.seq.in_(linked) | _failed_for(saga_types, keys)
            )
        if start := bound(where.failed_after, "failed_after"):
            select = select.where(_m.failed_at >= start)
        if end := bound(where.failed_before, "failed_before"):
            select = select.where(_m.failed_at < end)
        if latest := bound(as_of, "as_of"):
            select = select.where(_m.failed_at <= latest)
        self._select = select

    def page(self, sql: Sql, after: Sequence[Any] | None, limit: int) -> list[StoredMessage]:
        """Read the latest failure first."""
        order = (_m.failed_at, _m.seq)
        found = paging.page(sql, self._select, order, after, limit, descending=True)
        return rows_as(StoredMessage, found)

    def count(self, sql: Sql, up_to: int | None) -> int:
        return int(sql.execute(paging.counting(self._select, up_to)).scalar_one())

    def failures(
        self, sql: Sql, after: int, limit: int, *, whole: bool, containing: str | None
    ) -> list[Failure]:
        """Read in stored order. Unless ``whole``, each has only the start of its error.

        An error that lacks the text ``containing`` comes back empty. Were such rows left out,
        PostgreSQL would expect few others, and read all that remain for each page.
        """
        error: Any = _m.error if whole else _START_OF_ERROR
        if containing is not None:
            error = sa.case((error.icontains(containing, autoescape=True), error))
        select = self._select.with_only_columns(_m.failed_at, _m.seq, _m.type, _m.key, error)
        select = select.where(_m.seq > after).order_by(_m.available_at, _m.seq).limit(limit)
        found = sql.execute(select)
        return [Failure(at, seq, type, key, error or "") for at, seq, type, key, error in found]


def entries(sql: Sql, seqs: Sequence[int]) -> list[StoredMessage]:
    """Read those of the rows that are in the failed list."""
    select = sa.select(*columns_of(messages, StoredMessage)).where(
        _m.seq.in_(seqs), belongs_here(messages), _m.failed_at.is_not(None)
    )
    return rows_as(StoredMessage, sql.execute(select.order_by(_m.seq)))


def of_saga(sql: Sql, ref: Address, limit: int) -> list[StoredMessage]:
    """Read the oldest rows known to be for the saga, leaving out its timeouts and deadlines."""
    retrying = sa.select(waits.c.message_seq).where(
        waits.c.endpoint == ENDPOINT, waits.c.key == ref.key, waits.c.saga_type == ref.saga_type
    )
    own = (_m.key == ref.key, _m.saga_type == ref.saga_type)
    rows = {
        row.seq: row
        for conditions in (
            (*own, (_m.kind != "timeout") | _m.error.is_not(None), ~IS_DEADLINE),
            (_m.failed_at.is_not(None), _failed_for([ref.saga_type], [ref.key])),
            (_m.seq.in_(retrying),),
        )
        for row in rows_as(
            StoredMessage,
            sql.execute(_SELECT.where(*conditions).order_by(_m.ordered_at).limit(limit)),
        )
    }
    return sorted(rows.values(), key=lambda row: (row.ordered_at, row.seq))[:limit]


def _failed_for(saga_types: Sequence[str] | None, keys: Sequence[str] | None) -> paging.Condition:
    """``StoredMessage.sagas`` as a condition, which can be paged and counted."""
    starts = [f"[{_quoted(name)}, " for name in saga_types or ()] or [", "]
    ends = [f"{_quoted(key)}]" for key in keys or ()] or [""]
    # Unlike LIKE, REPLACE minds letter case on every database.
    named = (sa.func.replace(_META, start + end, "") != _META for start in starts for end in ends)
    hashed = [_m.key_hash.in_([*map(lanes.hash_of, keys), lanes.SEVERAL_KEYS])] if keys else []
    return sa.and_(*hashed, _META.contains('"sagas"'), sa.or_(*named))


def _quoted(text: str) -> str:
    return json_text({"": text}).removeprefix('{"": ').removesuffix("}")
