"""Add the columns and tables of format 2. Workers of format 1 can go on running."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import Bytes, JsonObject, LongText, Name, Serial, Token, UtcTime

revision = "0002"
down_revision = "0001"

_PREFIX = "celery_sagas_"


def _required(name: str, type_: Any) -> sa.Column[Any]:
    return sa.Column(name, type_, nullable=False)


def _count(name: str, type_: Any = sa.Integer) -> sa.Column[Any]:
    return sa.Column(name, type_, nullable=False, server_default="0")


# MySQL commits each statement, so each of these must allow for a run that was interrupted.


def _add(table: str, *columns: sa.Column[Any]) -> None:
    present = {each["name"] for each in sa.inspect(op.get_bind()).get_columns(_PREFIX + table)}
    for column in columns:
        if column.name not in present:
            op.add_column(_PREFIX + table, column)


def _create(table: str, key: list[str], *columns: sa.Column[Any]) -> None:
    sa.Table(
        _PREFIX + table,
        sa.MetaData(),
        _required("endpoint", Token(100)),
        *columns,
        sa.PrimaryKeyConstraint(*key),
        mysql_engine="InnoDB",
        sqlite_autoincrement=key == ["seq"],
    ).create(op.get_bind(), checkfirst=True)


def _index(table: str, name: str, *columns: str, having: str | None = None) -> None:
    table, name = _PREFIX + table, f"{_PREFIX}{table}_{name}"
    where = None if having is None else sa.column(having).is_not(None)
    if name not in {each["name"] for each in sa.inspect(op.get_bind()).get_indexes(table)}:
        op.create_index(name, table, columns, postgresql_where=where, sqlite_where=where)


def upgrade() -> None:
    _messages()
    _calls()
    _sagas()
    _times()


def _messages() -> None:
    _add(
        "messages",
        _count("lane", sa.BigInteger),
        sa.Column("key_hash", sa.BigInteger),
        _count("conflicts"),
    )
    _index("messages", "lane", "endpoint", "lane", "available_at", "seq")
    _index("messages", "key_hash", "key_hash", "ordered_at", "seq", having="key_hash")
    _create(
        "slow",
        ["message_seq", "token"],
        _required("message_seq", sa.BigInteger),
        _required("token", Token()),
        _required("message_id", Name()),
        _required("type", Name()),
        _required("worker", Name()),
        _required("stack", LongText),
        _required("since", UtcTime),
        _required("alive_until", UtcTime),
    )
    _create(
        "answers",
        ["message_id", "endpoint"],
        _required("message_id", Name()),
        _required("token", Token()),
        _required("status", Token(16)),
        _required("at", UtcTime),
        sa.Column("type", Name()),
        sa.Column("body", Bytes),
    )
    _index("answers", "at", "endpoint", "at")


def _calls() -> None:
    _add(
        "calls",
        sa.Column("saga_type", Name()),
        sa.Column("key", Name()),
        sa.Column("task", Name()),
        sa.Column("task_id", Name()),
        sa.Column("job_id", Token()),
        sa.Column("since", UtcTime),
    )
    _index("calls", "status", "endpoint", "status", "id")
    _index("calls", "task", "task_id", having="task_id")
    _create(
        "jobs",
        ["id"],
        _required("id", Token()),
        _required("status", Token(16)),
        _required("message_id", Name()),
        _required("kind", Token(16)),
        _required("type", Name()),
        sa.Column("destination", Name()),
        _required("body", Bytes),
        _required("headers", JsonObject),
        _required("meta", JsonObject),
        sa.Column("call_id", Token()),
        sa.Column("limit_name", Name()),
        _required("share", Name()),
        _required("since", UtcTime),
        _required("due_at", UtcTime),
        _count("checks"),
        _count("deaths"),
        _required("barred", sa.Boolean),
    )
    _index("jobs", "due", "endpoint", "status", "due_at")
    in_limit = "limit_name", "endpoint", "status", "share", "due_at", "id"
    _index("jobs", "limit", *in_limit, having="limit_name")
    _create(
        "leases",
        ["id"],
        _required("id", Token(64)),
        _required("job_id", Token()),
        _required("status", Token(16)),
        sa.Column("worker", Name()),
        sa.Column("token", Token()),
        sa.Column("held_until", UtcTime),
        _count("retries"),
        sa.Column("not_before", UtcTime),
        sa.Column("result", Bytes),
    )
    _index("leases", "job", "job_id")
    _index("leases", "until", "endpoint", "held_until", having="held_until")
    _create(
        "workers",
        ["endpoint", "name"],
        _required("name", Name()),
        _required("meta", JsonObject),
        _required("serves", sa.Boolean),
        _required("seen_at", UtcTime),
        _required("alive_until", UtcTime),
    )
    _create(
        "registers",
        ["endpoint", "kind", "name"],
        _required("kind", Token(16)),
        _required("name", Name()),
        _required("value", JsonObject),
    )


def _sagas() -> None:
    _add(
        "sagas",
        _count("version"),
        sa.Column("paused_at", UtcTime),
        sa.Column("ending", Token(16)),
    )
    _index("sagas", "paused", "paused_at", having="paused_at")
    _create(
        "lookups",
        ["entry", "key"],
        _required("saga_type", Name()),
        _required("key", Name()),
        _required("entry", Token(32)),
        _required("field", Name()),
        _required("value", Name()),
    )
    _index("lookups", "key", "key")
    _create(
        "pages",
        ["saga_id", "first"],
        _required("saga_id", Token()),
        _required("first", sa.Integer),
        _required("body", Bytes),
    )
    _create(
        "journal",
        ["seq"],
        _required("seq", Serial),
        _required("event", Token(16)),
        _required("at", UtcTime),
        _required("saga_type", Name()),
        _required("key", Name()),
        sa.Column("saga_id", Token()),
        sa.Column("type", Name()),
        sa.Column("message_id", Name()),
        sa.Column("body", Bytes),
        _required("details", JsonObject),
        sa.Column("expires_at", UtcTime),
    )
    _index("journal", "key", "key", "seq")
    _index("journal", "expires", "endpoint", "expires_at", having="expires_at")


def _times() -> None:
    _add(
        "timeouts",
        sa.Column("cron", Name()),
        sa.Column("zone", Name()),
        sa.Column("occurs_at", UtcTime),
    )
    _create(
        "schedules",
        ["endpoint", "key"],
        _required("key", Name()),
        _required("type", Name()),
        _required("body", Bytes),
        _required("headers", JsonObject),
        _required("cron", Name()),
        _required("zone", Name()),
        _required("task_id", Token()),
        _required("occurs_at", UtcTime),
        _required("due_at", UtcTime),
    )
    _index("schedules", "due", "endpoint", "due_at")
