"""Deleting the events whose retention has passed."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.engine.journal import ENDINGS
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.sql import ENDPOINT, MOMENT, MOST, among, delete_using, update_using, using
from celery_sagas.store.tables import events, sagas, tasks, timeouts

_e = events.c
# After one of these, an instance has no more entries.
_LAST_ENTRIES = (*ENDINGS, "unstarted")


def _oldest(age: sa.Column[Any], index: str, *columns: sa.Column[Any]) -> sa.Select[Any]:
    found = sa.select(_e.seq, *columns).where(_e.endpoint == ENDPOINT, age < MOMENT).order_by(age)
    return using(found.limit(MOST).with_for_update(skip_locked=True), events, index)


_EXPIRED = _oldest(_e.expires_at, "events_expires", _e.event, _e.key, _e.saga_id)
# The key of the scheduled task that an operator changed.
_SCHEDULE: Any = sa.case(((_e.saga_type == "") & _e.operation_id.is_not(None), _e.key))
_AGED = _oldest(_e.ages_from, "events_age", _e.timeout_id, _e.saga_id, _e.in_journal, _SCHEDULE)
_THESE = among(_e.seq, "seqs")
_DELETE = delete_using(events).where(_THESE)
_POSTPONE = update_using(events).where(_THESE).values(ages_from=MOMENT)
_DROP_PAYLOAD = _POSTPONE.values(payload=sa.null())
_DELETE_OF_SAGAS = delete_using(events, "events_key").where(
    among(_e.key, "keys"), among(_e.saga_id, "sagas")
)
_STORED_TIMEOUTS = using(sa.select(timeouts.c.id).where(among(timeouts.c.id, "ids")), timeouts)
_STORED_SAGAS = using(sa.select(sagas.c.id).where(among(sagas.c.id, "ids")), sagas, "sagas_id")
_STORED_KEYS = using(
    sa.select(tasks.c.key).where(tasks.c.endpoint == ENDPOINT, among(tasks.c.key, "keys")),
    tasks,
    "tasks_key",
)


class EventPruner(Part):
    def prune(self, now: datetime, before: datetime, most: int) -> bool:
        """Prune a batch. ``before`` is ``sagas_retention`` ago. Returns whether more may remain."""
        return most in (self._prune_journals(now, most), self._prune_histories(now, before, most))

    def _prune_journals(self, now: datetime, most: int) -> int:
        """Delete expired entries. A saga's last entry takes all of its other events with it."""
        rows = list(self._sql.ask(_EXPIRED, moment=now, most=most))
        if rows:
            self._sql.do(_DELETE, seqs=[row[0] for row in rows])
        if ended := [(key, saga_id) for _, event, key, saga_id in rows if event in _LAST_ENTRIES]:
            keys, saga_ids = map(list, zip(*ended, strict=True))
            self._sql.do(_DELETE_OF_SAGAS, keys=keys, sagas=saga_ids)
        return len(rows)

    def _prune_histories(self, now: datetime, before: datetime, most: int) -> int:
        """Delete old rows, except a pending timeout's and operators' changes to a waiting key.

        A journal's entry loses only its payload.
        """
        rows = list(self._sql.ask(_AGED, moment=before, most=most))
        pending = self._stored(_STORED_TIMEOUTS, {row[1] for row in rows})
        known = self._stored(_STORED_SAGAS, {row[2] for row in rows if row[3]})
        keys = list({row[4] for row in rows} - {None})
        waiting = {key for (key,) in self._sql.ask(_STORED_KEYS, keys=keys)} if keys else set()
        kept, emptied, gone = [], [], []
        for seq, timeout_id, saga_id, in_journal, key in rows:
            if timeout_id in pending or key in waiting:
                kept.append(seq)
            elif in_journal and saga_id in known:
                emptied.append(seq)
            else:
                gone.append(seq)
        for statement, seqs in ((_POSTPONE, kept), (_DROP_PAYLOAD, emptied)):
            if seqs:
                self._sql.do(statement, seqs=seqs, moment=now)
        if gone:
            self._sql.do(_DELETE, seqs=gone)
        return len(rows)

    def _stored(self, statement: sa.Select[Any], ids: Collection[str | None]) -> set[str]:
        # A rejected request may name anything as its timeout. Our own ids are plain.
        wanted = [each for each in ids if each and each.isascii() and each.isprintable()]
        return {id for (id,) in self._sql.ask(statement, ids=wanted)} if wanted else set()
