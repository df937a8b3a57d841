"""Jobs, the leases on their tasks, and the workers that hold those."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import JobRow, LeaseRow, WorkerRow
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    LATER,
    MOMENT,
    MOST,
    NOW,
    Sweep,
    among,
    delete_using,
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import jobs, leases, workers

_j, _l, _w = jobs.c, leases.c, workers.c
_COLUMNS = columns_of(jobs, JobRow)
_THESE, _OF_JOBS = among(_j.id, "ids"), among(_l.job_id, "ids")
_GET = using(sa.select(*_COLUMNS).where(_THESE).order_by(_j.id), jobs)
_LOCK, _LOCK_FREE = _GET.with_for_update(), _GET.with_for_update(skip_locked=True)
_UPDATE = update_using(jobs).where(_THESE)
_OPEN = _UPDATE.where(_j.status != "finished")
_END = _OPEN.values(status="finished", due_at=NOW, body=b"", headers={}, meta={})
_END_IF_IDLE = _END.where(~sa.exists().where(_l.job_id == _j.id))
_DELETE = delete_using(jobs).where(_THESE)
_DELETE_LEASES = one_plan(delete_using(leases, "leases_job").where(_OF_JOBS))
_DELETE_UNUSED_LEASES = _DELETE_LEASES.where(_l.status != "running")


def _due(status: str) -> sa.Select[Any]:
    due = sa.select(_j.id).where(_j.endpoint == ENDPOINT, _j.status == status, _j.due_at <= MOMENT)
    return using(due.order_by(_j.due_at).limit(MOST), jobs, "jobs_due")


_TO_CHECK = _due("placed")
_STALE = [_due(status).with_for_update(skip_locked=True) for status in ("loose", "finished")]
_UNDELAY = Sweep(
    update_using(jobs).values(status="waiting"), _due("delayed").with_for_update(skip_locked=True)
)


def _in_limit(status: str, *columns: Any) -> sa.Select[Any]:
    found = _j.limit_name == sa.bindparam("name"), _j.endpoint == ENDPOINT, _j.status == status
    return using(sa.select(*columns).select_from(jobs).where(*found), jobs, "jobs_limit")


_ANY_WAITING = _in_limit("waiting", _j.id).order_by(_j.share, _j.due_at, _j.id).limit(1)
_FIRST = _in_limit("waiting", *_COLUMNS).order_by(_j.share, _j.due_at, _j.id).limit(1)
_FIRST = _FIRST.with_for_update(skip_locked=True)
_NEXT = _FIRST.where(_j.share > sa.bindparam("after"))
_PLACED = _in_limit("placed", _j.share, sa.func.count()).group_by(_j.share)
_UNSTARTED = _in_limit("placed", sa.func.count()).where(
    _j.kind == "task",
    ~sa.exists().where(_l.job_id == _j.id, sa.or_(_l.status != "free", _l.retries > 0)),
)

_LEASES = using(sa.select(*columns_of(leases, LeaseRow)).where(_OF_JOBS), leases, "leases_job")
_LOCK_LEASES = _LEASES.with_for_update()
_RETRIES = sa.bindparam("tries", type_=sa.Integer)
_HOLDER = sa.bindparam("holder", type_=_l.worker.type)
_MINE = _l.token == sa.bindparam("claim")
_TAKE = Sweep(
    update_using(leases).values(
        status="running",
        worker=_HOLDER,
        token=sa.bindparam("claim"),
        held_until=LATER,
        retries=sa.case((_l.retries < _RETRIES, _RETRIES), else_=_l.retries),
    ),
    using(sa.select(_l.id), leases)
    .where(_l.id == sa.bindparam("lease"), _l.status != "done", _l.status != "failed")
    .where(
        sa.or_(
            _MINE,
            # A retry is published before the run that asked for it has ended.
            _l.retries < _RETRIES,
            sa.and_(_l.status == "free", sa.or_(_l.retries == _RETRIES, _l.not_before <= NOW)),
        )
    )
    .with_for_update(),
    _l.retries,
)


def _extending(*conditions: Any) -> Sweep:
    found = sa.select(_l.id).where(among(_l.id, "ids"), *conditions)
    change = update_using(leases).values(held_until=LATER, worker=_HOLDER)
    return Sweep(change, using(found, leases).with_for_update(skip_locked=True))


_RENEW = _extending(_l.status == "running", _l.worker == _HOLDER)
_HOLD = _extending(_l.status == "free")
_UPDATE_LEASES = update_using(leases).where(among(_l.id, "ids"))
_LET_GO = _UPDATE_LEASES.where(_l.status == "free", _l.worker == _HOLDER)
_EXPIRED = (
    using(
        sa.select(_l.job_id).where(_l.endpoint == ENDPOINT, _l.held_until <= MOMENT),
        leases,
        "leases_until",
    )
    .order_by(_l.held_until)
    .limit(MOST)
)

_WORKERS = sa.select(*columns_of(workers, WorkerRow), _w.endpoint).order_by(_w.name)
_PRUNE_WORKERS = sa.delete(workers).where(_w.endpoint == ENDPOINT, _w.alive_until < MOMENT)


class Jobs(Part):
    """A job is locked before its leases, and after its saga."""

    def add(self, rows: Sequence[JobRow], their_leases: Sequence[LeaseRow]) -> None:
        self._sql.insert(jobs, rows, "replace", ("id",))
        self._sql.insert(leases, their_leases)

    def get(self, ids: Collection[str]) -> list[JobRow]:
        return rows_as(JobRow, self._sql.ask(_GET, ids=list(ids))) if ids else []

    def lock(self, ids: Collection[str], *, wait: bool = True) -> list[JobRow]:
        statement = _LOCK if wait else _LOCK_FREE
        return rows_as(JobRow, self._sql.ask(statement, ids=list(ids))) if ids else []

    def update(self, job_id: str, **values: Any) -> None:
        self._sql.do(_OPEN, ids=[job_id], **values)

    def end(self, ids: Collection[str]) -> None:
        """Leave only the mark by which later copies of the task know not to run."""
        if ids:
            self._sql.do(_END, ids=sorted(ids))
            self._sql.do(_DELETE_LEASES, ids=sorted(ids))

    def bar(self, ids: Collection[str]) -> None:
        """Let no more of their tasks start. Each keeps its place until none is running."""
        if ids:
            self._sql.do(_OPEN, ids=sorted(ids), barred=True)
            self._sql.do(_DELETE_UNUSED_LEASES, ids=sorted(ids))
            self._sql.do(_END_IF_IDLE, ids=sorted(ids))

    def needing_attention(self, now: datetime, most: int) -> set[str]:
        """Those with a lease that has run out, and those whose next check is due."""
        found = [self._sql.ask(each, moment=now, most=most) for each in (_EXPIRED, _TO_CHECK)]
        return {job_id for rows in found for (job_id,) in rows}

    def prune(self, before: datetime, most: int) -> bool:
        found = [self._sql.ask(each, moment=before, most=most) for each in _STALE]
        self._sql.do(_PRUNE_WORKERS, moment=before)
        if ids := [job_id for rows in found for (job_id,) in rows]:
            self._sql.do(_DELETE, ids=ids)
            self._sql.do(_DELETE_LEASES, ids=ids)
        return len(ids) >= most

    # Limits

    def undelay(self, now: datetime, most: int) -> None:
        self._sql.sweep(_UNDELAY, moment=now, most=most)

    def limits_with_waiting(self, names: Collection[str]) -> list[str]:
        found = {name: self._sql.ask(_ANY_WAITING, name=name) for name in names}
        return [name for name, rows in found.items() if list(rows)]

    def next_waiting(self, name: str, after: str | None) -> JobRow | None:
        """Lock the oldest job of the share that comes after that one, or of the first share."""
        rows = self._sql.ask(_FIRST if after is None else _NEXT, name=name, after=after)
        return next(iter(rows_as(JobRow, rows)), None)

    def placed(self, name: str) -> Rows:
        """Each share, with the number of places that it has."""
        return self._sql.ask(_PLACED, name=name)

    def unstarted(self, name: str) -> Rows:
        return self._sql.ask(_UNSTARTED, name=name)

    # Leases

    def leases(self, job_ids: Collection[str], *, lock: bool = False) -> list[LeaseRow]:
        statement = _LOCK_LEASES if lock else _LEASES
        return rows_as(LeaseRow, self._sql.ask(statement, ids=list(job_ids))) if job_ids else []

    def take(
        self, lease: str, token: str, worker: str, retries: int, wait: timedelta
    ) -> int | None:
        """Returns the number of retries to run the task with, or None if it may not run."""
        given = {"lease": lease, "claim": token, "holder": worker, "tries": retries}
        return next((n for (n,) in self._sql.sweep(_TAKE, **given, **self._sql.after(wait))), None)

    def extend(self, worker: str, running: list[str], held: list[str], wait: timedelta) -> None:
        for sweep, ids in ((_RENEW, running), (_HOLD, held)):
            if ids:
                self._sql.sweep(sweep, ids=ids, holder=worker, **self._sql.after(wait))

    def let_go(self, worker: str, held: list[str]) -> None:
        if held:
            self._sql.do(_LET_GO, ids=held, holder=worker, held_until=None)

    def release(self, ids: list[str], **values: Any) -> None:
        free = {"status": "free", "worker": None, "token": None, "held_until": None}
        if ids:
            self._sql.do(_UPDATE_LEASES, ids=ids, **free | values)

    # Workers

    def check_in(self, row: WorkerRow) -> None:
        self._sql.insert(workers, [row], "replace", ("endpoint", "name"))

    def workers(self, *, anywhere: bool = False) -> list[WorkerRow]:
        """Those seen within the retention: this endpoint's, or all that share the database."""
        rows = self._sql.ask(_WORKERS)
        return rows_as(WorkerRow, (r[:-1] for r in rows if anywhere or r[-1] == self._sql.endpoint))
