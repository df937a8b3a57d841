"""Saga rows. The row for a key is also its lock."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from celery_sagas.api.ids import new_id
from celery_sagas.engine.meta import SagaMeta
from celery_sagas.engine.rows import Address, SagaRow, by_type
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, among, belongs_here, delete_using, using
from celery_sagas.store.tables import sagas

_s = sagas.c
_NO_META = SagaMeta()
_UNIQUE = ("endpoint", "key", "saga_type")
_SELECT = sa.select(*columns_of(sagas, SagaRow))
_THESE = (_s.endpoint == ENDPOINT, among(_s.key, "keys"), _s.saga_type == sa.bindparam("name"))
_READ = using(_SELECT.where(*_THESE), sagas)
_READ_STARTED = _READ.where(_s.status != "new")
_READ_LATEST = _READ.with_for_update()
_READ_FREE = _READ.with_for_update(skip_locked=True)
_DELETE = delete_using(sagas).where(*_THESE)
_WITH_IDS = using(_SELECT.where(among(_s.id, "ids"), belongs_here(sagas)), sagas, "sagas_id")
_BY_ID = using(
    sa.select(_s.endpoint, _s.saga_type, _s.key).where(_s.id == sa.bindparam("saga_id")),
    sagas,
    "sagas_id",
)


@dataclass
class _Lock:
    saga_type: str
    key: str
    id: str
    status: str
    meta: SagaMeta


def _locked(locks: list[_Lock], found: list[Rows]) -> Iterator[SagaRow]:
    """A generator, so that the statements can share a round trip with later ones."""
    stored = {(row.saga_type, row.key): row for each in found for row in rows_as(SagaRow, each)}
    for lock in locks:
        yield stored.get((lock.saga_type, lock.key)) or SagaRow(lock.saga_type, lock.key, lock.id)


class SagaRows(Part):
    def lock(self, addresses: Collection[Address]) -> Iterator[SagaRow]:
        """Lock and read each key's row. A key that had none gets one with the status "new"."""
        # One order everywhere, so that two batches cannot deadlock on their sagas.
        locks = [
            _Lock(saga_type, key, new_id(), "new", _NO_META) for saga_type, key in sorted(addresses)
        ]
        self._sql.insert(sagas, locks, "lock", _UNIQUE)
        found = self._ask(_READ_LATEST if self._sql.reads_snapshots else _READ_STARTED, addresses)
        return _locked(locks, found)

    def read(self, addresses: Collection[Address]) -> list[SagaRow]:
        return [row for each in self._ask(_READ, addresses) for row in rows_as(SagaRow, each)]

    def locked_by_others(self, addresses: Collection[Address]) -> set[Address]:
        """Return the sagas that others have locked, apart from those not yet committed at all."""
        stored, free = (
            {Address(*row[:2]) for each in self._ask(statement, addresses) for row in each}
            for statement in (_READ, _READ_FREE)
        )
        return stored - free

    def with_ids(self, ids: Collection[str]) -> list[SagaRow]:
        # MySQL refuses to compare the column with other text.
        ids = [id for id in ids if id.isascii()]
        return rows_as(SagaRow, self._sql.ask(_WITH_IDS, ids=ids)) if ids else []

    def locate(self, saga_id: str) -> Address | None:
        for endpoint, saga_type, key in self._sql.ask(_BY_ID, saga_id=saga_id):
            if endpoint == self._sql.endpoint:
                return Address(saga_type, key)
        return None

    def save(self, rows: Sequence[SagaRow]) -> None:
        self._sql.insert(sagas, rows, "replace", _UNIQUE)

    def delete(self, addresses: Collection[Address]) -> None:
        for name, keys in by_type(addresses):
            self._sql.do(_DELETE, name=name, keys=keys)

    def _ask(self, statement: sa.Executable, addresses: Collection[Address]) -> list[Rows]:
        return [self._sql.ask(statement, name=name, keys=keys) for name, keys in by_type(addresses)]
