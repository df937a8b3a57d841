"""Change the tables to format 3. Workers and senders must be stopped first.

MySQL commits each change to a table, so every step allows for a run that was interrupted.
"""

import json
from datetime import datetime, timezone
from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import Bytes, JsonObject, LongText, Name, Token, UtcTime
from celery_sagas.store.format_3.events import merge_into_events
from celery_sagas.store.format_3.receipts import merge_into_receipts
from celery_sagas.store.format_3.steps import (
    PREFIX,
    add_column,
    create_index,
    create_table,
    drop_column,
    drop_index,
    has_column,
    has_table,
    hash_of,
    pages,
    rename_column,
    required,
    rewrite,
    table_of,
)
from celery_sagas.store.format_3.tasks import merge_into_tasks

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _shut_out_old_processes()
    _fill_in_endings()
    _fill_in_lanes()
    _fill_in_calls()
    _fill_in_deadlines()
    _rename_given_up()
    _add_children()
    _rename_given_up_calls()
    _add_mail()
    _add_failed_workflows()
    add_column("sagas", sa.Column("outcome", Bytes))
    merge_into_tasks()
    merge_into_events()
    merge_into_receipts()
    _merge_into_workers()
    _index_statuses()
    drop_index("messages", "unrouted")


def _shut_out_old_processes() -> None:
    """Earlier versions name one of these columns whenever they store a message or lock a saga."""
    rename_column("messages", "announced", "has_wake_up")
    rename_column("sagas", "timeout_count", "pending_timeouts")


# What format 1 left out


def _fill_in_endings() -> None:
    if not has_table("history"):
        return  # An earlier run has done this, and has then merged the history.
    sagas = table_of("sagas", id=Token(), key=Name(), status=Token(), ending=Token())
    history = table_of("history", saga_id=Token(), key=Name(), event=Token())
    own = history.c.key == sagas.c.key, history.c.saga_id == sagas.c.id
    was_aborted = sa.exists().where(*own, history.c.event == "aborted")
    op.get_bind().execute(
        sa.update(sagas)
        .where(sagas.c.status == "completed", sagas.c.ending.is_(None))
        .values(ending=sa.case((was_aborted, "aborted"), else_="completed"))
    )


def _fill_in_lanes() -> None:
    messages = table_of("messages", type=Name(), routed=sa.Boolean(), lane=sa.BigInteger())
    no_lane, recorded = messages.c.lane == 0, 0xFFFF_FFFF
    kinds = sa.select(messages.c.type, messages.c.routed).where(no_lane).distinct()
    for name, routed in op.get_bind().execute(kinds).all():
        these = no_lane, messages.c.type == name, messages.c.routed == routed
        lane = hash_of(name) & ~recorded | (recorded if routed else 0)
        op.get_bind().execute(sa.update(messages).where(*these).values(lane=lane))


def _fill_in_calls() -> None:
    names = {"saga_type": Name(), "key": Name()}
    sagas = table_of("sagas", id=Token(), **names)
    calls = table_of(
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
    rewrite(calls.c.id, calls.c.since.is_(None), filled_in)


def _fill_in_deadlines() -> None:
    messages = table_of(
        "messages",
        seq=sa.BigInteger(),
        message_id=Name(),
        kind=Token(),
        meta=sa.Text(),
        key_hash=sa.BigInteger(),
    )
    is_deadline = (messages.c.kind == "outcome") & messages.c.meta.contains('"deadline"')
    rewrite(
        messages.c.seq,
        is_deadline & messages.c.key_hash.is_(None),
        lambda row: {"key_hash": hash_of(row.message_id)},
    )


def _rename_given_up() -> None:
    calls = table_of("calls", status=Token())
    op.get_bind().execute(
        sa.update(calls).where(calls.c.status == "silent").values(status="given_up")
    )


def _add_children() -> None:
    """Copy each call's child from its meta into a column."""
    add_column("calls", sa.Column("child", JsonObject))
    calls = table_of("calls", id=Token(), meta=JsonObject(), child=JsonObject())
    has_child = sa.type_coerce(calls.c.meta, sa.Text).contains('"child":')
    rewrite(
        calls.c.id,
        has_child & calls.c.child.is_(None),
        lambda row: {"child": row.meta["child"]},
    )


def _rename_given_up_calls() -> None:
    calls = table_of("calls", status=Token())
    op.get_bind().execute(
        sa.update(calls).where(calls.c.status == "silent").values(status="given_up")
    )


def _last_task(signature: dict[str, Any]) -> str:
    if signature.get("subtask_type") == "chord":
        return _last_task(signature["kwargs"]["body"])
    if signature.get("subtask_type") == "chain":
        return _last_task(signature["kwargs"]["tasks"][-1])
    return str(signature["task"])


# Workflows


def _add_mail() -> None:
    create_table(
        "mail",
        ["key", "saga_type", "position", "endpoint"],
        required("saga_type", Name()),
        required("key", Name()),
        required("position", sa.BigInteger),
        required("message_id", Name()),
        required("type", Name()),
        required("body", Bytes),
        required("headers", JsonObject),
        required("meta", JsonObject),
        required("ordered_at", UtcTime),
    )
    create_index("mail", "type", "key", "type", "position")


def _index_statuses() -> None:
    columns = "status", "endpoint", "saga_type", "ending", "started_at"
    create_index("sagas", "status", *columns, having="started_at")


def _add_failed_workflows() -> None:
    """Mark as failed each workflow whose uncaught ``CallFailed`` is in the failed list."""
    add_column("sagas", sa.Column("failed_at", UtcTime))
    create_index("sagas", "failed", "failed_at", having="failed_at")
    sagas = table_of("sagas", id=Token(), status=Token(), meta=JsonObject(), failed_at=UtcTime())
    messages = table_of(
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
    for row in (row for page in pages(messages.c.seq, failed) for row in page):
        live = sagas.c.id == row.saga_id, sagas.c.status == "live", sagas.c.failed_at.is_(None)
        if (meta := op.get_bind().scalar(sa.select(sagas.c.meta).where(*live))) is not None:
            is_unknown = "deadline" in row.meta or "unknown" in row.meta
            failure = {"entry": row.message_id, "call": row.meta["call"], "is_unknown": is_unknown}
            values = {"failed_at": row.failed_at, "meta": meta | {"failure": failure}}
            op.get_bind().execute(sa.update(sagas).where(*live).values(values))


# Workers


def _merge_into_workers() -> None:
    """Give ``workers`` a column for its queues, and those of ``slow``."""
    add_column("workers", sa.Column("queues", LongText))
    if has_column("workers", "meta"):
        workers = table_of(
            "workers", endpoint=Token(), name=Name(), meta=JsonObject, queues=LongText
        )
        for row in op.get_bind().execute(sa.select(workers)).all():
            this = workers.c.endpoint == row.endpoint, workers.c.name == row.name
            queues = json.dumps(row.meta.get("queues", []))
            op.get_bind().execute(sa.update(workers).where(*this).values(queues=queues))
        drop_column("workers", "meta")
    add_column("workers", sa.Column("message_seq", sa.BigInteger))
    add_column("workers", sa.Column("token", Token()))
    for name in ("message_id", "type", "worker"):
        add_column("workers", sa.Column(name, Name()))
    add_column("workers", sa.Column("stack", LongText))
    add_column("workers", sa.Column("since", UtcTime))
    # Its rows were about running handlers, and every worker has been stopped.
    if has_table("slow"):
        op.drop_table(PREFIX + "slow")
