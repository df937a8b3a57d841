"""Saga rows. The row for a key is also its lock."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import sqlalchemy as sa

from celery_sagas.api.ids import new_id
from celery_sagas.core.rows import Address, SagaRow
from celery_sagas.store.columns import MYSQL
from celery_sagas.store.part import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, among, delete_using, using
from celery_sagas.store.tables import sagas

_s = sagas.c
_UNIQUE = ("endpoint", "key", "saga_type")
_SELECT = sa.select(*columns_of(sagas, SagaRow))
_THESE = (_s.endpoint == ENDPOINT, among(_s.key, "keys"), _s.saga_type == sa.bindparam("name"))
_READ = using(_SELECT.where(*_THESE), sagas)
_READ_LATEST = _READ.with_for_update()
_READ_FREE = _READ.with_for_update(skip_locked=True)
_DELETE = delete_using(sagas).where(*_THESE)
_BY_ID = using(
    sa.select(_s.endpoint, _s.saga_type, _s.key).where(_s.id == sa.bindparam("saga_id")),
    sagas,
    "sagas_id",
)


class SagaRows(Part):
    def lock(self, refs: Collection[Address]) -> list[SagaRow]:
        """Lock and read each key's row. A key that had none gets one with the status "new"."""
        # One order everywhere, so that two batches cannot deadlock on their sagas.
        rows = [SagaRow(saga_type, key, new_id()) for saga_type, key in sorted(refs)]
        added = self._store.insert(sagas, rows, "lock", _UNIQUE)
        others = [Address(row.saga_type, row.key) for row in rows if row.id not in added]
        # A caller's transaction on MySQL may be REPEATABLE READ, where plain reads are stale.
        stored = self._read(_READ_LATEST if self._store.backend in MYSQL else _READ, others)
        return [row for row in rows if row.id in added] + stored

    def read(self, refs: Collection[Address]) -> list[SagaRow]:
        return self._read(_READ, refs)

    def locked_by_others(self, refs: Collection[Address]) -> set[Address]:
        """It cannot see a key whose first transaction is still open."""
        stored, free = (
            {Address(row.saga_type, row.key) for row in self._read(statement, refs)}
            for statement in (_READ, _READ_FREE)
        )
        return stored - free

    def locate(self, saga_id: str) -> Address | None:
        for endpoint, saga_type, key in self._store.execute(_BY_ID, saga_id=saga_id):
            if endpoint == self._store.endpoint:
                return Address(saga_type, key)
        return None

    def save(self, rows: Sequence[SagaRow]) -> None:
        self._store.insert(sagas, rows, "replace", _UNIQUE)

    def delete(self, refs: Collection[Address]) -> None:
        for name, keys in _by_type(refs):
            self._store.execute(_DELETE, name=name, keys=keys)

    def _read(self, statement: sa.Executable, refs: Collection[Address]) -> list[SagaRow]:
        return [
            row
            for name, keys in _by_type(refs)
            for row in rows_as(SagaRow, self._store.execute(statement, name=name, keys=keys))
        ]


def _by_type(refs: Collection[Address]) -> Iterator[tuple[str, list[str]]]:
    for name, group in groupby(sorted(refs), lambda ref: ref.saga_type):
        yield name, [ref.key for ref in group]
