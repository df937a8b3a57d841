"""Finding failed messages, and those that wait for one saga."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_sagas.api.times import NEVER
from celery_sagas.core import lanes
from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.store.columns import LongText, json_text
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.search import paging
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import messages, waits

_m = messages.c
_SELECT = sa.select(*columns_of(messages, StoredMessage)).where(_m.endpoint == ENDPOINT)
# An error starts with its cause, which is cut at 2,000 characters.
_START_OF_ERROR = sa.func.substr(_m.error, 1, 2500, type_=LongText())
_META = sa.type_coerce(_m.meta, sa.Text)
# Held for a saga to start. One that a paused saga keeps is held too, with no end.
IS_EARLY = (_m.held == sa.true()) & (_m.available_at < NEVER)
# The failure that a call will be given if its task does not report in time.
IS_DEADLINE = sa.and_(
    _m.kind == "outcome", _m.held == sa.false(), _m.error.is_(None), _m.key_hash.is_not(None)
)


@dataclass(frozen=True)
class FailedQuery:
    """None means any."""

    types: Sequence[str] | None = None
    failed_from: datetime | None = None
    failed_before: datetime | None = None
    saga_types: Sequence[str] | None = None
    keys: Sequence[str] | None = None


class Failure(NamedTuple):
    """An entry of the failed list, without its body. These sort by when they failed."""

    failed_at: datetime
    seq: int
    type: str
    key: str | None
    error: str


class MessageSearch(Part):
    def failed(
        self, query: FailedQuery, after: Sequence[Any] | None, limit: int
    ) -> list[StoredMessage]:
        """Latest failure first."""
        order = (_m.failed_at, _m.seq)
        found = paging.page(self._sql, _failed(query), order, after, limit, descending=True)
        return rows_as(StoredMessage, found)

    def failures(
        self, query: FailedQuery, after: int, limit: int, *, whole: bool, containing: str | None
    ) -> list[Failure]:
        """In stored order. Unless ``whole``, each has only the start of its error.

        An error that lacks the text ``containing`` comes back empty. Were such rows left out,
        PostgreSQL would expect few others, and read all that remain for each page.
        """
        error: Any = _m.error if whole else _START_OF_ERROR
        if containing is not None:
            error = sa.case((error.icontains(containing, autoescape=True), error))
        select = _failed(query).with_only_columns(_m.failed_at, _m.seq, _m.type, _m.key, error)
        select = select.where(_m.seq > after).order_by(_m.available_at, _m.seq).limit(limit)
        found = self._sql.execute(select)
        return [Failure(at, seq, type, key, error or "") for at, seq, type, key, error in found]

    def entries(self, seqs: Sequence[int]) -> list[StoredMessage]:
        """Those of the rows that are in the failed list."""
        select = sa.select(*columns_of(messages, StoredMessage)).where(
            _m.seq.in_(seqs), belongs_here(messages), _m.failed_at.is_not(None)
        )
        return rows_as(StoredMessage, self._sql.execute(select.order_by(_m.seq)))

    def count_failed(self, query: FailedQuery, up_to: int | None = None) -> int:
        return int(self._sql.execute(paging.counting(_failed(query), up_to)).scalar_one())

    def of_saga(self, ref: Address, limit: int) -> list[StoredMessage]:
        """The oldest rows known to be for the saga, leaving out its timeouts and deadlines."""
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
                self._sql.execute(_SELECT.where(*conditions).order_by(_m.ordered_at).limit(limit)),
            )
        }
        return sorted(rows.values(), key=lambda row: (row.ordered_at, row.seq))[:limit]


def _failed(query: FailedQuery) -> sa.Select[Any]:
    select = _SELECT.where(_m.available_at.is_(None), *paging.matching((_m.type, query.types)))
    if query.keys or query.saga_types:
        own, noted = (
            paging.matching((table.c.saga_type, query.saga_types), (table.c.key, query.keys))
            for table in (messages, waits)
        )
        linked = sa.select(waits.c.message_seq).where(belongs_here(waits), *noted)
        select = select.where(
            sa.and_(*own) | _m.seq.in_(linked) | _failed_for(query.saga_types, query.keys)
        )
    if query.failed_from is not None:
        select = select.where(_m.failed_at >= query.failed_from)
    if query.failed_before is not None:
        select = select.where(_m.failed_at < query.failed_before)
    return select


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
