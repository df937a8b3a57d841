"""The console's stored bulk changes, on the monitor's tables. Each batch becomes operations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TypeVar

import sqlalchemy as sa

from celery_sagas.admin.monitor import tables
from celery_sagas.admin.monitor.changes import new_operation, under_way
from celery_sagas.admin.monitor.store import MonitorStore, sql_on
from celery_sagas.admin.monitor.tables import operations, timeouts
from celery_sagas.operations.bulk import Bulk, LeftAlone, Target
from celery_sagas.operations.bulk_statements import BulkRow, BulkRows
from celery_sagas.timeouts.bulk import BulkChange

_T = TypeVar("_T")


def fleet_bulk(
    store: MonitorStore, actor: str, wake_sender: Callable[[], None]
) -> Bulk[sa.Connection]:
    def request(connection: sa.Connection, row: BulkRow, targets: list[Target]) -> list[LeftAlone]:
        return _request(connection, store.now(), row, targets)

    return Bulk(_Ledger(store, wake_sender), {"timeouts": request}, actor)


class _Ledger:
    def __init__(self, store: MonitorStore, wake_sender: Callable[[], None]) -> None:
        self._store, self._wake_sender = store, wake_sender

    @contextmanager
    def reading(self) -> Iterator[BulkRows]:
        with self._store.database.connect() as connection:
            yield self._rows(connection)

    def writing(self, work: Callable[[BulkRows, sa.Connection], _T]) -> _T:
        with self._store.writing() as connection:
            result = work(self._rows(connection), connection)
        self._wake_sender()
        return result

    def _rows(self, connection: sa.Connection) -> BulkRows:
        return BulkRows(sql_on(connection, self._store.now), tables.bulk, tables.bulk_batches)


def _request(
    connection: sa.Connection, now: datetime, row: BulkRow, targets: list[Target]
) -> list[LeftAlone]:
    change, versions = BulkChange.stored_in(row), dict(targets)
    free = (timeouts.c.id.in_(versions), timeouts.c.status == "pending", ~under_way(now))
    found = connection.execute(sa.select(timeouts).where(*free)).mappings()
    rows = [
        new_operation(timeout, change.action, row.actor or "", row.reason, now)
        | {"bulk_id": row.id, "bulk_change": change.operation_id}
        | {"due_at": now if change.action == "trigger" else change.due(timeout["due_at"])}
        for timeout in found
        if timeout["version"] == versions[timeout["id"]]
    ]
    if rows:
        connection.execute(operations.insert(), rows)
    asked = {each["timeout_id"] for each in rows}
    return [LeftAlone(id) for id in versions if id not in asked]
