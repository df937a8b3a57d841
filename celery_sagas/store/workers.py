"""The signs of life of workers, and of their handlers that have been running for long."""

import json
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.engine.rows import SlowRow, WorkerRow, but
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, MOMENT, NOW
from celery_sagas.store.tables import workers

_w = workers.c
_KEY = ("endpoint", "name")
_HERE, _IS_WORKER = _w.endpoint == ENDPOINT, _w.message_seq.is_(None)
_OURS = sa.select(*columns_of(workers, WorkerRow)).where(_HERE, _IS_WORKER).order_by(_w.name)
_QUEUES = sa.select(_w.queues).where(_IS_WORKER, _w.alive_until > MOMENT)
_SLOW = (
    sa.select(*columns_of(workers, SlowRow))
    .where(_HERE, ~_IS_WORKER, _w.alive_until > NOW)
    .order_by(_w.since)
)
_DELETE = sa.delete(workers).where(_HERE, _w.name == sa.bindparam("named"))
_PRUNE = sa.delete(workers).where(_HERE, _w.alive_until < MOMENT)


@dataclass
class _StoredSlow(SlowRow):
    name: str
    seen_at: datetime
    serves: bool = False


class Workers(Part):
    def check_in(self, row: WorkerRow) -> None:
        self._sql.insert(workers, [but(row, queues=json.dumps(row.queues))], "replace", _KEY)

    def seen(self) -> list[WorkerRow]:
        """Return this endpoint's workers that were alive within the retention."""
        found = self._sql.ask(_OURS)
        return [WorkerRow(name, json.loads(queues), *rest) for name, queues, *rest in found]

    def queues(self, alive_at: datetime) -> set[str]:
        """Return the queues of the workers, of any endpoint, that were alive then or later."""
        found = self._sql.ask(_QUEUES, moment=alive_at)
        return {queue for (queues,) in found for queue in json.loads(queues)}

    def slow_handlers(self) -> list[SlowRow]:
        """Return the handlers whose reports have not run out, the longest running first."""
        return rows_as(SlowRow, self._sql.ask(_SLOW))

    def report_slow(self, row: SlowRow) -> None:
        stored = _StoredSlow(**vars(row), name=_name(row.message_seq, row.token), seen_at=row.since)
        self._sql.insert(workers, [stored], "replace", _KEY)

    def withdraw_slow(self, seq: int, token: str) -> None:
        self._sql.do(_DELETE, named=_name(seq, token))

    def prune(self, before: datetime) -> None:
        self._sql.do(_PRUNE, moment=before)


def _name(seq: int, token: str) -> str:
    """Name a handler's row after the message and the claim that it runs under."""
    return f"{seq}/{token}"
