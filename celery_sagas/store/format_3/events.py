"""Merging ``history`` and ``journal`` into ``events``.

Format 1 had only the history. Format 2 wrote each step to both tables, and so too each firing of a
timeout and each change that an operator made to one.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import AsciiJson, Bytes, LongText, Name, Serial, Token, UtcTime
from celery_sagas.store.format_3.steps import (
    Size,
    batches,
    create_index,
    create_table,
    pages,
    replace_tables,
    required,
    size_of,
    table_of,
    verify,
)

Row = dict[str, Any]

_SHARED: dict[str, Any] = {
    "endpoint": Token(),
    "event": Token(),
    "at": UtcTime(),
    "saga_type": Name(),
    "key": Name(),
    "saga_id": Token(),
    "type": Name(),
    "message_id": Name(),
}
_OF_TIMEOUT: dict[str, Any] = {
    "timeout_id": Name(),
    "version": sa.Integer(),
    "trigger_id": Token(),
    "due_at": UtcTime(),
    "payload": Bytes,
    "content_type": Name(),
    "operation_id": Name(),
}
_OF_STEP = {"body": Bytes, "details": AsciiJson(), "expires_at": UtcTime()}
_DETAILS = {
    "actor": Name(),
    "reason": LongText(),
    "requested_change": Token(),
    "rejection": Token(),
}

_history = table_of("history", seq=sa.BigInteger(), **_SHARED, **_OF_TIMEOUT, **_DETAILS)
_journal = table_of("journal", seq=sa.BigInteger(), **_SHARED, **_OF_STEP)
_events = table_of(
    "events", in_journal=sa.Boolean(), ages_from=UtcTime(), **_SHARED, **_OF_TIMEOUT, **_OF_STEP
)
_h, _j = _history.c, _journal.c
_BLANK: Row = dict.fromkeys(_events.c.keys())

# The history's words for a step, and the journal's for an operator's change to a timeout.
_STEPS = ("started", "handled", "aborted", "completed", "late", "ignored", "expired")
_CHANGES = ("rescheduled", "brought forward", "cancelled")


def merge_into_events() -> None:
    create_table(
        "events",
        ["seq"],
        sa.Column("seq", Serial),
        required("event", Token(16)),
        required("at", UtcTime),
        required("saga_type", Name()),
        *(sa.Column(name, _SHARED[name]) for name in ("key", "saga_id", "type", "message_id")),
        *(sa.Column(*each) for each in _OF_TIMEOUT.items()),
        sa.Column("body", Bytes),
        required("details", AsciiJson),
        required("in_journal", sa.Boolean),
        sa.Column("expires_at", UtcTime),
        sa.Column("ages_from", UtcTime),
        sa.Column("steps", Bytes),
    )
    create_index("events", "key", "key", "in_journal", "seq")
    create_index("events", "timeout", "timeout_id", having="timeout_id")
    create_index("events", "at", "endpoint", "at", "seq", having="timeout_id")
    create_index("events", "expires", "endpoint", "expires_at", having="expires_at")
    create_index("events", "age", "endpoint", "ages_from", having="ages_from")
    replace_tables(("history", "journal"), "events", _copy)


def _copy() -> None:
    create_index("journal", "at", "key", "at")
    repeated: list[int] = [0]
    # Each table keeps its own order. A saga's rows were written under its lock, so their times
    # say how the two interleave.
    rows = heapq.merge(_from_history(repeated), _from_journal(), key=itemgetter("at"))
    for batch in batches(rows):
        op.get_bind().execute(sa.insert(_events), batch)
    copied = [size_of("history", "payload"), size_of("journal", "body")]
    verify("events", size_of("events", "payload", "body"), copied, Size(repeated[0], 0))


def _from_history(repeated: list[int]) -> Iterator[Row]:
    """Yield the rows that the journal does not have, and count the others in ``repeated``."""
    for page in pages(_h.seq, sa.true()):
        began, aborted = _beginnings(page), _aborted(page)
        twins = {row.seq for row in _twins(page).values()}
        for row in page:
            first = began.get((row.endpoint, row.saga_type, row.key))
            is_earlier = row.key is not None and (first is None or row.at < first)
            if row.seq in twins or (row.event in _STEPS and first and not is_earlier):
                repeated[0] += 1
                continue
            event = "aborting" if row.event == "aborted" else row.event
            if event == "completed" and row.saga_id in aborted:
                event = "aborted"
            details = {name: row._mapping[name] for name in _DETAILS if row._mapping[name]}
            # What happened before a saga had a journal is the beginning of that journal.
            own = {
                "event": event,
                "details": details,
                "in_journal": is_earlier,
                "ages_from": row.at,
            }
            yield _BLANK | _values(row, _SHARED) | _values(row, _OF_TIMEOUT) | own


def _from_journal() -> Iterator[Row]:
    """Yield every entry, with what the history adds to it."""
    for page in pages(_j.seq, sa.true()):
        twins = _twins(page)
        for row in page:
            new: Row = _BLANK | _values(row, _SHARED) | _values(row, _OF_STEP)
            new["in_journal"] = True
            if due_at := new["details"].pop("due_at", None):
                new["due_at"] = datetime.fromisoformat(due_at)
            if row.event in _CHANGES:
                event = "cancelled" if row.event == "cancelled" else "rescheduled"
                new |= {"event": event, "timeout_id": row.message_id, "message_id": None}
            if twin := twins.get(row.seq):
                new |= _values(twin, _OF_TIMEOUT)
                new["ages_from"] = None if twin.payload is None else twin.at
            yield new


def _twins(page: Sequence[Any]) -> dict[int, Any]:
    """Return the history's row for each journal entry of a timeout, around the page's rows."""
    wanted = [row for row in page if row.event in ("triggered", *_CHANGES)]
    if not wanted:
        return {}
    keys, times = {row.key for row in wanted}, [row.at for row in wanted]

    def around(table: sa.TableClause, *columns: Any) -> sa.Select[Any]:
        near = table.c.key.in_(keys), table.c.at.between(min(times), max(times))
        found = sa.select(*columns or [table]).where(*near).order_by(table.c.seq)
        return found.where(table.c.event.in_(["triggered", *_CHANGES]))

    changes = defaultdict(list)
    for row in op.get_bind().execute(around(_history)).all():
        if row.event == "triggered" or row.operation_id is not None:
            name = row.trigger_id if row.event == "triggered" else row.timeout_id
            changes[row.endpoint, row.at, name].append(row)
    entries = op.get_bind().execute(around(_journal, _j.seq, _j.endpoint, _j.at, _j.message_id))
    found = ((e.seq, changes[e.endpoint, e.at, e.message_id]) for e in entries.all())
    return {seq: same.pop(0) for seq, same in found if same}


def _beginnings(page: Sequence[Any]) -> dict[tuple[str, ...], datetime]:
    """Return when the journal of each of the page's sagas begins."""
    saga = _j.endpoint, _j.saga_type, _j.key
    firsts = sa.select(*saga, sa.func.min(_j.at)).where(_j.key.in_({row.key for row in page}))
    return {tuple(row[:3]): row[3] for row in op.get_bind().execute(firsts.group_by(*saga))}


def _aborted(page: Sequence[Any]) -> set[str]:
    """Return the ids of aborted sagas, since the history calls every ending "completed"."""
    keys = {row.key for row in page if row.event == "completed"}
    aborts = sa.select(_h.saga_id).where(_h.key.in_(keys), _h.event == "aborted")
    return set(op.get_bind().scalars(aborts)) if keys else set()


def _values(row: Any, columns: dict[str, Any]) -> Row:
    values = row._mapping
    return {name: values[name] for name in columns}
