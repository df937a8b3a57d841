"""The older parts of workflows' records. They change only under their saga's lock."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from celery_sagas.core.rows import PageRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import among, delete_using, using
from celery_sagas.store.tables import pages

_p = pages.c
_OWN, _TURN = _p.saga_id == sa.bindparam("saga"), sa.bindparam("turn", type_=sa.Integer)
_HOLDING = sa.select(sa.func.max(_p.first)).where(_OWN, _p.first <= _TURN).correlate(None)
_FROM = using(sa.select(*columns_of(pages, PageRow)), pages).order_by(_p.first)
_FROM = _FROM.where(_OWN, _p.first >= _HOLDING.scalar_subquery())
_DELETE = delete_using(pages).where(among(_p.saga_id, "ids"))


class Pages(Part):
    def read(self, saga_id: str, first: int) -> list[PageRow]:
        return rows_as(PageRow, self._sql.ask(_FROM, saga=saga_id, turn=first))

    def write(self, dropped: Collection[str], rows: Sequence[PageRow]) -> None:
        if dropped:
            self._sql.do(_DELETE, ids=list(dropped))
        self._sql.insert(pages, rows)
