"""Finding sagas by how they stand, and all that is stored for one of them."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from celery_sagas.core import lanes
from celery_sagas.core.rows import ENDED, Address, CallRow, SagaRow, StoredMessage, TaskRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, among, belongs_here, using
from celery_sagas.store.tables import calls, messages, sagas, tasks, waits
from celery_sagas.store.tasks import COLUMNS, as_tasks

_s, _m, _t, _c = sagas.c, messages.c, tasks.c, calls.c
_SELECT = sa.select(*columns_of(sagas, SagaRow)).where(_s.endpoint == ENDPOINT, _s.status != "new")
_IS_LIVE, _IS_PAUSED = _s.status == "live", _s.paused_at.is_not(None)
_STATUSES = {
    "live": _IS_LIVE & ~_IS_PAUSED & _s.failed_at.is_(None),
    "failed": _IS_LIVE & ~_IS_PAUSED & _s.failed_at.is_not(None),
    "paused": _IS_LIVE & _IS_PAUSED,
    "aborting": _s.status == "aborting",
}


def has_status(status: str) -> Any:
    return _STATUSES.get(status, _s.ending == status)


class InstanceSearch(Part):
    def page(
        self, names: Collection[str], status: str | None, after: Address | None, limit: int | None
    ) -> list[SagaRow]:
        """By key, and then by type."""
        select = _SELECT.where(_s.saga_type.in_(names)) if names else _SELECT
        if status is not None:
            select = select.where(has_status(status))
        if after is not None:
            later = sa.or_(_s.key > after.key, _s.saga_type > after.saga_type)
            select = select.where(_s.key >= after.key, later)
        ordered = select.order_by(_s.key, _s.saga_type).limit(limit)
        return rows_as(SagaRow, self._sql.execute(ordered))

    def under(self, names: Collection[str], keys: Collection[str]) -> list[SagaRow]:
        select = _SELECT.where(_s.saga_type.in_(names), _s.key.in_(keys))
        return rows_as(SagaRow, self._sql.execute(select))

    # For erasing. These may read a whole table.

    def messages(
        self, key: str, values: Collection[str], ids: Collection[str], saga_ids: Collection[str]
    ) -> list[StoredMessage]:
        """Unfinished rows that may be for the key or values, have the ids, or are the sagas'."""
        meta = sa.type_coerce(_m.meta, sa.Text)
        unknown = sa.and_(_m.key.is_(None), _m.key_hash.is_(None))
        named = sa.exists().where(waits.c.message_seq == _m.seq, waits.c.key == key)
        hashed = _m.key_hash.in_([*map(lanes.hash_of, (key, *values)), lanes.SEVERAL_KEYS])
        theirs = (meta.contains(each) for each in saga_ids)
        wanted = sa.or_(_m.key == key, hashed, unknown, named, among(_m.message_id, "ids"), *theirs)
        select = sa.select(*columns_of(messages, StoredMessage)).where(
            _m.endpoint == ENDPOINT, wanted
        )
        return rows_as(StoredMessage, self._sql.execute(select, ids=list(ids)))

    def tasks(self, names: Collection[str], key: str) -> list[TaskRow]:
        """Lock the unfinished rows that a saga with this key caused."""
        theirs = _t.saga_key == key, _t.saga_type.in_(names), belongs_here(tasks)
        select = sa.select(*COLUMNS).where(*theirs, _t.state.not_in(ENDED)).order_by(_t.id)
        return as_tasks(self._sql.execute(using(select, tasks, "tasks_saga").with_for_update()))

    def calls(self, saga_ids: Collection[str]) -> list[CallRow]:
        select = sa.select(*columns_of(calls, CallRow)).where(
            _c.saga_id.in_(saga_ids), belongs_here(calls)
        )
        return rows_as(CallRow, self._sql.execute(select))
