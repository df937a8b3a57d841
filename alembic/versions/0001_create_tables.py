"""Create the tables. This copy of their declarations stays as it is when they change."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import Bytes, JsonObject, LongText, Name, Serial, Token, UtcTime

revision = "0001"
down_revision = None

metadata = sa.MetaData()


def _table(name: str, *items: Any) -> sa.Table:
    endpoint = sa.Column("endpoint", Token(100), nullable=False)
    # Without AUTOINCREMENT, SQLite gives a deleted row's number to the next row.
    serial = any(item.name == "seq" for item in items)
    return sa.Table(
        "celery_sagas_" + name,
        metadata,
        endpoint,
        *items,
        mysql_engine="InnoDB",
        sqlite_autoincrement=serial,
    )


def _required(name: str, type_: Any) -> sa.Column[Any]:
    return sa.Column(name, type_, nullable=False)


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, nullable=False, server_default="0")


def _index(name: str, *columns: str, having: str | None = None, unique: bool = False) -> sa.Index:
    """An index that, where the database allows, leaves out rows with no value for ``having``."""
    where = None if having is None else sa.column(having).is_not(None)
    return sa.Index(
        "celery_sagas_" + name, *columns, unique=unique, postgresql_where=where, sqlite_where=where
    )


_table(
    "messages",
    sa.Column("seq", Serial, primary_key=True),
    _required("message_id", Name()),
    _required("kind", Token(16)),
    _required("type", Name()),
    _required("body", Bytes),
    _required("headers", JsonObject),
    _required("meta", JsonObject),
    _required("ordered_at", UtcTime),
    sa.Column("available_at", UtcTime),
    sa.Column("saga_type", Name()),
    sa.Column("key", Name()),
    sa.Column("saga_id", Token()),
    _required("routed", sa.Boolean),
    _required("held", sa.Boolean),
    _required("announced", sa.Boolean),
    sa.Column("token", Token()),
    sa.Column("leased_until", UtcTime),
    _count("attempts"),
    _count("rounds"),
    _count("claims"),
    _count("deaths"),
    _count("disconnects"),
    _count("deferrals"),
    sa.Column("error", LongText),
    sa.Column("failed_at", UtcTime),
    _index("messages_available", "endpoint", "available_at", "seq"),
    _index("messages_unrouted", "endpoint", "routed", "ordered_at"),
    _index("messages_key", "key", "ordered_at", having="key"),
    _index("messages_failed", "message_id", having="failed_at"),
)

_table(
    "waits",
    _required("message_seq", sa.BigInteger),
    _required("saga_type", Name()),
    _required("key", Name()),
    sa.PrimaryKeyConstraint("message_seq", "saga_type", "key"),
    _index("waits_key", "key"),
)

_table(
    "sagas",
    _required("key", Name()),
    _required("saga_type", Name()),
    _required("id", Token()),
    _required("status", Token(16)),
    sa.Column("state", Bytes),
    _count("state_version"),
    _count("timeout_count"),
    _required("meta", JsonObject),
    sa.Column("started_at", UtcTime),
    sa.Column("updated_at", UtcTime),
    sa.Column("completed_at", UtcTime),
    sa.PrimaryKeyConstraint("key", "saga_type", "endpoint"),
    _index("sagas_id", "id"),
    _index("sagas_completed", "endpoint", "completed_at", having="completed_at"),
)

_table(
    "timeouts",
    sa.Column("id", Token(), primary_key=True),
    _required("saga_type", Name()),
    _required("key", Name()),
    _required("saga_id", Token()),
    sa.Column("name", Name()),
    _required("type", Name()),
    _required("payload", Bytes),
    _required("content_type", Name()),
    _required("headers", JsonObject),
    _required("version", sa.Integer),
    _required("trigger_id", Token()),
    _required("due_at", UtcTime),
    _required("status", Token(16)),
    _index("timeouts_due", "endpoint", "status", "due_at", "id"),
    _index("timeouts_saga", "saga_id", "due_at"),
    _index("timeouts_name", "saga_id", "name", having="name"),
)

_table(
    "history",
    sa.Column("seq", Serial, primary_key=True),
    _required("event", Token(16)),
    _required("at", UtcTime),
    _required("saga_type", Name()),
    sa.Column("key", Name()),
    sa.Column("saga_id", Token()),
    sa.Column("type", Name()),
    sa.Column("message_id", Name()),
    sa.Column("timeout_id", Name()),
    sa.Column("version", sa.Integer),
    sa.Column("trigger_id", Token()),
    sa.Column("due_at", UtcTime),
    sa.Column("payload", Bytes),
    sa.Column("content_type", Name()),
    sa.Column("operation_id", Name()),
    sa.Column("actor", Name()),
    sa.Column("reason", LongText),
    sa.Column("requested_change", Token(16)),
    sa.Column("rejection", Token(16)),
    _index("history_at", "endpoint", "at", "seq"),
    _index("history_key", "key", "at"),
    _index("history_timeout", "timeout_id", having="timeout_id"),
)

_table(
    "outbox",
    sa.Column("seq", Serial, primary_key=True),
    _required("message_id", Name()),
    _required("kind", Token(16)),
    _required("type", Name()),
    sa.Column("destination", Name()),
    _required("body", Bytes),
    _required("headers", JsonObject),
    _required("meta", JsonObject),
    sa.Column("key", Name()),
    _required("available_at", UtcTime),
    _required("due_at", UtcTime),
    _count("attempts"),
    _index("outbox_available", "endpoint", "available_at", "seq"),
    _index("outbox_key", "endpoint", "key", unique=True),
)

_table(
    "calls",
    sa.Column("id", Token(), primary_key=True),
    _required("saga_id", Token()),
    _required("status", Token(16)),
    _count("attempt"),
    _required("signature", Bytes),
    sa.Column("undo", Bytes),
    _required("meta", JsonObject),
    _required("headers", JsonObject),
    sa.Column("result", Bytes),
    _count("position"),
    sa.Column("abandoned_at", UtcTime),
    _index("calls_saga", "saga_id", "status", "position"),
    _index("calls_abandoned", "endpoint", "abandoned_at", having="abandoned_at"),
)

_table(
    "seen",
    _required("message_id", Name()),
    _required("seen_at", UtcTime),
    sa.PrimaryKeyConstraint("endpoint", "message_id"),
    _index("seen_at", "endpoint", "seen_at"),
)


def upgrade() -> None:
    # MySQL commits each statement, so a run that was killed may have left some of these behind.
    for table in metadata.sorted_tables:
        table.create(op.get_bind(), checkfirst=True)
        for index in table.indexes:
            index.create(op.get_bind(), checkfirst=True)
    if op.get_bind().dialect.name == "postgresql":
        # Each row is updated soon after it is written. With room on its page, no index changes.
        op.execute("ALTER TABLE celery_sagas_messages SET (fillfactor = 40)")
        op.execute("ALTER TABLE celery_sagas_sagas SET (fillfactor = 50)")
