"""The handlers that have been running for long, as their workers' watchdogs report them."""

import sqlalchemy as sa

from celery_sagas.core.rows import SlowRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, NOW
from celery_sagas.store.tables import slow

_s = slow.c
_ALIVE = (
    sa.select(*columns_of(slow, SlowRow))
    .where(_s.endpoint == ENDPOINT, _s.alive_until > NOW)
    .order_by(_s.since)
)
_DELETE = sa.delete(slow).where(
    _s.message_seq == sa.bindparam("seq"), _s.token == sa.bindparam("claim")
)


class Slow(Part):
    def alive(self) -> list[SlowRow]:
        return rows_as(SlowRow, self._sql.ask(_ALIVE))

    def report(self, row: SlowRow) -> None:
        self._sql.insert(slow, [row], "replace", ("message_seq", "token"))

    def withdraw(self, seq: int, token: str) -> None:
        self._sql.do(_DELETE, seq=seq, claim=token)
