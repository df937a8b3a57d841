"""Timeout rows. Except for staging, they change only under their saga's lock."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import TimeoutRow
from celery_sagas.store.columns import MYSQL, UtcTime
from celery_sagas.store.part import Part, columns_of, rows_as
from celery_sagas.store.search.timeouts import TimeoutQuery as TimeoutQuery
from celery_sagas.store.search.timeouts import TimeoutSearch
from celery_sagas.store.sql import ENDPOINT, among, belongs_here, delete_using, update_using, using
from celery_sagas.store.tables import timeouts

STATUSES = ("waiting", "staged", "failed")

_t = timeouts.c
_SELECT = sa.select(*columns_of(timeouts, TimeoutRow))
_THESE = among(_t.id, "ids")
_OF_SAGAS = among(_t.saga_id, "ids")
_OF_SAGA = _t.saga_id == sa.bindparam("saga")

_GET = using(_SELECT.where(_THESE, belongs_here(timeouts)), timeouts)
_GET_LATEST = _GET.with_for_update()
_NAMED = using(_SELECT.where(_OF_SAGA, _t.name == sa.bindparam("named")), timeouts, "timeouts_name")
_ALL_OF_SAGA = using(_SELECT.where(_OF_SAGA), timeouts, "timeouts_saga")
_TYPES_OF_SAGA = _ALL_OF_SAGA.where(among(_t.type, "types"))
_DELETE = delete_using(timeouts).where(_THESE)
_FAILED_OF_SAGAS = using(
    sa.select(_t.trigger_id).where(_OF_SAGAS, _t.status == "failed"), timeouts, "timeouts_saga"
)
_DELETE_OF_SAGAS = delete_using(timeouts, "timeouts_saga").where(_OF_SAGAS)
_GONE = sa.delete(timeouts).where(_OF_SAGAS).returning(_t.trigger_id, _t.status).cte()
_DELETE_RETURNING_FAILED = sa.select(_GONE.c.trigger_id).where(_GONE.c.status == "failed")
_TO_STAGE = using(
    _SELECT.where(_t.endpoint == ENDPOINT, _t.status == "waiting")
    .where(_t.due_at <= sa.bindparam("until", type_=UtcTime()))
    .order_by(_t.due_at, _t.id)
    .limit(sa.bindparam("most", type_=sa.Integer))
    .with_for_update(skip_locked=True),
    timeouts,
    "timeouts_due",
)
_STAGE = update_using(timeouts).where(_THESE).values(status="staged")
_SET_STATUS = update_using(timeouts).where(_THESE, _t.trigger_id == sa.bindparam("trigger"))


class Timeouts(Part):
    def get(self, ids: Collection[str], *, latest: bool = False) -> list[TimeoutRow]:
        """With ``latest``, see past the snapshot of a caller's MySQL transaction."""
        if not ids:
            return []
        statement = _GET_LATEST if latest and self._store.backend in MYSQL else _GET
        return self._rows(statement, ids=list(ids))

    def named(self, saga_id: str, name: str) -> TimeoutRow | None:
        return next(iter(self._rows(_NAMED, saga=saga_id, named=name)), None)

    def of_saga(self, saga_id: str, types: Collection[str] | None) -> list[TimeoutRow]:
        if types is None:
            return self._rows(_ALL_OF_SAGA, saga=saga_id)
        return self._rows(_TYPES_OF_SAGA, saga=saga_id, types=list(types))

    def page(self, query: TimeoutQuery, limit: int | None) -> list[TimeoutRow]:
        """Timeouts by due time, then id."""
        return TimeoutSearch(self._store).page(query, limit)

    def add(self, rows: Sequence[TimeoutRow]) -> None:
        self._store.insert(timeouts, rows)

    def delete(self, ids: Collection[str]) -> None:
        if ids:
            self._store.execute(_DELETE, ids=list(ids))

    def delete_of_sagas(self, saga_ids: list[str]) -> list[str]:
        """Returns the trigger ids of those that had failed."""
        if self._store.backend == "postgresql":
            return list(self._store.execute(_DELETE_RETURNING_FAILED, ids=saga_ids).scalars())
        failed = list(self._store.execute(_FAILED_OF_SAGAS, ids=saga_ids).scalars())
        self._store.execute(_DELETE_OF_SAGAS, ids=saga_ids)
        return failed

    def stage(self, until: datetime, most: int) -> list[TimeoutRow]:
        """Mark the soonest waiting timeouts as staged. The caller adds their message rows."""
        rows = self._rows(_TO_STAGE, until=until, most=most)
        if rows:
            self._store.execute(_STAGE, ids=[row.id for row in rows])
        return rows

    def set_status(self, timeout_id: str, trigger_id: str, status: str) -> bool:
        """Returns False if the timeout has since been moved, cancelled or fired."""
        result = self._store.execute(
            _SET_STATUS, ids=[timeout_id], trigger=trigger_id, status=status
        )
        return bool(result.rowcount)

    def _rows(self, statement: sa.Executable, **parameters: Any) -> list[TimeoutRow]:
        return rows_as(TimeoutRow, self._store.execute(statement, **parameters))
