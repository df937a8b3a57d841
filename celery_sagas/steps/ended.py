"""What remains of a workflow's steps once its record has gone.

They are stored with the last entry of its journal, so retention and ``erase`` remove them with it.
"""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.api import codec
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Remember
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.events.statements import IN_JOURNAL
from celery_sagas.steps.models import Step
from celery_sagas.steps.reading import Reading
from celery_sagas.steps.record import Turn, turns_of
from celery_sagas.store.dialects.base import Sql
from celery_sagas.store.sql import among, using
from celery_sagas.store.tables import events

MOST_STEPS = 1000
_MOST_VALUE_BYTES = 1024 * 1024
_TIMES = ("called_at", "started_at", "ended_at")

_e = events.c
_OF_SAGAS = using(sa.select(_e.saga_id, _e.steps), events, "events_key").where(
    among(_e.key, "keys"), IN_JOURNAL, among(_e.saga_id, "sagas"), _e.steps.is_not(None)
)


def note_turns(draft: Draft, saga_id: str, turns: list[Turn]) -> None:
    """Give the turns of a workflow that is completing, whose record is not saved again."""
    draft.add(Remember(f"turns of {saga_id}", turns, lambda: None))


def packed(draft: Draft, address: Address) -> bytes | None:
    """Return the latest steps of a saga that is ending, or None if it has none."""
    noted = draft.remembered.get(f"turns of {draft.sagas[address].id}")
    try:
        if not (turns := noted or turns_of(draft, address)):
            return None
        is_full = journal.is_full(draft, address.saga_type)
        reading = Reading(draft.setup.registry, turns, values=is_full)
    except (ValueError, LookupError, TypeError):
        return None  # A damaged record must not keep its workflow from being ended.
    for step in reading.unfinished.values():
        step.status, step.ended_at = "withdrawn", draft.now
    rows, room = [], _MOST_VALUE_BYTES
    for step in reading.steps[-MOST_STEPS:]:
        if step.result is not None or step.arguments:
            if (size := len(codec.plain_json([step.result, step.arguments]))) > room:
                step.result = step.arguments = None
            else:
                room -= size
        row = vars(step) | {name: at.isoformat() for name in _TIMES if (at := getattr(step, name))}
        rows.append({name: value for name, value in row.items() if value is not None})
    return codec.plain_json(rows) if rows else None


def read(sql: Sql, sagas: Collection[SagaRow]) -> dict[str, list[Step]]:
    """Return the steps of ended sagas, by their ids."""
    given = {"keys": [each.key for each in sagas], "sagas": [each.id for each in sagas]}
    return {id: _unpacked(body) for id, body in (sql.ask(_OF_SAGAS, **given) if sagas else ())}


def _unpacked(body: bytes) -> list[Step]:
    rows = codec.parse("The steps", bytes(body))
    for row in rows:
        row |= {name: datetime.fromisoformat(row[name]) for name in _TIMES if name in row}
        row.setdefault("where", None)
    return [Step(**row) for row in rows]
