"""Merging ``outbox``, ``jobs``, ``leases`` and ``schedules`` into ``tasks``."""

import json
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache
from hashlib import blake2b
from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import (
    AsciiJson,
    Bytes,
    JsonObject,
    LongText,
    Name,
    Token,
    UtcTime,
)
from celery_sagas.store.format_3.steps import (
    Size,
    create_index,
    create_table,
    pages,
    replace_tables,
    required,
    size_of,
    table_of,
    verify,
)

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
        required("id", Token(64)),
        *(required(name, Token(16)) for name in ("kind", "state")),
        *(required(name, Name()) for name in ("message_id", "type", "share")),
        required("body", Bytes),
        *(required(name, JsonObject) for name in ("headers", "meta")),
        *(required(name, UtcTime) for name in ("since", "due_at")),
        *(required(name, sa.Boolean) for name in ("is_cancelled", "is_in_doubt")),
        *(sa.Column(name, Name()) for name in names.split()),
        *(sa.Column(name, Token()) for name in ("call_id", "job_id", "token")),
        *(sa.Column(name, UtcTime) for name in times.split()),
        *(sa.Column(e, sa.Integer, nullable=False, server_default="0") for e in counts.split()),
        *(sa.Column(name, Bytes) for name in ("arguments", "replacement", "result", "progress")),
        *(sa.Column(name, LongText) for name in ("path", "error")),
    ]


@cache
def _blank_task() -> dict[str, Any]:
    values = {column.name: 0 if column.server_default else None for column in _task_columns()}
    flags = {"is_cancelled": False, "is_in_doubt": False}
    return values | flags | {"endpoint": None, "share": "", "path": ""}


def merge_into_tasks() -> None:
    create_table("tasks", ["id"], *_task_columns())
    create_index("tasks", "available", "endpoint", "available_at", "id", having="available_at")
    create_index("tasks", "state", "endpoint", "state", "check_at")
    create_index("tasks", "held", "endpoint", "held_until", having="held_until")
    in_line = "endpoint", "state", "queue", "priority", "published_at"
    create_index("tasks", "queue", *in_line, having="queue")
    in_limit = "limit_name", "endpoint", "state", "share", "due_at", "id"
    create_index("tasks", "limit", *in_limit, having="limit_name")
    create_index("tasks", "key", "key", "endpoint", unique=True)
    create_index("tasks", "job", "job_id", "state", having="job_id")
    create_index("tasks", "saga", "saga_key", having="saga_key")
    replace_tables(_MERGED, "tasks", _copy)


def _copy() -> None:
    tasks = table_of("tasks", endpoint=Token(), **{e.name: e.type for e in _task_columns()})
    _copy_jobs(tasks)
    merged = _copy_outbox(tasks)
    _copy_schedules(tasks)
    _find_causes(tasks)
    found = size_of("tasks", "body", where=sa.column("kind") != "member")
    copied = [size_of(name, "body") for name in ("jobs", "outbox", "schedules")]
    verify("tasks", found, copied, Size(len(merged), sum(merged)))


def _copy_jobs(tasks: sa.TableClause) -> None:
    jobs = table_of(
        "jobs",
        **_CONTENT | _OUTGOING | dict.fromkeys(("id", "status", "call_id"), Token()),
        limit_name=Name(),
        share=Name(),
        since=UtcTime(),
        deaths=sa.Integer(),
        barred=sa.Boolean(),
    )
    leases = table_of(
        "leases",
        **dict.fromkeys(("id", "job_id", "status", "token"), Token()),
        **dict.fromkeys(("held_until", "not_before"), UtcTime()),
        worker=Name(),
        retries=sa.Integer(),
        result=Bytes,
    )
    for page in pages(jobs.c.id, sa.true()):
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
            empty: dict[str, Any] = {"body": b"", "headers": {}, "deaths": 0}
            empty |= {"call_id": None, "limit_name": None}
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
    outbox = table_of(
        "outbox",
        **_CONTENT | _OUTGOING,
        seq=sa.BigInteger(),
        key=Name(),
        available_at=UtcTime(),
        attempts=sa.Integer(),
    )
    calls = table_of("calls", id=Token(), attempt=sa.Integer(), job_id=Token())
    merged = []
    for page in pages(outbox.c.seq, sa.true()):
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
    schedules = table_of("schedules", **_CONTENT | names, task_id=Token(), occurs_at=UtcTime())
    rule = {"kind": "cron", "state": "scheduled", "since": datetime.now(timezone.utc)}
    for page in pages(schedules.c.task_id, sa.true()):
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
    ids = table_of(
        "tasks", id=Token(), message_id=Name(), state=Token(), kind=Token(), saga_key=Name()
    )
    is_unfinished = ids.c.state.not_in(["done", "cancelled"]) & (ids.c.kind != "member")
    unowned = pages(ids.c.id, is_unfinished & ids.c.saga_key.is_(None))
    wanted = {name: row.id for page in unowned for row in page for name in (row.id, row.message_id)}
    names = dict.fromkeys(("saga_type", "key", "message_id"), Name())
    journal = table_of("journal", seq=sa.BigInteger(), details=AsciiJson(), **names)
    for entry in (e for page in (pages(journal.c.seq, sa.true()) if wanted else ()) for e in page):
        effects = entry.details.get("effects", ())
        for name in {entry.message_id, *(each.get("id") for each in effects)} & wanted.keys():
            saga = {"saga_type": entry.saga_type, "saga_key": entry.key}
            op.get_bind().execute(
                sa.update(tasks).where(tasks.c.id == wanted.pop(name)).values(saga)
            )
