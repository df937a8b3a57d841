"""The statements that find sagas, and keys that have messages but no saga."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.handle import ENDED
from celery_sagas.api.limits import escape
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.events.search import EventQuery, EventSearch
from celery_sagas.events.statements import IN_JOURNAL
from celery_sagas.instances.models import UNFINISHED, InstanceFilter
from celery_sagas.operations import paging
from celery_sagas.operations.names import Names
from celery_sagas.operations.paging import Condition
from celery_sagas.store.dialects.base import Sql, columns_of, rows_as
from celery_sagas.store.messages import IS_EARLY
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import events, lookups, messages, sagas, tasks
from celery_sagas.tasks.statements import IS_UNPLACED_START

_s, _m, _l, _e, _t = sagas.c, messages.c, lookups.c, events.c, tasks.c
_COLUMNS = columns_of(sagas, SagaRow)
_WITHOUT_STATE: list[Any] = [sa.null() if e is _s.state or e is _s.outcome else e for e in _COLUMNS]
_GROUPS = {"unfinished": UNFINISHED, "ended": ENDED}
_IS_UNPAUSED = (_s.status == "live") & _s.paused_at.is_(None)
_STATUSES = {
    "live": _IS_UNPAUSED & _s.failed_at.is_(None),
    "failed": _IS_UNPAUSED & _s.failed_at.is_not(None),
    "paused": (_s.status == "live") & _s.paused_at.is_not(None),
    "aborting": _s.status == "aborting",
    **{
        each: (_s.status == "completed") & (sa.func.coalesce(_s.ending, "completed") == each)
        for each in ENDED
    },
}
_MOST_LOST = 200


class InstanceSearch:
    """The sagas that match a filter, but for its lookups, and also meet the ``conditions``.

    They are read by key, then type. ``after`` is those two of the previous page's last.
    """

    def __init__(self, names: Names, where: InstanceFilter, *conditions: Condition) -> None:
        self._keys = names.keys(where.saga, where.key)
        self._awaited_types = names.sagas_and_lookups(where.saga)
        named = paging.matching((_s.saga_type, names.sagas(where.saga)), (_s.key, self._keys))
        self._conditions = [_s.endpoint == ENDPOINT, _s.status != "new", *named, *conditions]
        if where.status:
            self._conditions.append(has_status(*_GROUPS.get(where.status, [where.status])))

    def page(
        self, sql: Sql, after: Sequence[Any] | None, limit: int | None, *, with_state: bool = False
    ) -> list[SagaRow]:
        select = sa.select(*(_COLUMNS if with_state else _WITHOUT_STATE)).where(*self._conditions)
        return rows_as(SagaRow, paging.page(sql, select, (_s.key, _s.saga_type), after, limit))

    def count(self, sql: Sql, up_to: int | None = None) -> int:
        select = sa.select(_s.id).where(*self._conditions)
        return int(sql.execute(paging.counting(select, up_to)).scalar_one())

    def await_only(self, addresses: Sequence[Address]) -> None:
        """Make ``pending`` and ``unstarted`` find only what waits under these values."""
        self._awaited_types = [each.saga_type for each in addresses]
        self._keys = [each.key for each in addresses]

    def pending(
        self, sql: Sql, starts: Collection[str], after: Sequence[Any] | None, limit: int | None
    ) -> list[Address]:
        """Find the keys that have no run, and for which a start waits or messages are held."""
        is_start = _m.type.in_(sorted(starts)) & _m.failed_at.is_(None) & _m.saga_id.is_(None)
        is_awaited = (IS_EARLY | is_start) & ~_has_run(_m.saga_type, _m.key)
        return self._awaited(sql, is_awaited, after, limit) + self._unplaced(sql, after, limit)

    def unstarted(self, sql: Sql, after: Sequence[Any] | None, limit: int | None) -> list[Address]:
        """Find keys whose early messages failed or, in a search by key, expired or were dropped."""
        found = self._awaited(sql, (_m.kind == "share") & _m.available_at.is_(None), after, limit)
        if self._keys:
            lost = EventQuery(False, self._awaited_types, self._keys, events=["expired", "ignored"])
            for change in EventSearch(sql).page(lost, None, _MOST_LOST):
                key = change.key or ""
                if not after or (escape(key), change.saga_type) > (escape(after[0]), after[1]):
                    found.append(Address(change.saga_type, key))
        return found

    def in_journal(self, sql: Sql) -> list[Address]:
        """Find those of the filter's keys that have a story, whether or not they ever started."""
        select = sa.select(_e.saga_type, _e.key).distinct()
        select = select.where(
            belongs_here(events),
            IN_JOURNAL,
            _e.saga_type != "",
            _e.key.in_(self._keys or ()),
            *paging.matching((_e.saga_type, self._awaited_types)),
        )
        return [Address(*row) for row in sql.execute(select)]

    def _awaited(
        self, sql: Sql, condition: Condition, after: Sequence[Any] | None, limit: int | None
    ) -> list[Address]:
        named = paging.matching((_m.saga_type, self._awaited_types), (_m.key, self._keys))
        select = sa.select(_m.saga_type, _m.key).distinct()
        select = select.where(_m.endpoint == ENDPOINT, _m.key.is_not(None), condition, *named)
        rows = paging.page(sql, select, (_m.key, _m.saga_type), after, limit)
        return [Address(row.saga_type, row.key) for row in rows]

    def _unplaced(self, sql: Sql, after: Sequence[Any] | None, limit: int | None) -> list[Address]:
        """Find the keys that have no run, and whose start waits for a place in a limit."""
        named = paging.matching((_t.saga_type, self._awaited_types), (_t.saga_key, self._keys))
        select = sa.select(_t.saga_type, _t.saga_key).distinct()
        select = select.where(
            _t.endpoint == ENDPOINT, IS_UNPLACED_START, ~_has_run(_t.saga_type, _t.saga_key), *named
        )
        rows = paging.page(sql, select, (_t.saga_key, _t.saga_type), after, limit)
        return [Address(*row) for row in rows]


def _has_run(saga_type: sa.ColumnElement[str], key: sa.ColumnElement[str]) -> Condition:
    its = _s.endpoint == ENDPOINT, _s.key == key, _s.saga_type == saga_type
    return sa.exists().where(*its, _s.status.in_(["live", "aborting"]))


def with_ids(sql: Sql, ids: Sequence[str]) -> list[SagaRow]:
    """Read those sagas, by key and without their state."""
    select = sa.select(*_WITHOUT_STATE).where(belongs_here(sagas), _s.id.in_(ids))
    return rows_as(SagaRow, sql.execute(select.order_by(_s.key, _s.saga_type)))


def has_status(*statuses: str) -> Condition:
    """``status_of`` as a condition. No row has the status of a saga that has not started."""
    return sa.or_(*(_STATUSES.get(each, sa.false()) for each in statuses))


def has_key(keys: Sequence[str]) -> Condition:
    return _s.key.in_(keys)


def holding(entries: Sequence[str], ended: Sequence[str]) -> Condition:
    """Match the sagas for which the lookups' index has one of these entries.

    An ``ended`` entry of a key's earlier run never selects an unfinished run, which may be another
    user's.
    """
    counts = _l.entry.in_(entries) | (_s.status == "completed") | (_l.value == _s.id)
    its = _l.key == _s.key, _l.saga_type == _s.saga_type
    return sa.exists().where(_l.entry.in_([*entries, *ended]), *its, counts)


def known_at(moment: datetime) -> Condition:
    """Match the sagas that had started by then and, if paused, had been paused by then."""
    return sa.func.coalesce(_s.paused_at, _s.started_at) <= moment


def unchanged_since(moment: datetime) -> Condition:
    # Beginning to abort saves no state, so only the journal has its time.
    aborted = sa.exists().where(
        _e.key == _s.key, IN_JOURNAL, _e.event == "aborting", _e.at > moment, _e.saga_id == _s.id
    )
    unsaved = sa.func.coalesce(_s.updated_at, _s.started_at) <= moment
    return unsaved & ((_s.status != "aborting") | ~aborted)
