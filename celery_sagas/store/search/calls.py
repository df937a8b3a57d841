"""Finding calls, and the tasks that no saga called."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import PLACED, UNPLACED, CallRow, TaskRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import calls, messages, tasks
from celery_sagas.store.tasks import COLUMNS, as_tasks

_c, _j, _members = calls.c, tasks.c, tasks.alias("members").c
_JOINED = calls.outerjoin(tasks, _j.id == _c.job_id)
_OF_JOB = sa.case(
    *((_j.state == state, state) for state in (*UNPLACED, "running")),
    (sa.exists().where(_members.job_id == _j.id, _members.state == "running"), "running"),
    (_j.state == "lost", "lost"),
    else_="queued",
)
# Its saga still waits, because the handler of its outcome has failed.
_IS_UNTOLD = sa.exists().where(
    messages.c.message_id == sa.func.coalesce(_c.task_id, sa.type_coerce(_c.id, _c.task_id.type)),
    messages.c.failed_at.is_not(None),
    messages.c.kind == "outcome",
    messages.c.saga_id == _c.saga_id,
)
_STORED = {
    "parked": "failed",
    "silent": "given_up",
    "succeeded": "succeeded",
    "undoing": "undoing",
    "undo_parked": "undo_failed",
}
_OF_CALL = sa.case(
    *((_c.status == stored, shown) for stored, shown in _STORED.items()),
    (_IS_UNTOLD, "failed"),
    (_c.child.is_not(None), "running"),
    else_=_OF_JOB,
)
_UNFINISHED = _j.endpoint == ENDPOINT, _j.state.in_((*UNPLACED, *PLACED))
_PLAIN = (*_UNFINISHED, _j.kind == "task", _j.call_id.is_(None))
_UNSETTLED = ("running", "parked", "undoing", "undo_parked")


@dataclass
class CallQuery:
    id: str | None = None
    saga_types: Collection[str] = ()
    keys: Collection[str] = ()
    # With none, all that a saga or a limit still waits for.
    statuses: Collection[str] = ()
    before: datetime | None = None
    after: str | None = None
    saga_id: str | None = None


class CallSearch(Part):
    """In the order of their ids, which is that in which they were made."""

    def calls(self, query: CallQuery, limit: int | None) -> list[tuple[CallRow, str]]:
        """Each with its status as operators see it."""
        select = sa.select(*columns_of(calls, CallRow), _OF_CALL).select_from(_JOINED)
        select = select.where(_c.endpoint == ENDPOINT)
        if query.id is not None:
            select = select.where(_c.id == query.id)
        elif query.statuses:
            stored = {v: k for k, v in _STORED.items()}
            kinds = {stored.get(each, "running") for each in query.statuses}
            kinds |= {"running"} if "failed" in query.statuses else set()
            select = select.where(_c.status.in_(kinds), _OF_CALL.in_(query.statuses))
        else:
            select = select.where(_c.status.in_(_UNSETTLED))
        for name, wanted in (("saga_type", query.saga_types), ("key", query.keys)):
            select = select.where(_c[name].in_(wanted)) if wanted else select
        if query.saga_id:
            select = select.where(_c.saga_id == query.saga_id)
        if query.before:
            select = select.where(_c.since <= query.before)
        return self._page(partial(rows_as, CallRow), select, _c.id, query, limit)

    def plain(self, query: CallQuery, limit: int | None) -> list[tuple[TaskRow, str]]:
        """Find the tasks that were enqueued or scheduled."""
        if query.saga_types or query.keys or query.saga_id:
            return []
        select = sa.select(*COLUMNS, _OF_JOB).where(*_PLAIN)
        if query.id is not None:
            select = select.where(_j.id == query.id)
        if query.statuses:
            select = select.where(_OF_JOB.in_(query.statuses))
        if query.before:
            select = select.where(_j.since <= query.before)
        return self._page(as_tasks, select, _j.id, query, limit)

    def plain_id(self, task_id: str) -> str | None:
        """Find a job that no saga called by the id of its task, which may be the caller's own."""
        select = sa.select(_j.id).where(*_PLAIN, _j.message_id == task_id).order_by(_j.id)
        found: str | None = self._sql.execute(select.limit(1)).scalar()
        return found

    def lost_queues(self, before: datetime) -> list[tuple[str, int, int]]:
        """Count each queue's lost tasks that were published before then.

        The second count is of those that a saga or a limit waits for.
        """
        awaited = sa.case((_j.call_id.is_(None) & _j.limit_name.is_(None), None), else_=1)
        select = sa.select(_j.queue, sa.func.count(), sa.func.count(awaited)).where(
            _j.endpoint == ENDPOINT, _j.state == "lost", _j.published_at < before
        )
        return [tuple(r) for r in self._sql.execute(select.group_by(_j.queue).order_by(_j.queue))]

    def set_aside(self, most: int) -> list[TaskRow]:
        """Find rows that a background loop could not process."""
        select = sa.select(*COLUMNS).where(*_UNFINISHED, _j.error.is_not(None)).order_by(_j.id)
        return as_tasks(self._sql.execute(select.limit(most)))

    def tallies(self) -> dict[str, tuple[int, datetime]]:
        """For each status of unsettled calls: how many, and since when the oldest has been so."""
        of_calls = (
            sa.select(_OF_CALL.label("status"), _c.since)
            .select_from(_JOINED)
            .where(_c.endpoint == ENDPOINT, _c.status.in_(_UNSETTLED))
        )
        rows = sa.union_all(of_calls, sa.select(_OF_JOB, _j.since).where(*_PLAIN)).subquery()
        totals = sa.select(rows.c.status, sa.func.count(), sa.func.min(rows.c.since))
        found = self._sql.execute(totals.group_by(rows.c.status))
        return {status: (count, since) for status, count, since in found}

    def waiting_by_limit(self) -> list[tuple[str, int]]:
        waiting = sa.select(_j.limit_name, sa.func.count()).where(
            _j.endpoint == ENDPOINT, _j.state.in_(UNPLACED), _j.limit_name.is_not(None)
        )
        found = self._sql.execute(waiting.group_by(_j.limit_name).order_by(_j.limit_name))
        return [(name, count) for name, count in found]

    def _page(
        self, read: Any, select: sa.Select[Any], id: Any, query: CallQuery, limit: int | None
    ) -> list[Any]:
        select = select if query.after is None else select.where(id > query.after)
        found = self._sql.execute(select.order_by(id).limit(limit)).all()
        return list(zip(read(r[:-1] for r in found), (r[-1] for r in found), strict=True))
