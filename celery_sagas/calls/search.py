"""The statements that find calls, and the tasks that no saga called."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.times import duration
from celery_sagas.calls.calling import deadline_id
from celery_sagas.calls.models import CallFilter
from celery_sagas.engine.rows import PLACED, UNPLACED, CallRow, StoredMessage, TaskRow
from celery_sagas.limits.search import HAS_RUNNING_MEMBER
from celery_sagas.operations import paging
from celery_sagas.operations.names import Names, exact, ids
from celery_sagas.operations.times import Shift, parse_duration
from celery_sagas.store.dialects.base import Part, Sql, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import calls, messages, tasks
from celery_sagas.tasks.statements import COLUMNS, as_tasks

_c, _j = calls.c, tasks.c
_JOINED = calls.outerjoin(tasks, _j.id == _c.job_id)
_OF_JOB = sa.case(
    *((_j.state == state, state) for state in (*UNPLACED, "running")),
    (HAS_RUNNING_MEMBER, "running"),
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
    "given_up": "given_up",
    "succeeded": "succeeded",
    "undoing": "undoing",
    "undo_parked": "undo_failed",
}
_META = sa.type_coerce(_c.meta, sa.Text)
_HAS_FAILED = _META.contains('"error": ') & ~_META.contains('"unknown": true')
_OF_CALL = sa.case(
    ((_c.status == "given_up") & _HAS_FAILED, "failure_handled"),
    *((_c.status == stored, shown) for stored, shown in _STORED.items()),
    (_IS_UNTOLD.where(messages.c.type == "TaskSucceeded"), "succeeded"),
    (_IS_UNTOLD, "failed"),
    (_c.child.is_not(None), "running"),
    else_=_OF_JOB,
)
_UNFINISHED = _j.endpoint == ENDPOINT, _j.state.in_((*UNPLACED, *PLACED))
_PLAIN = (*_UNFINISHED, _j.kind == "task", _j.call_id.is_(None))
_UNSETTLED = ("running", "parked", "undoing", "undo_parked")
_AT_ONCE = 500


class CallSearch:
    """The calls that match a filter, in the order of their ids, in which they were made.

    Given ``among``, it finds those ids whatever their status. With ``is_previewed``, it leaves out
    those that were made, started, lost or failed after ``now``.
    """

    def __init__(
        self,
        names: Names,
        where: CallFilter,
        now: datetime,
        among: Sequence[str] | None = None,
        *,
        is_previewed: bool = False,
    ) -> None:
        of_sagas = paging.matching(
            (_c.saga_type, names.sagas(where.saga)),
            (_c.key, names.keys(where.saga, where.key)),
            (_c.saga_id, ids(where.saga_id)),
        )
        called = [_c.endpoint == ENDPOINT, *of_sagas]
        plain = [*_PLAIN]
        if task := exact("A task's name", where.task):
            called.append(_c.task.in_(task))
            plain.append(_j.type.in_(task))
        if is_previewed:
            moved = sa.case((_j.state == "lost", _j.check_at), else_=_j.started_at)
            is_as_it_was = moved.is_(None) | (moved <= now)
            called += [_c.since <= now, is_as_it_was, ~_IS_UNTOLD.where(messages.c.failed_at > now)]
            plain += [_j.since <= now, is_as_it_was]
        if among is not None:
            called.append(_c.id.in_(among))
            plain.append(_j.id.in_(among))
        elif status := where.status:
            stored = [name for name, shown in _STORED.items() if shown == status]
            stored += ["given_up"] if status == "failure_handled" else []
            stored += ["running"] if status in ("failed", "succeeded") or not stored else []
            called += [_c.status.in_(stored), _OF_CALL.in_([status])]
            plain.append(_OF_JOB.in_([status]))
        else:
            called.append(_c.status.in_(_UNSETTLED))
        if (age := where.older_than) is not None and age != "":
            age = abs(parse_duration(age)) if isinstance(age, str) else duration(age, "older_than")
            latest = Shift(-age).applied_to(now)
            called.append(_c.since <= latest)
            plain.append(_j.since <= latest)
        if where.unique is not None:
            called.append(sa.false())
            plain.append(_j.unique_key == where.unique)
        self._called, self._plain = called, None if of_sagas else plain

    def calls(self, sql: Sql, after: str | None, limit: int | None) -> list[tuple[CallRow, str]]:
        """Read the sagas' calls, each with its status as operators see it."""
        select = sa.select(*columns_of(calls, CallRow), _OF_CALL).select_from(_JOINED)
        return _page(
            sql, partial(rows_as, CallRow), select.where(*self._called), _c.id, after, limit
        )

    def plain(self, sql: Sql, after: str | None, limit: int | None) -> list[tuple[TaskRow, str]]:
        """Read the tasks that were enqueued or scheduled, in the same way."""
        if self._plain is None:
            return []
        select = sa.select(*COLUMNS, _OF_JOB).where(*self._plain)
        return _page(sql, as_tasks, select, _j.id, after, limit)


def _page(
    sql: Sql, read: Any, select: sa.Select[Any], id: Any, after: str | None, limit: int | None
) -> list[Any]:
    select = select if after is None else select.where(id > after)
    found = sql.execute(select.order_by(id).limit(limit)).all()
    return list(zip(read(r[:-1] for r in found), (r[-1] for r in found), strict=True))


def outcomes_of(sql: Sql, called: Sequence[CallRow], now: datetime) -> dict[str, StoredMessage]:
    """Find the first outcome of each call that its saga has yet to handle, failed or not.

    A deadline is one once it has passed.
    """
    m, found = messages.c, dict[str, StoredMessage]()
    for start in range(0, len(called), _AT_ONCE):
        some = called[start : start + _AT_ONCE]
        # An outcome's message has its task's id.
        named = [id for e in some for id in (e.task_id or e.id, deadline_id(e))]
        select = sa.select(*columns_of(messages, StoredMessage)).where(
            belongs_here(messages),
            m.key.in_({each.key for each in some}),
            m.message_id.in_(named),
            m.kind == "outcome",
        )
        attempts = {(each.id, each.attempt) for each in some}
        for row in rows_as(StoredMessage, sql.execute(select.order_by(m.ordered_at, m.seq))):
            outcome = row.meta.outcome
            if outcome and (outcome.call, outcome.attempt) in attempts:
                is_to_come = outcome.is_deadline and row.ordered_at > now and not row.failed_at
                earlier = found.get(outcome.call)
                if not is_to_come and (earlier is None or earlier.failed_at):
                    found[outcome.call] = row
    return found


def plain_id(sql: Sql, task_id: str) -> str | None:
    """Find a job that no saga called by the id of its task, which may be the caller's own."""
    select = sa.select(_j.id).where(*_PLAIN, _j.message_id == task_id).order_by(_j.id)
    found: str | None = sql.execute(select.limit(1)).scalar()
    return found


class CallCensus(Part):
    """Totals for ``sagas status`` and ``sagas check``."""

    def lost_queues(self, before: datetime) -> list[tuple[str, int, int]]:
        """Count each queue's lost tasks that were published before then.

        The second count is of those that a saga, a limit or a unique key waits for.
        """
        is_alone = _j.call_id.is_(None) & _j.limit_name.is_(None) & _j.unique_key.is_(None)
        awaited = sa.case((is_alone, None), else_=1)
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
