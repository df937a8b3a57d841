"""The history of sagas and their timeouts."""

from collections.abc import Sequence

import sqlalchemy as sa

from celery_sagas.api.history import Change
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import belongs_here
from celery_sagas.store.tables import history

_h = history.c
_OF_TIMEOUT = (
    sa.select(*columns_of(history, Change))
    .where(_h.timeout_id == sa.bindparam("id"))
    .where(belongs_here(history))
    .order_by(_h.seq)
)


class History(Part):
    def add(self, changes: Sequence[Change]) -> None:
        self._sql.insert(history, changes)

    def of_timeout(self, timeout_id: str) -> list[Change]:
        return rows_as(Change, self._sql.ask(_OF_TIMEOUT, id=timeout_id))
