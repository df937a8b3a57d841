"""Storing, publishing and ending the rows of ``tasks``. ``tasks.leases`` has how they run."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.engine.canvas import Line
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.rows import ENDED, PLACED, UNPLACED, Address, TaskRow, TaskState
from celery_sagas.store.columns import JsonObject, UtcTime
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    LATER,
    MOMENT,
    MOST,
    NOW,
    Sweep,
    among,
    belongs_here,
    delete_using,
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import tasks

_t = tasks.c
_JSON = JsonObject()
# ``as_tasks`` parses the JSON, so that one damaged row cannot spoil the reading of many.
COLUMNS: list[Any] = [
    sa.type_coerce(each, sa.Text).label(each.name) if isinstance(each.type, JsonObject) else each
    for each in columns_of(tasks, TaskRow)
]
UNREADABLE = "Its stored headers or options are not valid JSON."
NOT_HELD = {"worker": None, "token": None, "held_until": None, "progress": None}
HERE = _t.endpoint == ENDPOINT


def is_in(states: Collection[str], column: Any = _t.state) -> sa.ColumnElement[bool]:
    """Like ``IN``, in the form that a statement with fixed text needs."""
    return sa.or_(*(column == each for each in states))


_THESE, _OF_JOBS = among(_t.id, "ids"), among(_t.job_id, "ids")
_IS_OPEN = sa.and_(*(_t.state != each for each in ENDED))
_GET = using(sa.select(*COLUMNS).where(_THESE).order_by(_t.id), tasks)
_LOCK, _LOCK_FREE = _GET.with_for_update(), _GET.with_for_update(skip_locked=True)
_UNDER_JOBS = using(sa.select(*COLUMNS).where(_OF_JOBS), tasks, "tasks_job")
_MEMBERS = one_plan(_UNDER_JOBS.where(_t.kind != "spare"))
_LOCK_SPARES = _UNDER_JOBS.where(_t.kind == "spare").with_for_update()
_LOCK_MEMBERS = _MEMBERS.with_for_update()
_ANY_MEMBER = using(sa.select(_t.id).where(_t.job_id == sa.bindparam("job")), tasks, "tasks_job")
_OPEN_MEMBER = _ANY_MEMBER.where(is_in(PLACED)).limit(1).with_for_update()
_UPDATE = update_using(tasks).where(_THESE, _IS_OPEN)
_UNPLACE = _UPDATE.values(notice_for=_t.limit_name)
_UPDATE_MEMBERS = update_using(tasks, "tasks_job").where(_OF_JOBS)
_REOPEN = update_using(tasks).where(_THESE).values(state="queued")
_END = _UPDATE.values(
    check_at=NOW,
    body=b"",
    headers={},
    meta=TaskMeta(),
    unique_key=None,
    # Its limit takes its own name and the share's from the row, once it has had this notice.
    notice_for=_t.limit_name,
    **dict.fromkeys(("key", "holder_id", "available_at", "arguments", "replacement", "error")),
    result=None,
    **NOT_HELD,
)
_DELETE = delete_using(tasks).where(_THESE)
_DELETE_UNPUBLISHED = _DELETE.where(_t.state == "running", _t.first_published_at.is_(None))
_DELETE_MEMBERS = one_plan(delete_using(tasks, "tasks_job").where(_OF_JOBS))

_CLAIM = Sweep(
    update_using(tasks).values(
        state="publishing",
        available_at=LATER,
        key=None,
        first_published_at=sa.func.coalesce(_t.first_published_at, NOW),
    ),
    one_plan(using(sa.select(_t.id), tasks, "tasks_available"))
    .where(HERE, _t.available_at <= NOW)
    .order_by(_t.available_at, _t.id)
    .limit(MOST)
    .with_for_update(skip_locked=True),
    *COLUMNS,
)
# A row is still its publisher's while it has the time that the claim gave it.
_CLAIMED = update_using(tasks).where(
    _THESE, _t.available_at == sa.bindparam("claimed", type_=UtcTime())
)
_CONFIRM = _CLAIMED.values(state="queued", available_at=None, published_at=NOW, refusals=0)
_CONFIRM_STARTED = (
    update_using(tasks).where(_THESE, _t.published_at.is_(None)).values(published_at=NOW)
)

_WITH_ID = using(
    sa.select(*COLUMNS).where(
        HERE, _t.saga_key == sa.bindparam("of_key"), _t.message_id == sa.bindparam("task_id")
    ),
    tasks,
    "tasks_saga",
)
_KEYED = using(sa.select(*COLUMNS).where(HERE, among(_t.key, "keys")), tasks, "tasks_key")
_LOCK_KEYED = _KEYED.with_for_update()


def _checked(state: str, *columns: Any) -> sa.Select[Any]:
    due = sa.select(*columns).where(HERE, _t.state == state, _t.check_at <= MOMENT)
    return using(due.order_by(_t.check_at).limit(MOST), tasks, "tasks_state")


_DUE = _checked("scheduled", _t.id)
_STALE = [_checked(state, _t.id).with_for_update(skip_locked=True) for state in ENDED]
# A call or a limit waits for any other lost task, which makes ``sagas status`` fail.
_LONG_LOST = _checked("lost", _t.id).where(_t.call_id.is_(None), _t.limit_name.is_(None))
# A called task, and one that waits for its next attempt, is listed as a call only.
IS_SCHEDULED = (
    HERE,
    _t.state == "scheduled",
    is_in(("task", "cron"), _t.kind),
    _t.call_id.is_(None),
    _t.first_published_at.is_(None),
)


IS_UNPLACED_START = sa.and_(
    _t.kind == "message", _t.call_id.is_(None), _t.limit_name.is_not(None), is_in(UNPLACED)
)
_UNPLACED_STARTS = using(
    sa.select(*COLUMNS)
    .where(_t.saga_key == sa.bindparam("of_key"), _t.saga_type == sa.bindparam("of_type"))
    .where(belongs_here(tasks), IS_UNPLACED_START)
    .order_by(_t.id),
    tasks,
    "tasks_saga",
)
_LOCK_UNPLACED_STARTS = _UNPLACED_STARTS.with_for_update()


def as_tasks(rows: Rows) -> list[TaskRow]:
    """Turn the result of selecting ``COLUMNS`` into rows."""
    found: list[Any] = rows_as(TaskRow, rows)
    read: Any = _JSON.process_result_value
    for row in found:
        try:
            row.headers, row.meta = read(row.headers, None), TaskMeta.load(read(row.meta, None))
        except (TypeError, ValueError):
            row.headers, row.meta, row.error = {}, TaskMeta(), UNREADABLE
    return found


class TaskRows(Part):
    """A job is locked before its members, and after its saga."""

    def add(self, rows: Sequence[TaskRow]) -> None:
        self._sql.insert(tasks, rows)

    def put(self, rows: Sequence[TaskRow]) -> None:
        """Insert rows, each in place of the locked one that has its id, if there is one."""
        self._sql.insert(tasks, rows, "replace", ("id",))

    def add_missing(self, rows: Sequence[TaskRow]) -> None:
        """Insert those that are not there yet."""
        self._sql.insert(tasks, rows, "lock", ("id",))

    def get(self, ids: Collection[str]) -> list[TaskRow]:
        return self._read(_GET, ids)

    def lock(self, ids: Collection[str], *, wait: bool = True) -> list[TaskRow]:
        return self._read(_LOCK if wait else _LOCK_FREE, ids)

    def members(self, job_ids: Collection[str]) -> list[TaskRow]:
        return self._read(_MEMBERS, job_ids)

    def lock_members(self, job_ids: Collection[str]) -> list[TaskRow]:
        return self._read(_LOCK_MEMBERS, job_ids)

    def lock_spares(self, job_ids: Collection[str]) -> list[TaskRow]:
        return self._read(_LOCK_SPARES, job_ids)

    def has_unfinished_member(self, job_id: str) -> bool:
        return bool(list(self._sql.ask(_OPEN_MEMBER, job=job_id)))

    def update(self, ids: Collection[str], /, **values: Any) -> None:
        """Change those that have not ended. A limit is given notice of those that are to wait."""
        if ids:
            statement = _UNPLACE if values.get("state") in UNPLACED else _UPDATE
            self._sql.do(statement, ids=sorted(ids), **values)

    def reopen(self, members: Collection[str]) -> None:
        """Let members that have finished run again."""
        if members:
            self._sql.do(_REOPEN, ids=sorted(members))

    def delete(self, ids: Collection[str]) -> None:
        """Delete rows that have no members."""
        if ids:
            self._sql.do(_DELETE, ids=sorted(ids))

    def discard(self, rows: Sequence[TaskRow]) -> None:
        """Delete jobs that have not been followed, with the spares of those that are unique."""
        self.delete([row.id for row in rows])
        if unique := sorted(row.id for row in rows if row.unique_key is not None):
            self._sql.do(_DELETE_MEMBERS, ids=unique)

    def end(self, jobs: Mapping[str, TaskState]) -> None:
        """Leave of each job only the mark by which later copies of its tasks know not to run."""
        for state in sorted(set(jobs.values())):
            ids = sorted(id for id in jobs if jobs[id] == state)
            self._sql.do(_END, ids=ids, state=state)
        if jobs:
            self._sql.do(_DELETE_MEMBERS, ids=sorted(jobs))

    def end_inline(self, ids: Collection[str]) -> None:
        """End jobs that succeeded inline. Unless its lease ran out, one has no copy to stop."""
        if ids:
            self._sql.do(_DELETE_UNPUBLISHED, ids=sorted(ids))
            self._sql.do(_END, ids=sorted(ids), state="done")

    def cancel(self, ids: Collection[str]) -> None:
        """Let no more of the jobs' tasks start. Each keeps its place until none is running."""
        rows = *self.lock(ids), *self.lock_members(ids)
        if running := {row.job_id or row.id for row in rows if row.state == "running"}:
            self.update(running, is_cancelled=True, available_at=None)
            self._sql.do(_UPDATE_MEMBERS, ids=sorted(running), is_cancelled=True)
        self.end({id: "cancelled" for id in ids if id not in running})

    def prune(self, before: datetime, most: int) -> bool:
        """Delete what ended before then."""
        found = [self._sql.ask(each, moment=before, most=most) for each in _STALE]
        if ids := [id for rows in found for (id,) in rows]:
            self.delete(ids)
            self._sql.do(_DELETE_MEMBERS, ids=ids)
        return len(ids) >= most

    def lost_since(self, before: datetime, most: int) -> list[str]:
        """Find the enqueued tasks without a limit that were lost before then."""
        return [id for (id,) in self._sql.ask(_LONG_LOST, moment=before, most=most)]

    # Publishing

    def claim(self, most: int, lease: timedelta) -> list[TaskRow]:
        """Lease the oldest due rows. They give up their keys: it is too late to move them."""
        rows = as_tasks(self._sql.sweep(_CLAIM, most=most, **self._sql.after(lease)))
        return sorted(rows, key=lambda row: (row.due_at, row.id))

    def update_claimed(self, rows: Sequence[TaskRow], **values: Any) -> None:
        """Change those rows of one claim that nobody has started or changed since."""
        if rows:
            ids = sorted(row.id for row in rows)
            self._sql.do(_CLAIMED, ids=ids, claimed=rows[0].available_at, **values)

    def confirm(self, rows: Sequence[TaskRow], line: Line) -> None:
        """Note that the broker has these rows of one claim. Some may have started already."""
        given = {"ids": sorted(row.id for row in rows), **line._asdict()}
        self._sql.do(_CONFIRM, claimed=rows[0].available_at, **given)
        self._sql.do(_CONFIRM_STARTED, **given)

    # Continuations

    def with_id(self, saga_key: str, task_id: str) -> list[TaskRow]:
        """Find the continuations of one start, whether or not they have run."""
        found = as_tasks(self._sql.ask(_WITH_ID, of_key=saga_key, task_id=task_id))
        return [row for row in found if row.kind == "task" and row.call_id is None]

    def conclude(self, rows: Sequence[TaskRow], conclusion: bytes, now: datetime) -> None:
        """Give continuations what they are to pass on, and make due those that were waiting."""
        self.update([row.id for row in rows], result=conclusion)
        waiting = [row.id for row in rows if row.state == "deferred"]
        self.update(waiting, state="publishing", since=now, due_at=now, available_at=now)

    # Schedules

    def lock_keyed(self, keys: Collection[str]) -> list[TaskRow]:
        return as_tasks(self._sql.ask(_LOCK_KEYED, keys=sorted(keys))) if keys else []

    def keyed(self, keys: Collection[str]) -> list[TaskRow]:
        return as_tasks(self._sql.ask(_KEYED, keys=sorted(keys)))

    def save_scheduled(self, row: TaskRow) -> None:
        """Store what a run or an operator changes in a locked, scheduled row."""
        times = "due_at", "available_at", "check_at", "occurs_at", "paused_at"
        names = "message_id", "state", "meta", "version", *times
        self.update([row.id], error=None, **{name: getattr(row, name) for name in names})

    def replace_keyed(self, rows: Mapping[str, TaskRow | None]) -> None:
        """Put each row in place of the one with its key. None only deletes that."""
        self._sql.insert(tasks, list(filter(None, rows.values())), "replace", ("key", "endpoint"))
        gone = self.lock_keyed([key for key, row in rows.items() if row is None])
        self.delete([row.id for row in gone])

    def due(self, now: datetime, most: int) -> list[str]:
        """Find the rules that have an occurrence, and tasks that are to wait for their limits."""
        return [id for (id,) in self._sql.ask(_DUE, moment=now, most=most)]

    # Limits

    def lock_unplaced_starts(self, saga: Address) -> list[TaskRow]:
        """Find the starts of a workflow's key that have yet to be given places."""
        rows = self._sql.ask(_LOCK_UNPLACED_STARTS, of_type=saga.saga_type, of_key=saga.key)
        return as_tasks(rows)

    def has_unplaced_start(self, saga: Address) -> bool:
        return any(self._sql.ask(_UNPLACED_STARTS, of_type=saga.saga_type, of_key=saga.key))

    def _read(self, statement: sa.Executable, ids: Collection[str]) -> list[TaskRow]:
        return as_tasks(self._sql.ask(statement, ids=list(ids))) if ids else []
