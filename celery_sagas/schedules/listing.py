"""``sagas.schedules``: seeing and changing the tasks that wait in the database for their time."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from celery_sagas.api import times
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound
from celery_sagas.api.events import Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.timeouts import OVERDUE_AFTER
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import WakeOutbox
from celery_sagas.engine.rows import Cause, TaskRow, but
from celery_sagas.events.models import EventView, event_of
from celery_sagas.events.search import EventQuery, EventSearch
from celery_sagas.operations import names, paging
from celery_sagas.operations.base import ForOperator, Listing
from celery_sagas.operations.paging import Page
from celery_sagas.operations.times import Shift
from celery_sagas.schedules import rules
from celery_sagas.schedules.arguments import calls_in
from celery_sagas.schedules.models import ScheduledTask, ScheduleFilter
from celery_sagas.store.store import Store
from celery_sagas.store.tables import tasks
from celery_sagas.tasks.statements import COLUMNS, IS_SCHEDULED, TaskRows, as_tasks

_T = TypeVar("_T")
_CHANGES = ["rescheduled", "ran once more", "skipped", "paused", "resumed", "cancelled"]


class ScheduleList(Listing):
    """Lists and changes scheduled tasks. You get it as ``sagas.schedules``.

    As ``id``, pass the task's key, or the task id that it will have. A rule is a task that repeats
    by ``cron=``. If you give ``expected_version``, and the task has another version, the change
    raises ``ChangeRejected``.
    """

    def list(
        self, *, limit: int | None = None, after: ScheduledTask | None = None
    ) -> builtins.list[ScheduledTask]:
        """Return the scheduled tasks, soonest first."""
        names.check_limit(limit)
        with self._runtime.connect() as store:
            return _shown(store, _search(store, (after.due_at, after.id) if after else None, limit))

    def page(
        self, where: ScheduleFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[ScheduledTask]:
        """Return a page of the tasks that match, soonest first."""
        start, most = paging.position(after, paging.TIME_AND_NAME), paging.with_one_more(limit)
        if start and not (start[1].isascii() and start[1].isprintable()):
            start = start[0], ""
        with self._runtime.connect() as store:
            named = [] if where.key is None else [_is_named(_name(where.key))]
            found = _shown(store, _search(store, start, most, *named))
        return paging.page_of(found, limit, lambda task: task, lambda task: (task.due_at, task.id))

    def get(self, id: ScheduledTask | str) -> ScheduledTask | None:
        """Return the scheduled task that has this key or id, or None."""
        with self._runtime.connect() as store:
            row = _find(store, name := _name(id))
            return _view(row, store.now(), _run_named(row, name)) if row else None

    def history(self, id: ScheduledTask | str) -> builtins.list[Event]:
        """Return what was done to a scheduled task, oldest first.

        The history of a task with a key also shows when the task was scheduled. Once such a task no
        longer waits, pass its key rather than its id.
        """
        task = id if isinstance(id, ScheduledTask) else self.get(id)
        name = task.key if task and task.key is not None else _name(id)
        query = EventQuery(saga_types=[""], keys=[name], events=["requested", *_CHANGES])
        with self._runtime.connect() as store:
            return EventSearch(store.sql).page(query, None, None)[::-1]

    def reschedule(
        self,
        id: ScheduledTask | str,
        *,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        by: times.Delay | None = None,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> ScheduledTask:
        """Move a task. If it repeats, only this run moves, and every other keeps its time.

        ``delay`` counts from now, and ``by`` from the due time.
        """
        due = times.when(at, delay)
        if due is not None and by is None:
            when: times.When | Shift = due
        elif due is None and by is not None:
            when = Shift(times.duration(by, "by"))
        else:
            raise InvalidArgument("Give either a new time or a duration to move by.")
        cause = self._cause(actor, reason)
        return self._change(id, expected_version, cause, session, lambda each: each.move(when))

    def trigger(
        self,
        id: ScheduledTask | str,
        *,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> ScheduledTask:
        """Run a task now, by rescheduling it to the present.

        For a rule, this uses up its next run.
        """
        cause = self._cause(actor, reason)
        return self._change(id, expected_version, cause, session, _Change.trigger)

    def run_now(
        self,
        id: ScheduledTask | str,
        *,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> str:
        """Run a rule's task once more, and return that run's id. Its other runs stay as they are.

        Unless its ``overlap`` is ``"allow"``, the run waits for an unfinished one.
        """
        cause = self._cause(actor, reason)
        return self._change(id, expected_version, cause, session, _Change.run_now)

    def skip(
        self,
        id: ScheduledTask | str,
        *,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> ScheduledTask:
        """Drop a rule's next run, and return the one that is next now."""
        cause = self._cause(actor, reason)
        return self._change(id, expected_version, cause, session, _Change.skip)

    def pause(
        self,
        id: ScheduledTask | str,
        *,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> ScheduledTask:
        """Stop a rule's runs until it is resumed. Scheduling it again does not resume it."""
        cause = self._cause(actor, reason)
        return self._change(id, expected_version, cause, session, _Change.pause)

    def resume(
        self,
        id: ScheduledTask | str,
        *,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> ScheduledTask:
        """Let a paused rule go on. The runs that it missed are not made up."""
        cause = self._cause(actor, reason)
        return self._change(id, expected_version, cause, session, _Change.resume)

    def cancel(
        self,
        id: ScheduledTask | str,
        *,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> None:
        """Cancel a task. If it repeats, this ends the repetition."""
        cause = self._cause(actor, reason)
        self._change(id, expected_version, cause, session, _Change.cancel)

    def _change(
        self,
        id: ScheduledTask | str,
        expected_version: int | None,
        cause: Cause,
        session: Any,
        act: Callable[[_Change], _T],
    ) -> _T:
        name = _name(id)

        def work(draft: Draft, store: Store) -> _T:
            if (row := _lock(store, name)) is None:
                raise _missing(id)
            if expected_version not in (None, row.version):
                detail = f"The task is at version {row.version}, not {expected_version}."
                raise ChangeRejected("VersionMismatch", detail)
            changed = but(row, version=row.version + 1)
            return act(_Change(draft, store, changed, _run_named(row, name), cause))

        return self._transact(session, work)


class ScheduleOperations(ForOperator, ScheduleList):
    def detail(self, id: str) -> ScheduledTask:
        """Return the task whose key or id was typed, or raise ``NotFound``."""
        if task := self.get(id) or self.get(id.strip()):
            return task
        raise _missing(id)

    def shown_history(self, id: ScheduledTask | str) -> builtins.list[EventView]:
        return [event_of(each) for each in self.history(id)]

    def recent_changes(self, *, limit: int = 50, after: str | None = None) -> Page[EventView]:
        """Return a page of the changes to all tasks, cancelled ones included, newest first."""
        start, most = paging.position(after, paging.TIME_AND_SERIAL), paging.with_one_more(limit)
        query = EventQuery(saga_types=[""], events=_CHANGES)
        with self._runtime.connect() as store:
            found = EventSearch(store.sql).page(query, start, most)
        return paging.page_of(found, limit, event_of, lambda event: (event.at, event.seq))


class _Change(NamedTuple):
    """An operator's change to one run of a locked row, which already has its new version."""

    draft: Draft
    store: Store
    row: TaskRow
    task_id: str
    cause: Cause

    def move(self, when: times.When | Shift) -> ScheduledTask:
        self._refuse_if_paused()
        row, now, runs = self.row, self.draft.now, rules.runs_of(self.row)
        if isinstance(when, Shift):
            when = times.instant(when.applied_to(runs[self.task_id]))
        at = times.resolve(when, now)
        if row.cron:
            row = rules.with_runs(row, runs | {self.task_id: at}, now)
        else:
            row = but(row, **row.timing(at, now))
        if at <= now:
            self.draft.add(WakeOutbox())
        self._save("rescheduled", row, at)
        return _view(row, now, self.task_id)

    def trigger(self) -> ScheduledTask:
        return self.move(self.draft.now)

    def run_now(self) -> str:
        task_id = rules.start_run(self.draft, self._rule(), new_id(), may_skip=False)
        self._replace(task_id=task_id)._save("ran once more", self.row, None)
        return task_id

    def skip(self) -> ScheduledTask:
        self._refuse_if_paused()
        rule = rules.without_run(self._rule(), self.task_id, self.draft.now)
        return self._save("skipped", rule, rules.runs_of(self.row)[self.task_id])

    def pause(self) -> ScheduledTask:
        self._refuse_if_paused()
        rule = but(self._rule(), paused_at=self.draft.now, check_at=None)
        return self._save("paused", rule, None)

    def resume(self) -> ScheduledTask:
        if not self._rule().paused_at:
            raise ChangeRejected("ScheduleNotPaused", f"{self.row.key!r} is not paused.")
        rule = rules.resumed(self.row, self.draft.now)
        return self._save("resumed", rule, rule.due_at)

    def cancel(self) -> None:
        TaskRows(self.store.sql).discard([self.row])
        self._log("cancelled", None)

    def _rule(self) -> TaskRow:
        if not self.row.cron:
            raise InvalidArgument(
                f"{self.row.type} does not repeat. It can be moved, triggered or cancelled."
            )
        return self.row

    def _refuse_if_paused(self) -> None:
        if self.row.paused_at:
            raise ChangeRejected("SchedulePaused", f"{self.row.key!r} is paused. Resume it first.")

    def _save(self, event: str, row: TaskRow, due_at: datetime | None) -> ScheduledTask:
        TaskRows(self.store.sql).save_scheduled(row)
        self._log(event, due_at)
        return _view(row, self.draft.now, row.message_id)

    def _log(self, event: str, due_at: datetime | None) -> None:
        run, now = but(self.row, message_id=self.task_id), self.draft.now
        self.draft.add(journal.of_schedule(event, run, now, due_at, self.cause, new_id()))


def _search(
    store: Store, after: Sequence[Any] | None, limit: int | None, *conditions: Any
) -> builtins.list[TaskRow]:
    """Read scheduled rows, soonest first."""
    id, due = tasks.c.message_id, tasks.c.due_at
    select = sa.select(*COLUMNS).where(*IS_SCHEDULED, *conditions)
    if after is not None:
        select = select.where(due >= after[0], sa.or_(due > after[0], id > after[1]))
    return as_tasks(store.sql.execute(select.order_by(due, id).limit(limit)))


def _is_named(name: str) -> Any:
    return sa.or_(tasks.c.message_id == name, tasks.c.key == name)


def _find(store: Store, name: str) -> TaskRow | None:
    """Find a row by its key, or by the id of any of its runs."""
    if found := _search(store, None, 1, _is_named(name)):
        return found[0]
    quoted = sa.type_coerce(tasks.c.meta, sa.Text).contains('"later_runs"', autoescape=True)
    moved = _search(store, None, None, tasks.c.kind == "cron", quoted)
    return next((rule for rule in moved if name in rule.meta.later_runs), None)


def _lock(store: Store, name: str) -> TaskRow | None:
    if (seen := _find(store, name)) is None:
        return None
    rows = TaskRows(store.sql)
    # Scheduling a key again may give its row another id.
    for row in rows.lock([seen.id]) if seen.key is None else rows.lock_keyed([seen.key]):
        is_waiting = row.state == "scheduled" and not row.first_published_at
        if is_waiting and name in (row.key, *rules.runs_of(row)):
            return row
    return None


def _run_named(row: TaskRow, name: str) -> str:
    return name if name in row.meta.later_runs else row.message_id


def _shown(store: Store, rows: Sequence[TaskRow]) -> builtins.list[ScheduledTask]:
    now = store.now()
    return [_view(row, now, row.message_id) for row in rows]


def _view(row: TaskRow, now: datetime, task_id: str) -> ScheduledTask:
    then_at, looked_at = None, row.check_at or row.available_at
    # A rule that cannot be read is set aside, and must still be listed.
    with suppress(InvalidArgument):
        if row.paused_at:
            then_at = rules.resumed(row, now).due_at
        elif row.cron and row.zone and row.occurs_at:
            then_at = rules.without_run(row, task_id, now).due_at
    return ScheduledTask(
        *(task_id, row.type, rules.runs_of(row)[task_id], row.key, row.cron, row.zone),
        version=row.version,
        arguments=calls_in(row.body),
        overdue=looked_at is not None and now - looked_at >= OVERDUE_AFTER,
        paused_at=row.paused_at,
        then_at=then_at,
        later_runs=dict(row.meta.later_runs),
        overlap=row.meta.overlap,
        limit=row.limit_name,
        share=row.share or None,
        unique=row.unique_key,
        is_behind=bool(row.meta.behind),
    )


def _missing(id: ScheduledTask | str) -> NotFound:
    return NotFound(
        f"No task waits as {_name(id)!r}. It may have been published or cancelled. "
        "A task that was enqueued with unique= is named by its id."
    )


def _name(task: ScheduledTask | str) -> str:
    return (
        task.id if isinstance(task, ScheduledTask) else check_name("A schedule's key or id", task)
    )
