"""The failed list: message rows that no worker may claim."""

from collections.abc import Collection

import sqlalchemy as sa

from celery_sagas.engine import lanes
from celery_sagas.engine.rows import Address, StoredMessage
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    Sweep,
    among,
    belongs_here,
    delete_using,
    update_using,
    using,
)
from celery_sagas.store.tables import messages

_m = messages.c
_SELECT = sa.select(*columns_of(messages, StoredMessage))
_PAGE = (
    _SELECT.where(_m.endpoint == ENDPOINT, _m.available_at.is_(None))
    .where(_m.seq > sa.bindparam("after"))
    .order_by(_m.available_at, _m.seq)
)
_IS_WANTED = (among(_m.message_id, "ids"), _m.failed_at.is_not(None), belongs_here(messages))
_WITH_IDS = using(_SELECT.where(*_IS_WANTED).order_by(_m.seq), messages, "messages_failed")
_LOCK_IDS = _WITH_IDS.with_for_update()
_DELETE = Sweep(
    delete_using(messages), using(sa.select(_m.seq).where(*_IS_WANTED), messages, "messages_failed")
)
_FAILED = _SELECT.where(_m.failed_at.is_not(None), belongs_here(messages))
_NAMING = using(_FAILED.where(_m.key == sa.bindparam("of_key")), messages, "messages_key")
_HASHED = using(_FAILED.where(among(_m.key_hash, "hashes")), messages, "messages_key_hash")
_THIS = update_using(messages).where(_m.seq == sa.bindparam("this"))
_PARK = _THIS.values(token=None, leased_until=None, available_at=None, held=False, routed=True)
_COUNTS = ("attempts", "rounds", "claims", "deaths", "disconnects", "deferrals", "conflicts")
_REVIVE = _THIS.values(available_at=_m.ordered_at, failed_at=None, **dict.fromkeys(_COUNTS, 0))


class Failed(Part):
    def page(self, after: int, limit: int | None) -> list[StoredMessage]:
        return rows_as(StoredMessage, self._sql.execute(_PAGE.limit(limit), after=after))

    def with_ids(self, ids: Collection[str], *, lock: bool = False) -> list[StoredMessage]:
        return rows_as(
            StoredMessage, self._sql.ask(_LOCK_IDS if lock else _WITH_IDS, ids=list(ids))
        )

    def of_saga(self, address: Address) -> list[StoredMessage]:
        """Find a saga's failed messages, going by the sagas that each had when it failed."""
        found = [
            self._sql.ask(_NAMING, of_key=address.key),
            self._sql.ask(_HASHED, hashes=[lanes.hash_of(address.key), lanes.SEVERAL_KEYS]),
        ]
        rows = {row.seq: row for each in found for row in rows_as(StoredMessage, each)}
        return [row for _, row in sorted(rows.items()) if address in row.sagas]

    def delete(self, ids: Collection[str]) -> None:
        if ids:
            self._sql.sweep(_DELETE, ids=list(ids))

    def park(self, row: StoredMessage) -> None:
        failure = {"attempts": row.attempts, "error": row.error, "failed_at": row.failed_at}
        hashes = {lanes.hash_of(address.key) for address in row.sagas if not row.address}
        key_hash = lanes.SEVERAL_KEYS if len(hashes) > 1 else next(iter(hashes), row.key_hash)
        self._sql.do(_PARK, this=row.seq, meta=row.meta, key_hash=key_hash, **failure)

    def revive(self, row: StoredMessage) -> None:
        """Make a locked row ready, at its original time and with all its retries."""
        routed = row.key is not None
        lane = lanes.lane_of(row.type, lanes.RECORDED if routed else lanes.UNROUTED)
        self._sql.do(_REVIVE, this=row.seq, routed=routed, lane=lane, body=row.body, meta=row.meta)
