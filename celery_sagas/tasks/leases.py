"""The leases on rows of ``tasks``, and the search for tasks that the broker has lost."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.engine.canvas import Line
from celery_sagas.engine.rows import PLACED, STARTABLE, UNPLACED, Address, TaskRow
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.sql import LATER, MOMENT, MOST, NOW, Sweep, among, update_using, using
from celery_sagas.store.tables import tasks
from celery_sagas.tasks.statements import COLUMNS, HERE, as_tasks, is_in

_t = tasks.c
_RETRIES = sa.bindparam("tries", type_=sa.Integer)
_HOLDER = sa.bindparam("holder", type_=_t.worker.type)
_IS_RUNNING, _IS_STARTABLE = _t.state == "running", is_in(STARTABLE)
_IS_ITS_TURN = sa.or_(
    _t.not_before.is_(None), _t.not_before <= NOW, (_t.retries == _RETRIES) & (_t.retries > 0)
)
_TAKE = Sweep(
    update_using(tasks).values(
        state="running",
        worker=_HOLDER,
        token=sa.bindparam("claim"),
        held_until=LATER,
        started_at=NOW,
        available_at=None,
        progress=None,
        retries=sa.case((_t.retries < _RETRIES, _RETRIES), else_=_t.retries),
    ),
    using(sa.select(_t.id), tasks)
    .where(
        _t.id == sa.bindparam("row"),
        _t.generation == sa.bindparam("replaced", type_=sa.Integer),
        _t.path.is_not(None),
        sa.or_(
            _IS_RUNNING & (_t.token == sa.bindparam("claim")),
            (_t.is_cancelled == sa.false())
            & sa.or_(
                _IS_STARTABLE & _IS_ITS_TURN,
                # A retry is published before the run that asked for it has ended.
                (_IS_STARTABLE | _IS_RUNNING) & (_t.retries < _RETRIES),
            ),
        ),
    )
    .with_for_update(),
    _t.retries,
    _t.failures,
    _t.arguments,
)


def _extending(*conditions: Any, **values: Any) -> Sweep:
    found = sa.select(_t.id).where(among(_t.id, "ids"), *conditions)
    change = update_using(tasks).values(held_until=LATER, **values)
    return Sweep(change, using(found, tasks).with_for_update(skip_locked=True))


_RENEW = _extending(_IS_RUNNING, among(_t.token, "tokens"))
# It renews the lease too, because ``_RENEW`` passes over a row that it has locked.
_SET_PROGRESS = _extending(
    _IS_RUNNING,
    _t.token == sa.bindparam("claim"),
    progress=sa.bindparam("said", type_=_t.progress.type),
)
_HOLD = _extending(
    _IS_STARTABLE,
    worker=_HOLDER,
    state=sa.case((_t.state == "lost", "queued"), else_=_t.state),
)
_LET_GO = update_using(tasks).where(among(_t.id, "ids"), _IS_STARTABLE, _t.worker == _HOLDER)
_CANCELLED = using(sa.select(_t.is_cancelled, _t.state).where(_t.id == sa.bindparam("row")), tasks)
_OF_CALLS = using(
    sa.select(*COLUMNS).where(
        HERE,
        _t.saga_key == sa.bindparam("of_key"),
        _t.saga_type == sa.bindparam("of_type"),
        _t.kind == "task",
        _t.call_id.is_not(None),
        is_in((*UNPLACED, *PLACED)),
    ),
    tasks,
    "tasks_saga",
)
# No index has a task's id, so this reads every task that is on its way to a worker.
_STARTABLE = using(
    sa.select(_t.id, _t.job_id, _t.message_id).where(
        HERE, _IS_STARTABLE, is_in(("task", "member"), _t.kind), among(_t.message_id, "ids")
    ),
    tasks,
    "tasks_state",
)
_EXPIRED = using(
    sa.select(_t.id, _t.job_id)
    .where(HERE, _t.held_until <= MOMENT)
    .order_by(_t.held_until)
    .limit(MOST),
    tasks,
    "tasks_held",
)


def _by_queue(*columns: Any) -> sa.Select[Any]:
    found = HERE, _t.state == sa.bindparam("having"), _t.queue.is_not(None)
    return using(sa.select(*columns).where(*found), tasks, "tasks_queue")


_QUEUE, _PRIORITY = (
    sa.bindparam("name", type_=_t.queue.type),
    sa.bindparam("level", type_=sa.Integer),
)
_IN_LINE = _t.queue == _QUEUE, _t.priority == _PRIORITY
_ORDER = _t.queue, _t.priority, _t.published_at
_FIRST_LINE = _by_queue(*_ORDER).order_by(*_ORDER).limit(1)
_NEXT_PRIORITY = _FIRST_LINE.where(_t.queue == _QUEUE, _t.priority > _PRIORITY)
_NEXT_QUEUE = _FIRST_LINE.where(_t.queue > _QUEUE)
_NEWEST = (
    _by_queue(_t.first_published_at, _t.started_at, _t.path)
    .where(*_IN_LINE)
    .order_by(_t.published_at.desc())
    .limit(1)
)
_UNHELD = (
    _by_queue(_t.id)
    .where(*_IN_LINE, _t.published_at < MOMENT, _t.held_until.is_(None))
    .where(sa.or_(_t.state == "lost", _t.check_at.is_(None), _t.check_at <= NOW))
    .order_by(_t.published_at)
    .limit(MOST)
)


class LeaseRows(Part):
    def take(
        self, row_id: str, token: str, worker: str, retries: int, generation: int, wait: timedelta
    ) -> tuple[int, int, bytes | None] | None:
        """Return the row's retries, failures and arguments, or None if the task may not run."""
        given = {"row": row_id, "claim": token, "holder": worker, "tries": retries}
        taken = self._sql.sweep(_TAKE, replaced=generation, **given, **self._sql.after(wait))
        return next((tuple(row) for row in taken), None)

    def is_next(self, row_id: str, token: str, retries: int, generation: int) -> bool:
        """Return whether ``take`` would give this run the lease."""
        given = {"row": row_id, "claim": token, "tries": retries, "replaced": generation}
        return bool(list(self._sql.ask(_TAKE.find, **given)))

    def renew(self, tokens: Mapping[str, str], wait: timedelta) -> None:
        """Extend the leases of running tasks, which are given as each token's row."""
        if tokens:
            given = {"ids": sorted(tokens.values()), "tokens": list(tokens)}
            self._sql.sweep(_RENEW, **given, **self._sql.after(wait))

    def set_progress(self, row_id: str, token: str, stored: bytes, wait: timedelta) -> bool:
        given = {"ids": [row_id], "claim": token, "said": stored}
        return bool(list(self._sql.sweep(_SET_PROGRESS, **given, **self._sql.after(wait))))

    def hold(self, worker: str, ids: list[str], wait: timedelta) -> None:
        """Note that a worker has these tasks reserved."""
        if ids:
            self._sql.sweep(_HOLD, ids=ids, holder=worker, **self._sql.after(wait))

    def let_go(self, worker: str, ids: list[str]) -> None:
        if ids:
            self._sql.do(_LET_GO, ids=ids, holder=worker, held_until=None, worker=None)

    def is_cancelled(self, job_id: str) -> bool:
        found = self._sql.ask(_CANCELLED, row=job_id)
        return any(is_cancelled or state == "cancelled" for is_cancelled, state in found)

    def of_calls(self, address: Address) -> list[TaskRow]:
        """Find the unfinished jobs of the calls that were made under a saga's key."""
        return as_tasks(self._sql.ask(_OF_CALLS, of_type=address.saga_type, of_key=address.key))

    def startable(self, task_ids: list[str]) -> list[tuple[str, str]]:
        """Return the job's id and the task's, for those of the tasks that may start."""
        found = self._sql.ask(_STARTABLE, ids=task_ids)
        return [(job_id or id, task_id) for id, job_id, task_id in found]

    def expired(self, now: datetime, most: int) -> list[str]:
        """Find the jobs in which a lease or a reservation has run out."""
        found = self._sql.ask(_EXPIRED, moment=now, most=most)
        return sorted({job_id or id for id, job_id in found})

    def lines(self, state: str) -> Iterator[tuple[Line, datetime]]:
        """Yield each line that has jobs in the state, and when its oldest was published.

        It steps from line to line in the index, however many rows each has.
        """
        found = list(self._sql.ask(_FIRST_LINE, having=state))
        while found:
            [(queue, priority, oldest)] = found
            yield Line(queue, priority), oldest
            last = {"having": state, "name": queue, "level": priority}
            later = [self._sql.ask(each, **last) for each in (_NEXT_PRIORITY, _NEXT_QUEUE)]
            found = [row for rows in later for row in rows][:1]

    def delivered_until(self, line: Line) -> datetime | None:
        """Return a time after which a task joined the line that has since started."""
        found = {
            state: self._sql.ask(_NEWEST, having=state, name=line.queue, level=line.priority)
            for state in ("running", "done", "failed")
        }
        times = [
            published
            for state, rows in found.items()
            for published, started, path in rows
            # A failed canvas, or a task that was never published, may not have reached this line.
            if published and (state != "failed" or (started and path == ""))
        ]
        return max(times, default=None)

    def unheld(self, line: Line, state: str, before: datetime, most: int) -> list[str]:
        """Find the jobs that were published before then, and that no worker has reserved."""
        given = {"having": state, "name": line.queue, "level": line.priority}
        return [id for (id,) in self._sql.ask(_UNHELD, moment=before, most=most, **given)]
