"""``sagas.schedules``: seeing and changing the tasks that wait in the database for their time."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.api.events import Event
from celery_sagas.api.limits import check_name
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import WakeOutbox
from celery_sagas.engine.rows import Cause
from celery_sagas.events.models import EventView, event_of
from celery_sagas.events.search import EventQuery, EventSearch
from celery_sagas.operations import names, paging
from celery_sagas.operations.base import ForOperator, Listing
from celery_sagas.operations.paging import Page
from celery_sagas.operations.times import Shift
from celery_sagas.schedules.models import ScheduledTask, ScheduleFilter
from celery_sagas.store.store import Store
from celery_sagas.store.tables import tasks
from celery_sagas.tasks.statements import IS_SCHEDULED, TaskRows


class ScheduleList(Listing):
    """``sagas.schedules``. A task is named by its key, or by the id that it will have."""

    def list(
        self, *, limit: int | None = None, after: ScheduledTask | None = None
    ) -> builtins.list[ScheduledTask]:
        """Soonest first. For the next page, pass the last one as ``after``."""
        names.check_limit(limit)
        with self._runtime.connect() as store:
            return _search(store, None, (after.due_at, after.id) if after else None, limit)

    def page(
        self, where: ScheduleFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[ScheduledTask]:
        """Return a page of the tasks that match, soonest first."""
        start, most = paging.position(after, paging.TIME_AND_NAME), paging.with_one_more(limit)
        if start and not (start[1].isascii() and start[1].isprintable()):
            start = start[0], ""
        with self._runtime.connect() as store:
            found = _search(store, None if where.key is None else _name(where.key), start, most)
        return paging.page_of(found, limit, lambda task: task, lambda task: (task.due_at, task.id))

    def get(self, id: ScheduledTask | str) -> ScheduledTask | None:
        with self._runtime.connect() as store:
            return next(iter(_search(store, _name(id), None, 1)), None)

    def history(self, id: ScheduledTask | str) -> builtins.list[Event]:
        """Return a task's moves and cancellation within the retention, oldest first.

        One with a key also has its requests, and is named by that key once it no longer waits.
        """
        task = id if isinstance(id, ScheduledTask) else self.get(id)
        name = task.key if task and task.key is not None else _name(id)
        query = EventQuery(
            saga_types=[""], keys=[name], events=["requested", "rescheduled", "cancelled"]
        )
        with self._runtime.connect() as store:
            return EventSearch(store.sql).page(query, None, None)[::-1]

    def reschedule(
        self,
        id: ScheduledTask | str,
        *,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        by: times.Delay | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> ScheduledTask:
        """Move a task. If it repeats, only its next occurrence moves.

        ``delay`` counts from now, and ``by`` from the due time.
        """
        due = times.when(at, delay)
        if (due is None) == (by is None):
            raise InvalidArgument("Give either a new time or a duration to move by.")
        when = due if by is None else Shift(times.duration(by, "by"))
        return self._change(id, when, self._cause(actor, reason), session)

    def trigger(
        self,
        id: ScheduledTask | str,
        *,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> ScheduledTask:
        """Reschedule a task to the present."""
        return self.reschedule(id, delay=0, actor=actor, reason=reason, session=session)

    def cancel(
        self,
        id: ScheduledTask | str,
        *,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> None:
        """If it repeats, this ends the repetition."""
        self._change(id, None, self._cause(actor, reason), session)

    def _change(
        self, id: ScheduledTask | str, due: times.When | Shift | None, cause: Cause, session: Any
    ) -> ScheduledTask:
        def work(draft: Draft, store: Store) -> ScheduledTask:
            if (task := next(iter(_search(store, _name(id), None, 1)), None)) is None:
                raise _missing(id)
            when = times.instant(due.applied_to(task.due_at)) if isinstance(due, Shift) else due
            at = None if when is None else times.resolve(when, draft.now)
            if not (rows := TaskRows(store.sql).lock_scheduled(task.id)):
                raise _missing(id)
            for row in rows:
                event = "rescheduled" if at else "cancelled"
                draft.add(journal.of_schedule(event, row, draft.now, at, cause))
                if at:
                    TaskRows(store.sql).update([row.id], **row.timing(at, draft.now))
                else:
                    TaskRows(store.sql).delete([row.id])
            if at and at <= draft.now:
                draft.add(WakeOutbox())
            return replace(task, due_at=at or task.due_at)

        return self._transact(session, work)


class ScheduleOperations(ForOperator, ScheduleList):
    def detail(self, id: str) -> ScheduledTask:
        """Return the task whose key or id was typed, or raise ``NotFound``."""
        if task := self.get(id) or self.get(id.strip()):
            return task
        raise _missing(id)

    def shown_history(self, id: ScheduledTask | str) -> builtins.list[EventView]:
        return [event_of(each) for each in self.history(id)]


def _search(
    store: Store, named: str | None, after: Sequence[Any] | None, limit: int | None
) -> builtins.list[ScheduledTask]:
    """Read scheduled tasks, soonest first. ``named`` is a key or a task id."""
    id, due = tasks.c.message_id, tasks.c.due_at
    select = sa.select(id, *tasks.c["type", "due_at", "key", "cron", "zone"]).where(*IS_SCHEDULED)
    if named is not None:
        select = select.where(sa.or_(id == named, tasks.c.key == named))
    if after is not None:
        select = select.where(due >= after[0], sa.or_(due > after[0], id > after[1]))
    return [ScheduledTask(*row) for row in store.sql.execute(select.order_by(due, id).limit(limit))]


def _missing(id: ScheduledTask | str) -> NotFound:
    return NotFound(f"No task waits as {_name(id)!r}. It may have been published or cancelled.")


def _name(task: ScheduledTask | str) -> str:
    return (
        task.id if isinstance(task, ScheduledTask) else check_name("A schedule's key or id", task)
    )
