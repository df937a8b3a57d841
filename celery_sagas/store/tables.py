"""The tables. ``engine.rows`` says what their columns mean; ``alembic/`` creates them."""

from typing import Any

import sqlalchemy as sa

from celery_sagas.api.limits import MAX_ENDPOINT
from celery_sagas.engine.meta import CallMeta, MessageMeta, SagaMeta, TaskMeta
from celery_sagas.store.columns import (
    AsciiJson,
    Bytes,
    JsonObject,
    LongText,
    MetaJson,
    Name,
    OptionalJson,
    Serial,
    Token,
    UtcTime,
)

PREFIX = "celery_sagas_"
VERSION_TABLE = PREFIX + "version"

metadata = sa.MetaData()


def _table(name: str, *items: Any) -> sa.Table:
    endpoint = _required("endpoint", Token(MAX_ENDPOINT))
    # Without AUTOINCREMENT, SQLite gives a deleted row's number to the next row.
    serial = any(item.name == "seq" for item in items)
    return sa.Table(
        PREFIX + name,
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
        PREFIX + name, *columns, unique=unique, postgresql_where=where, sqlite_where=where
    )


messages = _table(
    "messages",
    sa.Column("seq", Serial, primary_key=True),
    _required("message_id", Name()),
    _required("kind", Token(16)),
    _required("type", Name()),
    _required("body", Bytes),
    _required("headers", JsonObject),
    _required("meta", MetaJson(MessageMeta)),
    _required("ordered_at", UtcTime),
    sa.Column("available_at", UtcTime),
    sa.Column("saga_type", Name()),
    sa.Column("key", Name()),
    sa.Column("saga_id", Token()),
    _required("routed", sa.Boolean),
    _required("held", sa.Boolean),
    _required("has_wake_up", sa.Boolean),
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
    sa.Column("lane", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("key_hash", sa.BigInteger),
    _count("conflicts"),
    _index("messages_lane", "endpoint", "lane", "available_at", "seq"),
    _index("messages_key_hash", "key_hash", "ordered_at", "seq", having="key_hash"),
    _index("messages_available", "endpoint", "available_at", "seq"),
    _index("messages_key", "key", "ordered_at", having="key"),
    _index("messages_failed", "message_id", having="failed_at"),
)

# The sagas of a message that waits for another try.
waits = _table(
    "waits",
    _required("message_seq", sa.BigInteger),
    _required("saga_type", Name()),
    _required("key", Name()),
    sa.PrimaryKeyConstraint("message_seq", "saga_type", "key"),
    _index("waits_key", "key"),
)

sagas = _table(
    "sagas",
    _required("key", Name()),
    _required("saga_type", Name()),
    _required("id", Token()),
    _required("status", Token(16)),
    sa.Column("state", Bytes),
    _count("state_version"),
    _count("pending_timeouts"),
    _required("meta", MetaJson(SagaMeta)),
    sa.Column("started_at", UtcTime),
    sa.Column("updated_at", UtcTime),
    sa.Column("completed_at", UtcTime),
    _count("version"),
    sa.Column("paused_at", UtcTime),
    sa.Column("ending", Token(16)),
    sa.Column("failed_at", UtcTime),
    sa.Column("outcome", Bytes),
    # The key comes first. With stale statistics, PostgreSQL would look for a list of keys by
    # reading the whole of the endpoint's range.
    sa.PrimaryKeyConstraint("key", "saga_type", "endpoint"),
    _index("sagas_id", "id"),
    _index("sagas_completed", "endpoint", "completed_at", having="completed_at"),
    _index("sagas_paused", "paused_at", having="paused_at"),
    # For counting and sampling a workflow. It is partial so that no look-up by key can use it.
    _index(
        "sagas_status",
        *("status", "endpoint", "saga_type", "ending", "started_at"),
        having="started_at",
    ),
    _index("sagas_failed", "failed_at", having="failed_at"),
)

timeouts = _table(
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
    sa.Column("cron", Name()),
    sa.Column("zone", Name()),
    sa.Column("occurs_at", UtcTime),
    _index("timeouts_due", "endpoint", "status", "due_at", "id"),
    _index("timeouts_saga", "saga_id", "due_at"),
    _index("timeouts_name", "saga_id", "name", having="name"),
)

# A row for each step of a saga, and for each change to a timeout or a scheduled task.
events = _table(
    "events",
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
    sa.Column("body", Bytes),
    # The other fields of an ``Event``.
    _required("details", AsciiJson),
    # Whether it is an entry of its key's journal. A timeout's firing is, and its request is not.
    _required("in_journal", sa.Boolean),
    # Set on a saga's last entry, which takes the others with it, and on one of no live saga.
    sa.Column("expires_at", UtcTime),
    # Set if ``sagas_retention`` applies to the row or to its payload. It counts from this time,
    # which moves on for as long as the row's timeout is pending.
    sa.Column("ages_from", UtcTime),
    # Set on a workflow's last entry: what remains of its steps.
    sa.Column("steps", Bytes),
    _index("events_key", "key", "in_journal", "seq"),
    _index("events_timeout", "timeout_id", having="timeout_id"),
    _index("events_at", "endpoint", "at", "seq", having="timeout_id"),
    _index("events_expires", "endpoint", "expires_at", having="expires_at"),
    _index("events_age", "endpoint", "ages_from", having="ages_from"),
)

calls = _table(
    "calls",
    sa.Column("id", Token(), primary_key=True),
    _required("saga_id", Token()),
    _required("status", Token(16)),
    _count("attempt"),
    _required("signature", Bytes),
    sa.Column("undo", Bytes),
    _required("meta", MetaJson(CallMeta)),
    _required("headers", JsonObject),
    sa.Column("result", Bytes),
    _count("position"),
    sa.Column("abandoned_at", UtcTime),
    sa.Column("saga_type", Name()),
    sa.Column("key", Name()),
    sa.Column("task", Name()),
    sa.Column("task_id", Name()),
    sa.Column("job_id", Token()),
    sa.Column("since", UtcTime),
    sa.Column("child", OptionalJson),
    _index("calls_status", "endpoint", "status", "id"),
    _index("calls_task", "task_id", having="task_id"),
    _index("calls_saga", "saga_id", "status", "position"),
    _index("calls_abandoned", "endpoint", "abandoned_at", having="abandoned_at"),
)

tasks = _table(
    "tasks",
    sa.Column("id", Token(64), primary_key=True),
    _required("kind", Token(16)),
    _required("state", Token(16)),
    _required("message_id", Name()),
    _required("type", Name()),
    sa.Column("destination", Name()),
    _required("body", Bytes),
    _required("headers", JsonObject),
    _required("meta", MetaJson(TaskMeta)),
    sa.Column("key", Name()),
    sa.Column("saga_type", Name()),
    sa.Column("saga_key", Name()),
    sa.Column("call_id", Token()),
    sa.Column("limit_name", Name()),
    _required("share", Name()),
    _count("limit_rank"),
    sa.Column("notice_for", Name()),
    sa.Column("holder_id", Token()),
    sa.Column("job_id", Token()),
    sa.Column("path", LongText),
    _required("since", UtcTime),
    _required("due_at", UtcTime),
    sa.Column("available_at", UtcTime),
    _count("refusals"),
    sa.Column("check_at", UtcTime),
    sa.Column("own_queue", Name()),
    _count("own_priority"),
    sa.Column("queue", Name()),
    _count("priority"),
    sa.Column("first_published_at", UtcTime),
    sa.Column("published_at", UtcTime),
    sa.Column("started_at", UtcTime),
    sa.Column("worker", Name()),
    sa.Column("token", Token()),
    sa.Column("held_until", UtcTime),
    sa.Column("progress", Bytes),
    _count("copies"),
    _count("deaths"),
    _count("failures"),
    _count("retries"),
    sa.Column("arguments", Bytes),
    sa.Column("not_before", UtcTime),
    _count("generation"),
    sa.Column("replacement", Bytes),
    sa.Column("result", Bytes),
    _required("is_cancelled", sa.Boolean),
    _required("is_in_doubt", sa.Boolean),
    sa.Column("error", LongText),
    sa.Column("cron", Name()),
    sa.Column("zone", Name()),
    sa.Column("occurs_at", UtcTime),
    sa.Column("paused_at", UtcTime),
    sa.Column("version", sa.Integer, nullable=False, server_default="1"),
    sa.Column("unique_key", Name()),
    _index("tasks_available", "endpoint", "available_at", "id", having="available_at"),
    _index("tasks_state", "endpoint", "state", "check_at"),
    _index("tasks_held", "endpoint", "held_until", having="held_until"),
    _index("tasks_queue", "endpoint", "state", "queue", "priority", "published_at", having="queue"),
    _index(
        "tasks_limit",
        *("limit_name", "endpoint", "state", "share", "limit_rank", "due_at", "id"),
        having="limit_name",
    ),
    _index("tasks_notice", "notice_for", "endpoint", having="notice_for"),
    _index("tasks_holder", "holder_id", "state", having="holder_id"),
    _index("tasks_key", "key", "endpoint", unique=True),
    _index("tasks_job", "job_id", "state", having="job_id"),
    _index("tasks_saga", "saga_key", having="saga_key"),
)

# Signs of life, which their workers renew: a row for each worker, and one for each handler that
# has been running for long.
workers = _table(
    "workers",
    _required("name", Name()),
    _required("serves", sa.Boolean),
    _required("seen_at", UtcTime),
    _required("alive_until", UtcTime),
    # Only in a worker's row: a JSON list.
    sa.Column("queues", LongText),
    # Only in a handler's row.
    sa.Column("message_seq", sa.BigInteger),
    sa.Column("token", Token()),
    sa.Column("message_id", Name()),
    sa.Column("type", Name()),
    sa.Column("worker", Name()),
    sa.Column("stack", LongText),
    sa.Column("since", UtcTime),
    sa.PrimaryKeyConstraint("endpoint", "name"),
)

# Small named values: the state of each limit and busy share, how far a lookup has been indexed,
# when a queue's task last ran without a lease, and erasures that the monitor has yet to confirm.
registers = _table(
    "registers",
    _required("kind", Token(16)),
    _required("name", Name()),
    _required("value", JsonObject),
    # Only for a limit's share: when its turn comes, and its order among those of that time.
    sa.Column("limit_name", Name()),
    sa.Column("turn_at", UtcTime),
    sa.Column("turn", sa.BigInteger),
    sa.PrimaryKeyConstraint("endpoint", "kind", "name"),
    _index("registers_turn", "limit_name", "endpoint", "turn_at", "turn", having="limit_name"),
)

# What is remembered of a message's id. A row of the kind "seen" makes a second message with that id
# a duplicate, and one of the kind "answer" is where an asker finds its reply, or a handle its run.
# They are separate rows because a handler locks the answer while it runs, and a repeated send must
# not wait for it. A row of the kind "unique" is for a task's key: see ``tasks.unique_keys``.
receipts = _table(
    "receipts",
    _required("message_id", Name()),
    _required("kind", Token(16)),
    _required("at", UtcTime),
    # Only in an answer.
    sa.Column("token", Token()),
    sa.Column("status", Token(16)),
    sa.Column("type", Name()),
    sa.Column("body", Bytes),
    sa.Column("saga_type", Name()),
    sa.Column("saga_key", Name()),
    sa.Column("saga_id", Token()),
    sa.PrimaryKeyConstraint("message_id", "kind", "endpoint"),
    _index("receipts_saga", "saga_key", having="saga_key"),
    _index("receipts_at", "endpoint", "kind", "at"),
)

lookups = _table(
    "lookups",
    _required("saga_type", Name()),
    _required("key", Name()),
    # A hash of the endpoint, the saga type, the field and the value.
    _required("entry", Token(32)),
    _required("field", Name()),
    _required("value", Name()),
    sa.PrimaryKeyConstraint("entry", "key"),
    _index("lookups_key", "key"),
)

# The older part of each workflow's record. The newest part is in its state.
pages = _table(
    "pages",
    _required("saga_id", Token()),
    _required("first", sa.Integer),
    _required("body", Bytes),
    sa.PrimaryKeyConstraint("saga_id", "first"),
)

# The messages that workflows have accepted and not yet taken.
mail = _table(
    "mail",
    _required("saga_type", Name()),
    _required("key", Name()),
    _required("position", sa.BigInteger),
    _required("message_id", Name()),
    _required("type", Name()),
    _required("body", Bytes),
    _required("headers", JsonObject),
    _required("meta", MetaJson(MessageMeta)),
    _required("ordered_at", UtcTime),
    sa.PrimaryKeyConstraint("key", "saga_type", "position", "endpoint"),
    _index("mail_type", "key", "type", "position"),
)

# Operators' changes to many things at once, and what each has still to change.
bulk = _table(
    "bulk",
    _required("id", Token()),
    _required("kind", Token(16)),
    _required("action", Token(16)),
    _required("details", JsonObject),
    _required("filters", JsonObject),
    _required("status", Token(16)),
    _required("total", sa.Integer),
    _required("changed", sa.Integer),
    _required("skipped", sa.Integer),
    sa.Column("actor", Name()),
    sa.Column("reason", LongText),
    sa.Column("stopped_by", Name()),
    _required("started_at", UtcTime),
    _required("updated_at", UtcTime),
    _required("ages_from", UtcTime),
    sa.PrimaryKeyConstraint("endpoint", "id"),
    _index("bulk_age", "endpoint", "ages_from"),
)

bulk_batches = _table(
    "bulk_batches",
    sa.Column("seq", Serial, primary_key=True),
    _required("bulk_id", Token()),
    _required("targets", LongText),
    _required("ages_from", UtcTime),
    _index("bulk_batches_next", "bulk_id", "seq"),
    _index("bulk_batches_age", "endpoint", "ages_from"),
)
