"""The history of sagas and their timeouts."""

from collections.abc import Sequence
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.api.history import Change
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.part import Part, columns_of, rows_as
from celery_sagas.store.sql import among, belongs_here, using
from celery_sagas.store.tables import history, timeouts

_h, _t = history.c, timeouts.c
_COPIED = ("endpoint", "saga_type", "key", "saga_id", "type", "version", "due_at")
_ENDED = sa.insert(history).from_select(
    [*_COPIED, "timeout_id", "event", "at"],
    using(
        sa.select(
            *(_t[name] for name in _COPIED),
            _t.id,
            sa.literal_column("'ended'"),
            sa.bindparam("moment", type_=UtcTime()),
        ).where(among(_t.saga_id, "ids")),
        timeouts,
        "timeouts_saga",
    ),
)
_OF_TIMEOUT = (
    sa.select(*columns_of(history, Change))
    .where(_h.timeout_id == sa.bindparam("id"))
    .where(belongs_here(history))
    .order_by(_h.seq)
)


class History(Part):
    def add(self, changes: Sequence[Change]) -> None:
        self._store.insert(history, changes)

    def add_ended(self, saga_ids: list[str], now: datetime) -> None:
        """Note that these sagas' timeouts end with them, without loading the timeouts."""
        self._store.execute(_ENDED, ids=saga_ids, moment=now)

    def of_timeout(self, timeout_id: str) -> list[Change]:
        return rows_as(Change, self._store.execute(_OF_TIMEOUT, id=timeout_id))
