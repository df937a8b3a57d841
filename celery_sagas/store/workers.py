"""The workers that take leases."""

from datetime import datetime

import sqlalchemy as sa

from celery_sagas.core.rows import WorkerRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, MOMENT
from celery_sagas.store.tables import workers

_w = workers.c
_ALL = sa.select(*columns_of(workers, WorkerRow)).order_by(_w.name)
_OURS = _ALL.where(_w.endpoint == ENDPOINT)
_ALIVE = sa.select(_w.meta).where(_w.alive_until > MOMENT)
_PRUNE = sa.delete(workers).where(_w.endpoint == ENDPOINT, _w.alive_until < MOMENT)


class Workers(Part):
    def check_in(self, row: WorkerRow) -> None:
        self._sql.insert(workers, [row], "replace", ("endpoint", "name"))

    def seen(self) -> list[WorkerRow]:
        """Return this endpoint's workers that were alive within the retention."""
        return rows_as(WorkerRow, self._sql.ask(_OURS))

    def queues(self, alive_at: datetime) -> set[str]:
        """Return the queues of the workers, of any endpoint, that were alive then or later."""
        found = self._sql.ask(_ALIVE, moment=alive_at)
        return {queue for (meta,) in found for queue in meta.get("queues", ())}

    def prune(self, before: datetime) -> None:
        self._sql.do(_PRUNE, moment=before)
