"""The erasures that the monitor has yet to confirm, so that a lost report cannot hide one."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from celery_sagas.api.ids import new_id
from celery_sagas.api.times import UTC
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.registers import Registers
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import registers

# A reader that asks for no snapshots never confirms one.
_KEPT_FOR = timedelta(days=90)

_r = registers.c
_NOTICES = (_r.endpoint == ENDPOINT, _r.kind == "erasure")


@dataclass(frozen=True)
class ErasureNotice:
    # The saga's stored name, and then its aliases.
    saga_types: list[str]
    key: str
    saga_id: str | None
    # In ISO 8601.
    at: str


class ErasureNotices(Part):
    """Each is a register, whose name begins with its time."""

    def add(self, saga_types: list[str], key: str, saga_id: str | None, at: datetime) -> None:
        notice = ErasureNotice(saga_types, key, saga_id, at.isoformat())
        Registers(self._sql).save("erasure", f"{_sortable(at)}/{new_id()}", vars(notice))

    def oldest(self, most: int) -> dict[str, ErasureNotice]:
        select = sa.select(_r.name, _r.value).where(*_NOTICES).order_by(_r.name).limit(most)
        return {id: ErasureNotice(**value) for id, value in self._sql.execute(select)}

    def forget(self, ids: Collection[str]) -> None:
        self._sql.execute(sa.delete(registers).where(*_NOTICES, _r.name.in_(ids)))

    def prune(self, now: datetime) -> None:
        old = _r.name < _sortable(now - _KEPT_FOR)
        self._sql.execute(sa.delete(registers).where(*_NOTICES, old))


def _sortable(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y%m%d%H%M%S")
