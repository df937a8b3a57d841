"""Finding the messages that would start a saga, before any worker has routed them."""

from collections.abc import Collection

import sqlalchemy as sa

from celery_sagas.core import lanes
from celery_sagas.core.rows import StoredMessage
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, among, using
from celery_sagas.store.tables import messages

_m = messages.c
_LOCK = sa.select(_m.seq).where(among(_m.seq, "seqs"), _m.failed_at.is_(None))
_LOCK = using(_LOCK.order_by(_m.ordered_at, _m.seq).with_for_update(), messages)


class StartSearch(Part):
    def candidates(self, types: Collection[str], key: str) -> list[StoredMessage]:
        """The unfinished messages of those types that are not known to be for another key."""
        unknown = _m.key.is_(None) & _m.key_hash.is_(None)
        select = sa.select(*columns_of(messages, StoredMessage)).where(
            _m.endpoint == ENDPOINT,
            _m.available_at.is_not(None),
            _m.type.in_(sorted(types)),
            sa.or_(_m.key == key, _m.key_hash == lanes.hash_of(key), unknown),
        )
        return rows_as(StoredMessage, self._sql.execute(select))

    def lock(self, seqs: list[int]) -> list[int]:
        """Lock those that are still unfinished, and return them oldest first."""
        return [seq for (seq,) in self._sql.ask(_LOCK, seqs=seqs)] if seqs else []
