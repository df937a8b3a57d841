"""Writing events, and reading those of one key or one timeout."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.events import Event
from celery_sagas.engine.effects import Log
from celery_sagas.engine.journal import MOST_ENTRIES
from celery_sagas.store.dialects.base import Part, Rows
from celery_sagas.store.sql import (
    ENDPOINT,
    MOST,
    among,
    belongs_here,
    delete_using,
    update_using,
    using,
)
from celery_sagas.store.tables import events

# Above every event's ``seq``.
LAST = 2**63 - 1

_e = events.c
# An event's fields have columns of the same names, or else are kept together in ``details``.
_IN_COLUMNS = [name for name in Event.__dataclass_fields__ if name in _e]
_IN_DETAILS = [name for name in Event.__dataclass_fields__ if name not in _e]
SELECT = sa.select(*(_e[name] for name in _IN_COLUMNS), _e.details)
IN_JOURNAL = _e.in_journal == sa.true()

_KEY = _e.key == sa.bindparam("of_key")
# With belongs_here, PostgreSQL expects few rows, and sorts a whole journal to give one page of it.
_OF_KEY = (_e.endpoint == ENDPOINT, _KEY, among(_e.saga_type, "types"))
_JOURNAL = using(SELECT.where(*_OF_KEY, IN_JOURNAL), events, "events_key")
_AFTER = _JOURNAL.where(_e.seq > sa.bindparam("place")).order_by(_e.seq).limit(MOST)
_BEFORE = _JOURNAL.where(_e.seq < sa.bindparam("place")).order_by(_e.seq.desc()).limit(MOST)
_OF_TIMEOUT = SELECT.where(_e.timeout_id == sa.bindparam("id"), belongs_here(events))
_OF_TIMEOUT = _OF_TIMEOUT.order_by(_e.seq)
_OF_SAGA = (_KEY, IN_JOURNAL, _e.saga_id == sa.bindparam("saga"))
_OLDEST_KEPT = using(sa.select(_e.seq).where(*_OF_SAGA), events, "events_key")
_OLDEST_KEPT = _OLDEST_KEPT.order_by(_e.seq.desc()).limit(1).offset(MOST_ENTRIES - 1)
_TOO_OLD = (*_OF_SAGA, _e.seq < sa.bindparam("place"))
_TRIM = (
    # A timeout's row leaves the journal, and stays in that timeout's history.
    update_using(events, "events_key")
    .where(*_TOO_OLD, _e.timeout_id.is_not(None))
    .values(in_journal=sa.false(), ages_from=_e.at),
    delete_using(events, "events_key").where(*_TOO_OLD),
)
_ERASE = delete_using(events, "events_key").where(*_OF_KEY)


@dataclass
class _Row:
    """The columns that an insert fills. ``store.tables`` explains the last four."""

    event: str
    at: datetime
    saga_type: str
    key: str | None
    saga_id: str | None
    type: str | None
    message_id: str | None
    timeout_id: str | None
    version: int | None
    trigger_id: str | None
    due_at: datetime | None
    payload: bytes | None
    content_type: str | None
    operation_id: str | None
    body: bytes | None
    details: dict[str, Any]
    in_journal: bool
    expires_at: datetime | None
    ages_from: datetime | None
    steps: bytes | None


class EventRows(Part):
    def add(self, logs: Sequence[Log]) -> None:
        self._sql.insert(events, [_row(each) for each in logs])

    def journal(
        self, types: Collection[str], key: str, place: int, most: int, *, backwards: bool = False
    ) -> list[Event]:
        """Return the key's entries after that ``seq``, or before it, oldest first."""
        given = {"of_key": key, "types": list(types), "place": place, "most": most}
        found = events_in(self._sql.ask(_BEFORE if backwards else _AFTER, **given))
        return found[::-1] if backwards else found

    def of_timeout(self, timeout_id: str) -> list[Event]:
        return events_in(self._sql.ask(_OF_TIMEOUT, id=timeout_id))

    def trim(self, key: str, saga_id: str) -> None:
        """Cut a saga's journal down to its latest entries."""
        for (oldest,) in self._sql.ask(_OLDEST_KEPT, of_key=key, saga=saga_id):
            for statement in _TRIM:
                self._sql.do(statement, of_key=key, saga=saga_id, place=oldest)

    def erase(self, types: Collection[str], key: str) -> None:
        """Delete the key's journal, and the histories of its timeouts."""
        self._sql.do(_ERASE, of_key=key, types=list(types))


def events_in(rows: Rows) -> list[Event]:
    """Return the events in the result of ``SELECT``."""
    return [Event(**dict(zip(_IN_COLUMNS, row, strict=False)), **row[-1]) for row in rows]


def _row(log: Log) -> _Row:
    e, fields = log.entry, vars(log.entry)
    return _Row(
        *(e.event, e.at, e.saga_type, e.key, e.saga_id, e.type, e.message_id, e.timeout_id),
        *(e.version, e.trigger_id, e.due_at, e.payload, e.content_type, e.operation_id, e.body),
        details={name: fields[name] for name in _IN_DETAILS if fields[name]},
        in_journal=log.in_journal,
        expires_at=log.expires_at,
        ages_from=None if log.in_journal and e.payload is None else e.at,
        steps=log.steps,
    )
