"""The tasks that sagas have called. These rows change only under their saga's lock."""

from datetime import datetime

import sqlalchemy as sa

from celery_sagas.core.rows import CallRow
from celery_sagas.store.part import Part, columns_of, rows_as
from celery_sagas.store.sql import among, delete_using, update_using, using
from celery_sagas.store.tables import calls

_c = calls.c
_SELECT = sa.select(*columns_of(calls, CallRow))
_THIS = _c.id == sa.bindparam("call")
_OF_SAGA = _c.saga_id == sa.bindparam("saga")
_GET = using(_SELECT.where(_THIS), calls)
_NEWEST = using(
    _SELECT.where(_OF_SAGA, among(_c.status, "statuses")).order_by(_c.position.desc()).limit(1),
    calls,
    "calls_saga",
)
_DELETE = delete_using(calls).where(_THIS)
_WITH_STATUS = (_OF_SAGA, among(_c.status, "statuses"))
_DELETE_OF_SAGA = delete_using(calls, "calls_saga").where(*_WITH_STATUS)
_UPDATE_OF_SAGA = update_using(calls, "calls_saga").where(*_WITH_STATUS)


class Calls(Part):
    def get(self, call_id: str) -> CallRow | None:
        return next(iter(rows_as(CallRow, self._store.execute(_GET, call=call_id))), None)

    def newest(self, saga_id: str, *statuses: str) -> CallRow | None:
        """Of the saga's calls with one of the statuses, the last to have succeeded, or any."""
        result = self._store.execute(_NEWEST, saga=saga_id, statuses=list(statuses))
        return next(iter(rows_as(CallRow, result)), None)

    def save(self, row: CallRow) -> None:
        self._store.insert(calls, [row], "replace", ("id",))

    def delete(self, call_id: str) -> None:
        self._store.execute(_DELETE, call=call_id)

    def abandon(self, saga_id: str, statuses: list[str], status: str, now: datetime) -> None:
        """Give these calls a status, and keep them for the retention after their saga ends."""
        self._store.execute(
            _UPDATE_OF_SAGA, saga=saga_id, statuses=statuses, status=status, abandoned_at=now
        )

    def delete_of_saga(self, saga_id: str, statuses: list[str]) -> None:
        self._store.execute(_DELETE_OF_SAGA, saga=saga_id, statuses=statuses)
