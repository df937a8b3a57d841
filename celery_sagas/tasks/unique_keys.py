"""The rows of unique keys, which ``engine.unique`` explains. They are kept in ``receipts``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b

import sqlalchemy as sa

from celery_sagas.api.times import EARLIEST
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.receipts import PRIMARY_KEY, WITH_IDS
from celery_sagas.store.sql import ENDPOINT, MOMENT, MOST, delete_using, update_using, using
from celery_sagas.store.tables import receipts
from celery_sagas.tasks.statements import TaskRows

_r = receipts.c
_IS_KEY = _r.kind == sa.literal_column("'unique'")
_LOCK = using(sa.select(_r.body).where(*WITH_IDS, _IS_KEY), receipts).with_for_update()
# Unless it is given the whole primary key, MySQL also locks the gap before the next row.
_LOCK_NO_GAP = _LOCK.where(_r.endpoint == ENDPOINT)
_OLD = using(
    sa.select(_r.message_id, _r.body)
    .where(_r.endpoint == ENDPOINT, _IS_KEY, _r.at < MOMENT)
    .order_by(_r.at)
    .limit(MOST)
    .with_for_update(skip_locked=True),
    receipts,
    "receipts_at",
)
_KEEP = update_using(receipts).where(*WITH_IDS, _IS_KEY).values(at=MOMENT)
_DELETE = delete_using(receipts).where(*WITH_IDS, _IS_KEY)


@dataclass
class _KeyRow:
    # A hash, since the row outlasts its tasks and a key may be personal.
    message_id: str
    at: datetime = EARLIEST
    # The ids of its jobs, with spaces between them.
    body: bytes = b""
    kind: str = "unique"


class UniqueKeys(Part):
    def lock(self, key: str) -> list[str]:
        """Lock a key, whether or not it has been used, and return the ids of its latest jobs."""
        self._sql.insert(receipts, [row := _KeyRow(_hash(key))], "lock", PRIMARY_KEY)
        [(body,)] = self._sql.ask(
            _LOCK_NO_GAP if self._sql.reads_snapshots else _LOCK, ids=[row.message_id]
        )
        return _ids(body)

    def save(self, jobs: Mapping[str, Sequence[str]], now: datetime) -> None:
        rows = [_KeyRow(_hash(key), now, " ".join(ids).encode()) for key, ids in jobs.items()]
        self._sql.insert(receipts, rows, "replace", PRIMARY_KEY)

    def prune(self, now: datetime, before: datetime, most: int) -> bool:
        """Delete keys that were last used before then, and have no unfinished task."""
        old = {name: _ids(body) for name, body in self._sql.ask(_OLD, moment=before, most=most)}
        jobs = TaskRows(self._sql).get([id for ids in old.values() for id in ids])
        unfinished = {job.id for job in jobs if not job.has_ended}
        if kept := {name for name, ids in old.items() if unfinished.intersection(ids)}:
            self._sql.do(_KEEP, ids=sorted(kept), moment=now)
        if gone := old.keys() - kept:
            self._sql.do(_DELETE, ids=sorted(gone))
        return len(old) == most


def _hash(key: str) -> str:
    return blake2b(key.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def _ids(body: bytes) -> list[str]:
    return bytes(body).decode().split()
