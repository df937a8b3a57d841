"""The monitor's own tables. `migrations/` creates them."""

from typing import Any

import sqlalchemy as sa

from celery_sagas.store import tables as endpoint_tables
from celery_sagas.store.columns import Bytes, JsonObject, LongText, Name, Token, UtcTime

PREFIX = "sagas_monitor_"
VERSION_TABLE = PREFIX + "version"

metadata = sa.MetaData()


def _table(name: str, *items: Any, indexes: dict[str, str]) -> sa.Table:
    made = [sa.Index(f"{PREFIX}{name}_{key}", *names.split()) for key, names in indexes.items()]
    return sa.Table(PREFIX + name, metadata, *items, *made, mysql_engine="InnoDB")


def _columns_of(table: sa.Table) -> list[sa.Column[Any]]:
    return [sa.Column(each.name, each.type, nullable=bool(each.nullable)) for each in table.c]


def _details() -> list[sa.Column[Any]]:
    return [sa.Column(name, Name()) for name in ("trigger_id", "name", "cron", "zone")]


# Each report, once, and each correction that a snapshot made. The columns are those of `Report`.
reports = _table(
    "reports",
    sa.Column("id", Token(64), primary_key=True),
    sa.Column("kind", Token(16), nullable=False),
    sa.Column("endpoint", Name(), nullable=False),
    sa.Column("saga_type", Name(), nullable=False),
    sa.Column("saga_id", Name(), nullable=False),
    sa.Column("changed_at", UtcTime, nullable=False),
    sa.Column("address", Name(), nullable=False),
    sa.Column("key", Name()),
    sa.Column("host", Name()),
    sa.Column("timeout_id", Name()),
    sa.Column("type", Name()),
    sa.Column("version", sa.Integer),
    sa.Column("due_at", UtcTime),
    sa.Column("content_type", Name()),
    sa.Column("payload", Bytes),
    sa.Column("operation_id", Name()),
    sa.Column("requested_change", Name()),
    sa.Column("reason", Name()),
    sa.Column("received_at", UtcTime, nullable=False),
    sa.Column("actor", Name()),
    sa.Column("why", LongText),
    sa.Column("ending", Token(16)),
    *_details(),
    indexes={
        "changed": "changed_at id",
        "received": "received_at",
        "saga": "saga_id kind",
        "timeout": "timeout_id",
        "key": "key",
        "endpoint": "endpoint changed_at id",
        "ending": "ending key",
    },
)

# What the reports add up to.
timeouts = _table(
    "timeouts",
    sa.Column("id", Name(), primary_key=True),
    # pending, triggered, cancelled, ended by its saga's completion, or gone from a snapshot.
    sa.Column("status", Token(16), nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("endpoint", Name(), nullable=False),
    sa.Column("address", Name(), nullable=False),
    sa.Column("saga_type", Name(), nullable=False),
    sa.Column("saga_id", Name(), nullable=False),
    sa.Column("key", Name()),
    sa.Column("type", Name()),
    sa.Column("due_at", UtcTime),
    # The furthest report, and the furthest that has a due time and payload.
    sa.Column("latest_report", Token(64), nullable=False),
    sa.Column("schedule_report", Token(64)),
    sa.Column("received_at", UtcTime, nullable=False),
    *_details(),
    # Its saga keeps it waiting. Only snapshots tell.
    sa.Column("paused", sa.Boolean, nullable=False, server_default=sa.false()),
    indexes={
        "due": "status due_at id",
        "sync": "endpoint status id",
        "endpoint": "status endpoint due_at",
        "saga": "saga_id",
        "key": "key",
    },
)

# The endpoints that are asked for snapshots. A sync goes through one snapshot, page by page.
endpoints = _table(
    "endpoints",
    sa.Column("name", Name(), primary_key=True),
    sa.Column("address", Name(), nullable=False),
    # The id of the last timeout that the sync has compared. It is NULL between syncs.
    sa.Column("position", Name()),
    # The request that awaits its answer, and when it was first made.
    sa.Column("request_id", Token()),
    sa.Column("asked_at", UtcTime),
    # When to ask next, or again.
    sa.Column("ask_at", UtcTime, nullable=False),
    # When the latest sync began, and the latest that has finished.
    sa.Column("started_at", UtcTime),
    sa.Column("checked_at", UtcTime),
    # When it last answered with a page, and when it last answered an operation.
    sa.Column("answered_at", UtcTime),
    sa.Column("heard_at", UtcTime),
    # Whether the list is in doubt, so that the next sync is to run at full speed; and this one is.
    sa.Column("wanted", sa.Boolean, nullable=False),
    sa.Column("hurried", sa.Boolean, nullable=False),
    # Whether its queue still held messages when the request was due to be repeated.
    sa.Column("unread", sa.Boolean, nullable=False),
    # Under "ids", the erasures of the last page, which the next request confirms.
    sa.Column("erasures", JsonObject, nullable=False),
    indexes={},
)

# Changes that operators asked for. Those with a `send_after` are the outbox.
operations = _table(
    "operations",
    sa.Column("id", Token(), primary_key=True),
    sa.Column("timeout_id", Name(), nullable=False),
    sa.Column("action", Token(16), nullable=False),
    sa.Column("expected_version", sa.Integer, nullable=False),
    sa.Column("endpoint", Name(), nullable=False),
    sa.Column("address", Name(), nullable=False),
    sa.Column("saga_type", Name(), nullable=False),
    sa.Column("saga_id", Name(), nullable=False),
    sa.Column("key", Name()),
    sa.Column("due_at", UtcTime),
    sa.Column("payload", Bytes),
    sa.Column("content_type", Name()),
    sa.Column("actor", Name(), nullable=False),
    sa.Column("reason", LongText),
    sa.Column("requested_at", UtcTime, nullable=False),
    sa.Column("send_after", UtcTime),
    sa.Column("sent_at", UtcTime),
    sa.Column("send_error", LongText),
    # applied or rejected, once a report says so.
    sa.Column("outcome", Token(16)),
    sa.Column("rejection", Name()),
    sa.Column("answered_at", UtcTime),
    # The bulk change that it is part of, and the id that all bulk changes of that effect share.
    sa.Column("bulk_id", Token()),
    sa.Column("bulk_change", Token()),
    indexes={
        "requested": "requested_at id",
        "timeout": "timeout_id",
        "outbox": "send_after",
        "bulk": "bulk_id requested_at id",
    },
)

# Bulk changes, in the form that the console's parts store. Their `endpoint` is blank.
bulk = _table(
    "bulk",
    *_columns_of(endpoint_tables.bulk),
    sa.PrimaryKeyConstraint("endpoint", "id"),
    indexes={"age": "endpoint ages_from"},
)
bulk_batches = _table(
    "bulk_batches",
    *_columns_of(endpoint_tables.bulk_batches),
    sa.PrimaryKeyConstraint("seq"),
    indexes={"next": "bulk_id seq"},
)

# Messages that could not be read.
parked = _table(
    "parked",
    sa.Column("id", Token(64), primary_key=True),
    sa.Column("received_at", UtcTime, nullable=False),
    sa.Column("error", LongText, nullable=False),
    sa.Column("headers", JsonObject, nullable=False),
    sa.Column("body", Bytes, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    indexes={"received": "received_at id"},
)

# The monitors that have run on this database, as each last described itself.
processes = _table(
    "processes",
    sa.Column("id", Token(), primary_key=True),
    sa.Column("host", Name(), nullable=False),
    sa.Column("seen_at", UtcTime, nullable=False),
    sa.Column("running", sa.Boolean, nullable=False),
    sa.Column("problems", JsonObject, nullable=False),
    sa.Column("waiting_reports", sa.BigInteger, nullable=False),
    indexes={},
)
