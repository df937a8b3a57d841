"""The journal's rows."""

from collections.abc import Collection, Sequence
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.core.journal import ENDINGS, MOST_ENTRIES
from celery_sagas.core.rows import JournalRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, MOMENT, MOST, among, belongs_here, delete_using, using
from celery_sagas.store.tables import history, journal

_j, _h = journal.c, history.c
# With belongs_here, PostgreSQL expects few rows, and sorts a whole story to give one page of it.
_OF_KEY = (_j.endpoint == ENDPOINT, _j.key == sa.bindparam("of_key"), among(_j.saga_type, "types"))
_ENTRIES = using(
    sa.select(*columns_of(journal, JournalRow), _j.seq).where(*_OF_KEY), journal, "journal_key"
)
_AFTER = _ENTRIES.where(_j.seq > sa.bindparam("place")).order_by(_j.seq).limit(MOST)
_BEFORE = _ENTRIES.where(_j.seq < sa.bindparam("place")).order_by(_j.seq.desc()).limit(MOST)
_OF_SAGA = (_j.key == sa.bindparam("of_key"), _j.saga_id == sa.bindparam("saga"))
_OLDEST_KEPT = using(sa.select(_j.seq).where(*_OF_SAGA), journal, "journal_key")
_OLDEST_KEPT = _OLDEST_KEPT.order_by(_j.seq.desc()).limit(1).offset(MOST_ENTRIES - 1)
_TRIM = delete_using(journal, "journal_key").where(*_OF_SAGA, _j.seq < sa.bindparam("place"))
_EXPIRED = using(
    sa.select(_j.seq, _j.event, _j.key, _j.saga_id)
    .where(_j.endpoint == ENDPOINT, _j.expires_at < MOMENT)
    .order_by(_j.expires_at)
    .limit(MOST)
    .with_for_update(skip_locked=True),
    journal,
    "journal_expires",
)
_DELETE = delete_using(journal).where(among(_j.seq, "seqs"))
_FORGET = [
    delete_using(table, index).where(among(table.c.key, "keys"), among(table.c.saga_id, "sagas"))
    for table, index in ((journal, "journal_key"), (history, "history_key"))
]
_ERASE = [
    delete_using(journal, "journal_key").where(*_OF_KEY),
    delete_using(history, "history_key").where(
        belongs_here(history), _h.key == sa.bindparam("of_key"), among(_h.saga_type, "types")
    ),
]


class Journal(Part):
    def add(self, rows: Sequence[JournalRow]) -> None:
        self._sql.insert(journal, rows)

    def page(
        self, types: Collection[str], key: str, place: int, most: int, *, backwards: bool = False
    ) -> list[tuple[int, JournalRow]]:
        """The entries after that number, or before it, oldest first and each with its own."""
        given = {"of_key": key, "types": list(types), "place": place, "most": most}
        found = sorted(
            self._sql.ask(_BEFORE if backwards else _AFTER, **given), key=lambda r: r[-1]
        )
        rows = rows_as(JournalRow, (row[:-1] for row in found))
        return list(zip((row[-1] for row in found), rows, strict=True))

    def trim(self, key: str, saga_id: str) -> None:
        for (oldest,) in self._sql.ask(_OLDEST_KEPT, of_key=key, saga=saga_id):
            self._sql.do(_TRIM, of_key=key, saga=saga_id, place=oldest)

    def erase(self, types: Collection[str], key: str) -> None:
        """All that the journal and the history have under the key."""
        for statement in _ERASE:
            self._sql.do(statement, of_key=key, types=list(types))

    def prune(self, now: datetime, most: int) -> bool:
        """A saga's last entry takes the rest of its story with it."""
        rows = list(self._sql.ask(_EXPIRED, moment=now, most=most))
        if rows:
            self._sql.do(_DELETE, seqs=[row[0] for row in rows])
        if ended := [(key, saga_id) for _, event, key, saga_id in rows if event in ENDINGS]:
            keys, sagas = map(list, zip(*ended, strict=True))
            for statement in _FORGET:
                self._sql.do(statement, keys=keys, sagas=sagas)
        return len(rows) == most
