"""Change the tables to format 3. Workers and senders must be stopped first.

MySQL commits each change to a table, so every step allows for a run that was interrupted.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from hashlib import blake2b
from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import Bytes, JsonObject, LongText, Name, Token, UtcTime

revision = "0004"
down_revision = "0003"

logger = logging.getLogger("celery_sagas.migrate")

_PREFIX = "celery_sagas_"
_PAGE = 1000


def upgrade() -> None:
    _shut_out_old_processes()
    _fill_in_endings()
    _fill_in_lanes()
    _fill_in_calls()
    _fill_in_deadlines()
    _add_mail()
    _add_failed_workflows()


def _shut_out_old_processes() -> None:
    """Earlier versions name one of these columns whenever they store a message or lock a saga."""
    _rename("messages", "announced", "has_wake_up")
    _rename("sagas", "timeout_count", "pending_timeouts")


# What format 1 left out


def _fill_in_endings() -> None:
    sagas = _table("sagas", id=Token(), key=Name(), status=Token(), ending=Token())
    history = _table("history", saga_id=Token(), key=Name(), event=Token())
    own = history.c.key == sagas.c.key, history.c.saga_id == sagas.c.id
    was_aborted = sa.exists().where(*own, history.c.event == "aborted")
    op.get_bind().execute(
        sa.update(sagas)
        .where(sagas.c.status == "completed", sagas.c.ending.is_(None))
        .values(ending=sa.case((was_aborted, "aborted"), else_="completed"))
    )


def _fill_in_lanes() -> None:
    messages = _table("messages", type=Name(), routed=sa.Boolean(), lane=sa.BigInteger())
    no_lane, recorded = messages.c.lane == 0, 0xFFFF_FFFF
    kinds = sa.select(messages.c.type, messages.c.routed).where(no_lane).distinct()
    for name, routed in op.get_bind().execute(kinds).all():
        these = no_lane, messages.c.type == name, messages.c.routed == routed
        lane = _hash(name) & ~recorded | (recorded if routed else 0)
        op.get_bind().execute(sa.update(messages).where(*these).values(lane=lane))


def _fill_in_calls() -> None:
    names = {"saga_type": Name(), "key": Name()}
    sagas = _table("sagas", id=Token(), **names)
    calls = _table(
        "calls",
        id=Token(),
        saga_id=Token(),
        status=Token(),
        signature=Bytes,
        undo=Bytes,
        **{"task": Name(), "since": UtcTime(), **names},
    )

    def filled_in(call: Any) -> dict[str, Any]:
        running = call.undo if call.status.startswith("undo") else call.signature
        milliseconds = int(call.id[:13].replace("-", ""), 16)
        return {
            "task": _last_task(json.loads(running)),
            "since": datetime.fromtimestamp(milliseconds / 1000, timezone.utc),
        }

    of_saga = {
        name: sa.select(sagas.c[name]).where(sagas.c.id == calls.c.saga_id).scalar_subquery()
        for name in names
    }
    op.get_bind().execute(sa.update(calls).where(calls.c.key.is_(None)).values(of_saga))
    _rewrite(calls.c.id, calls.c.since.is_(None), filled_in)


def _fill_in_deadlines() -> None:
    messages = _table(
        "messages",
        seq=sa.BigInteger(),
        message_id=Name(),
        kind=Token(),
        meta=sa.Text(),
        key_hash=sa.BigInteger(),
    )
    is_deadline = (messages.c.kind == "outcome") & messages.c.meta.contains('"deadline"')
    _rewrite(
        messages.c.seq,
        is_deadline & messages.c.key_hash.is_(None),
        lambda row: {"key_hash": _hash(row.message_id)},
    )


def _last_task(signature: dict[str, Any]) -> str:
    if signature.get("subtask_type") == "chord":
        return _last_task(signature["kwargs"]["body"])
    if signature.get("subtask_type") == "chain":
        return _last_task(signature["kwargs"]["tasks"][-1])
    return str(signature["task"])


# Workflows


def _add_mail() -> None:
    _create(
        "mail",
        ["key", "saga_type", "position", "endpoint"],
        _required("saga_type", Name()),
        _required("key", Name()),
        _required("position", sa.BigInteger),
        _required("message_id", Name()),
        _required("type", Name()),
        _required("body", Bytes),
        _required("headers", JsonObject),
        _required("meta", JsonObject),
        _required("ordered_at", UtcTime),
    )
    _index("mail", "type", "key", "type", "position")


def _add_failed_workflows() -> None:
    """Mark as failed each workflow whose uncaught ``CallFailed`` is in the failed list."""
    _add("sagas", sa.Column("failed_at", UtcTime))
    _index("sagas", "failed", "failed_at", having="failed_at")
    sagas = _table("sagas", id=Token(), status=Token(), meta=JsonObject(), failed_at=UtcTime())
    messages = _table(
        "messages",
        seq=sa.BigInteger(),
        message_id=Name(),
        saga_id=Token(),
        kind=Token(),
        meta=JsonObject(),
        error=LongText(),
        failed_at=UtcTime(),
    )
    uncaught = messages.c.error.startswith("celery_sagas.api.flow.CallFailed")
    failed = (messages.c.kind == "outcome") & messages.c.failed_at.is_not(None) & uncaught
    for row in (row for page in _pages(messages.c.seq, failed) for row in page):
        live = sagas.c.id == row.saga_id, sagas.c.status == "live", sagas.c.failed_at.is_(None)
        if (meta := op.get_bind().scalar(sa.select(sagas.c.meta).where(*live))) is not None:
            is_unknown = "deadline" in row.meta or "unknown" in row.meta
            failure = {"entry": row.message_id, "call": row.meta["call"], "is_unknown": is_unknown}
            values = {"failed_at": row.failed_at, "meta": meta | {"failure": failure}}
            op.get_bind().execute(sa.update(sagas).where(*live).values(values))


# Changing rows


def _table(name: str, /, **columns: Any) -> sa.TableClause:
    return sa.table(_PREFIX + name, *(sa.column(*each) for each in columns.items()))


def _pages(key: Any, condition: Any) -> Iterator[Sequence[Any]]:
    """The rows of the key's table that meet the condition. Progress through many is logged."""
    found, done = sa.select(key.table).where(condition).order_by(key).limit(_PAGE), 0
    page = op.get_bind().execute(found).all()
    while page:
        yield page
        if (done := done + len(page)) % (10 * _PAGE) == 0:
            logger.warning("%s: %s rows are converted.", key.table.name, f"{done:,}")
        page = op.get_bind().execute(found.where(key > page[-1]._mapping[key])).all()


def _rewrite(key: Any, condition: Any, changes: Callable[[Any], dict[str, Any]]) -> None:
    update = sa.update(key.table).where(key == sa.bindparam("this"))
    for page in _pages(key, condition):
        op.get_bind().execute(update, [{"this": e._mapping[key], **changes(e)} for e in page])


def _hash(text: str) -> int:
    digest = blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


# Changing tables


def _required(name: str, type_: Any) -> sa.Column[Any]:
    return sa.Column(name, type_, nullable=False)


def _has_column(table: str, name: str) -> bool:
    columns = sa.inspect(op.get_bind()).get_columns(_PREFIX + table)
    return any(each["name"] == name for each in columns)


def _add(table: str, column: sa.Column[Any]) -> None:
    if not _has_column(table, column.name):
        op.add_column(_PREFIX + table, column)


def _rename(table: str, old: str, new: str) -> None:
    if _has_column(table, old):
        op.execute(f"ALTER TABLE {_PREFIX}{table} RENAME COLUMN {old} TO {new}")


def _create(table: str, key: list[str], *columns: sa.Column[Any]) -> None:
    sa.Table(
        _PREFIX + table,
        sa.MetaData(),
        _required("endpoint", Token(100)),
        *columns,
        sa.PrimaryKeyConstraint(*key),
        mysql_engine="InnoDB",
    ).create(op.get_bind(), checkfirst=True)


def _index(table: str, name: str, *columns: str, having: str | None = None) -> None:
    table, name = _PREFIX + table, f"{_PREFIX}{table}_{name}"
    where = None if having is None else sa.column(having).is_not(None)
    if name not in {each["name"] for each in sa.inspect(op.get_bind()).get_indexes(table)}:
        op.create_index(name, table, columns, postgresql_where=where, sqlite_where=where)
