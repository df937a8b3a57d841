"""Change the tables to format 3. Workers and senders must be stopped first.

MySQL commits each change to a table, so every step allows for a run that was interrupted.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache
from hashlib import blake2b
from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import AsciiJson, Bytes, JsonObject, LongText, Name, Token, UtcTime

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
    _merge_into_tasks()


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


# Tasks

_MERGED = ("leases", "jobs", "schedules", "outbox")
_CONTENT = {
    "endpoint": Token(),
    "type": Name(),
    "body": Bytes,
    "headers": JsonObject(),
    "due_at": UtcTime(),
}
_OUTGOING = {"message_id": Name(), "kind": Token(), "destination": Name(), "meta": JsonObject()}


def _task_columns() -> list[sa.Column[Any]]:
    names = "destination key saga_type saga_key limit_name own_queue queue worker cron zone"
    times = "available_at check_at first_published_at published_at started_at held_until"
    times += " not_before occurs_at"
    counts = "refusals own_priority priority copies deaths failures retries generation"
    return [
        _required("id", Token(64)),
        *(_required(name, Token(16)) for name in ("kind", "state")),
        *(_required(name, Name()) for name in ("message_id", "type", "share")),
        _required("body", Bytes),
        *(_required(name, JsonObject) for name in ("headers", "meta")),
        *(_required(name, UtcTime) for name in ("since", "due_at")),
        *(_required(name, sa.Boolean) for name in ("is_cancelled", "is_in_doubt")),
        *(sa.Column(name, Name()) for name in names.split()),
        *(sa.Column(name, Token()) for name in ("call_id", "job_id", "token")),
        *(sa.Column(name, UtcTime) for name in times.split()),
        *(sa.Column(e, sa.Integer, nullable=False, server_default="0") for e in counts.split()),
        *(sa.Column(name, Bytes) for name in ("arguments", "replacement", "result")),
        *(sa.Column(name, LongText) for name in ("path", "error")),
    ]


@cache
def _blank_task() -> dict[str, Any]:
    values = {column.name: 0 if column.server_default else None for column in _task_columns()}
    flags = {"is_cancelled": False, "is_in_doubt": False}
    return values | flags | {"endpoint": None, "share": "", "path": ""}


def _merge_into_tasks() -> None:
    _create("tasks", ["id"], *_task_columns())
    _index("tasks", "available", "endpoint", "available_at", "id", having="available_at")
    _index("tasks", "state", "endpoint", "state", "check_at")
    _index("tasks", "held", "endpoint", "held_until", having="held_until")
    in_line = "endpoint", "state", "queue", "priority", "published_at"
    _index("tasks", "queue", *in_line, having="queue")
    in_limit = "limit_name", "endpoint", "state", "share", "due_at", "id"
    _index("tasks", "limit", *in_limit, having="limit_name")
    _index("tasks", "key", "key", "endpoint", unique=True)
    _index("tasks", "job", "job_id", "state", having="job_id")
    _index("tasks", "saga", "saga_key", having="saga_key")
    left = [name for name in _MERGED if sa.inspect(op.get_bind()).has_table(_PREFIX + name)]
    # If one of them has been dropped, an earlier run had copied and verified them all.
    if len(left) == len(_MERGED):
        tasks = _table("tasks", endpoint=Token(), **{e.name: e.type for e in _task_columns()})
        op.get_bind().execute(sa.delete(tasks))
        _copy_jobs(tasks)
        merged = _copy_outbox(tasks)
        _copy_schedules(tasks)
        _find_causes(tasks)
        _verify_tasks(merged)
    for name in left:
        op.drop_table(_PREFIX + name)


def _copy_jobs(tasks: sa.TableClause) -> None:
    jobs = _table(
        "jobs",
        **_CONTENT | _OUTGOING | dict.fromkeys(("id", "status", "call_id"), Token()),
        limit_name=Name(),
        share=Name(),
        since=UtcTime(),
        deaths=sa.Integer(),
        barred=sa.Boolean(),
    )
    leases = _table(
        "leases",
        **dict.fromkeys(("id", "job_id", "status", "token"), Token()),
        **dict.fromkeys(("held_until", "not_before"), UtcTime()),
        worker=Name(),
        retries=sa.Integer(),
        result=Bytes,
    )
    for page in _pages(jobs.c.id, sa.true()):
        theirs = sa.select(leases).where(leases.c.job_id.in_([job.id for job in page]))
        by_id = {lease.id: lease for lease in op.get_bind().execute(theirs)}
        op.get_bind().execute(
            sa.insert(tasks), [row for job in page for row in _of_job(job, by_id)]
        )


def _of_job(job: Any, leases: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the job's row, which takes its last task's lease, and a member for each other."""
    meta = {name: value for name, value in job.meta.get("row", {}).items() if name != "job"}
    root = _new_task(job, meta) | {"is_cancelled": job.barred}
    if job.status == "finished":
        state = "cancelled" if job.barred else "done"
        return [root | {"state": state, "check_at": job.due_at, "limit_name": None}]
    if job.status == "delayed":
        return [root | {"state": "scheduled", "check_at": job.due_at}]
    if job.status == "waiting" or job.kind != "task":
        return [root | {"state": "waiting" if job.status == "waiting" else "queued"}]
    steps, queues, forks = job.meta["steps"], job.meta["queues"], b'"forks"' in job.body
    root |= {
        "state": "queued",
        "queue": queues[0],
        "due_at": job.since,
        "is_in_doubt": job.deaths > 0,
    }
    root |= {"first_published_at": job.since, "published_at": datetime.now(timezone.utc)}
    members = []
    for at, task_id in enumerate(steps):
        digest = blake2b(task_id.encode("utf-8", "surrogatepass"), digest_size=12).hexdigest()
        is_last, lease = task_id == job.message_id, leases.get(f"{job.id}.{digest}")
        values = _of_lease(lease, job.since) if lease else {}
        if len(steps) > 1:
            # Which task goes to which queue was not stored. Together they cover all the queues.
            values["own_queue"] = queues[at % len(queues)]
            values["path"] = ("s1." if is_last else f"s0.p{at}.") if forks else f"s{at}."
        if is_last:
            root |= values | {"state": "running" if values.get("state") == "running" else "queued"}
        elif lease:
            names = {"id": lease.id, "job_id": job.id, "message_id": task_id, "kind": "member"}
            empty = {"body": b"", "headers": {}, "call_id": None, "limit_name": None, "deaths": 0}
            members.append(
                _new_task(job, {}) | names | empty | values | {"is_cancelled": job.barred}
            )
    root["is_in_doubt"] |= any(member["state"] == "done" for member in members)
    if any(member["state"] == "failed" for member in members):
        root["path"] = None
    return [root, *members]


def _of_lease(lease: Any, since: datetime) -> dict[str, Any]:
    kept = "worker", "token", "held_until", "retries", "not_before", "result"
    return {name: lease._mapping[name] for name in kept} | {
        "state": "queued" if lease.status == "free" else lease.status,
        "started_at": since if lease.status != "free" or lease.retries else None,
    }


def _copy_outbox(tasks: sa.TableClause) -> list[int]:
    """Return the sizes of the rows that were only the publication of a job."""
    outbox = _table(
        "outbox",
        **_CONTENT | _OUTGOING,
        seq=sa.BigInteger(),
        key=Name(),
        available_at=UtcTime(),
        attempts=sa.Integer(),
    )
    calls = _table("calls", id=Token(), attempt=sa.Integer(), job_id=Token())
    merged = []
    for page in _pages(outbox.c.seq, sa.true()):
        new = []
        for row in page:
            times = {
                "available_at": row.available_at,
                "due_at": row.due_at,
                "refusals": row.attempts,
            }
            # Its two times differ once a worker has begun to publish it.
            state = "scheduled" if row.available_at == row.due_at else "publishing"
            address = row.meta.get("report_to") or row.meta.get("parent") or row.meta
            if _publish_job(tasks, address.get("job"), state, times):
                merged.append(len(row.body))
                continue
            clock = f"{int(row.due_at.timestamp() * 1000):012x}"
            id = f"{clock[:8]}-{clock[8:]}-7000-8000-{row.seq:012x}"
            since = min(row.due_at, datetime.now(timezone.utc))
            new.append(
                _new_task(row, row.meta) | times | {"id": id, "state": state, "since": since}
            )
            if "report_to" in row.meta:
                # A call of format 1, which had no job.
                new[-1]["call_id"] = address["call"]
                this = calls.c.id == address["call"], calls.c.attempt == address["attempt"]
                op.get_bind().execute(sa.update(calls).where(*this).values(job_id=id))
        if new:
            op.get_bind().execute(sa.insert(tasks), new)
    return merged


def _publish_job(
    tasks: sa.TableClause, job_id: str | None, state: str, times: dict[str, Any]
) -> bool:
    """Have the job published, unless a copy of it has started. Returns whether it exists."""
    this = tasks.c.id == job_id
    if job_id is None or not (job := op.get_bind().execute(sa.select(tasks).where(this)).first()):
        return False
    if job.state == "queued" and not job.is_cancelled:
        is_new = not (job.limit_name or job.started_at or job.is_in_doubt)
        values = times | {"state": state if is_new else "publishing"}
        op.get_bind().execute(sa.update(tasks).where(this).values(values))
    return True


def _copy_schedules(tasks: sa.TableClause) -> None:
    names = dict.fromkeys(("key", "cron", "zone"), Name())
    schedules = _table("schedules", **_CONTENT | names, task_id=Token(), occurs_at=UtcTime())
    rule = {"kind": "cron", "state": "scheduled", "since": datetime.now(timezone.utc)}
    for page in _pages(schedules.c.task_id, sa.true()):
        rows = [
            _new_task(e, {})
            | rule
            | {"id": e.task_id, "message_id": e.task_id, "check_at": e.due_at}
            for e in page
        ]
        op.get_bind().execute(sa.insert(tasks), rows)


def _new_task(old: Any, meta: dict[str, Any]) -> dict[str, Any]:
    """Return a row with the old one's columns of the same names, and the saga that it names."""
    saga = meta.get("report_to") or meta.get("reply_to") or {}
    if getattr(old, "kind", None) == "raw":
        with suppress(ValueError, TypeError, KeyError):
            report = json.loads(old.body)
            saga = {"saga_type": report["SagaType"], "key": report["CorrelationPropertyValue"]}
    same = {name: value for name, value in old._mapping.items() if name in _blank_task()}
    return (
        _blank_task()
        | same
        | {"meta": meta, "saga_type": saga.get("saga_type"), "saga_key": saga.get("key")}
    )


def _find_causes(tasks: sa.TableClause) -> None:
    """Only the journal knew which saga had enqueued a task."""
    ids = _table(
        "tasks", id=Token(), message_id=Name(), state=Token(), kind=Token(), saga_key=Name()
    )
    is_unfinished = ids.c.state.not_in(["done", "cancelled"]) & (ids.c.kind != "member")
    pages = _pages(ids.c.id, is_unfinished & ids.c.saga_key.is_(None))
    wanted = {name: row.id for page in pages for row in page for name in (row.id, row.message_id)}
    names = dict.fromkeys(("saga_type", "key", "message_id"), Name())
    journal = _table("journal", seq=sa.BigInteger(), details=AsciiJson(), **names)
    for entry in (e for page in (_pages(journal.c.seq, sa.true()) if wanted else ()) for e in page):
        effects = entry.details.get("effects", ())
        for name in {entry.message_id, *(each.get("id") for each in effects)} & wanted.keys():
            saga = {"saga_type": entry.saga_type, "saga_key": entry.key}
            op.get_bind().execute(
                sa.update(tasks).where(tasks.c.id == wanted.pop(name)).values(saga)
            )


def _verify_tasks(merged: list[int]) -> None:
    def size(name: str, *conditions: Any) -> tuple[int, int]:
        table = _table(name, body=Bytes)
        totals = sa.select(sa.func.count(), sa.func.sum(sa.func.length(table.c.body)))
        count, length = op.get_bind().execute(totals.where(*conditions)).one()
        return count, int(length or 0)

    counts, lengths = zip(*map(size, ("jobs", "outbox", "schedules")), strict=True)
    expected = sum(counts) - len(merged), sum(lengths) - sum(merged)
    if (found := size("tasks", sa.column("kind") != "member")) != expected:
        raise RuntimeError(
            f"{_PREFIX}tasks has {found[0]} rows with {found[1]} bytes, where the old tables have "
            f"{expected[0]} with {expected[1]}. Nothing was dropped. Stop every worker and "
            "sender, and migrate again."
        )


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


def _index(
    table: str, name: str, *columns: str, having: str | None = None, unique: bool = False
) -> None:
    table, name = _PREFIX + table, f"{_PREFIX}{table}_{name}"
    where = None if having is None else sa.column(having).is_not(None)
    if name not in {each["name"] for each in sa.inspect(op.get_bind()).get_indexes(table)}:
        op.create_index(
            name, table, columns, unique=unique, postgresql_where=where, sqlite_where=where
        )
