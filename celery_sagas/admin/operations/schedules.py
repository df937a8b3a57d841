"""Finding scheduled tasks, and changing one."""

from __future__ import annotations

from datetime import datetime, timedelta

from celery_sagas.admin.operations.base import Group, Once
from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.api.cron import ScheduledTask
from celery_sagas.api.limits import check_name
from celery_sagas.features.schedules import ScheduleList
from celery_sagas.operations import paging
from celery_sagas.operations.paging import Page
from celery_sagas.operations.times import Shift


class _Schedules(Once, ScheduleList):
    pass


class ScheduleOperations(Group):
    """A task is named by its key, or by the id that it will be published under."""

    def list(
        self, key: str | None = None, *, limit: int = 50, after: str | None = None
    ) -> Page[ScheduledTask]:
        """Soonest first."""
        start = paging.position(after, paging.TIME_AND_NAME)
        if start and not (start[1].isascii() and start[1].isprintable()):
            start = start[0], ""
        named = None if key is None else check_name("A schedule's key or id", key)
        with self._runtime.connect() as store:
            place = (start[0], start[1]) if start else None
            found = store.tasks.schedules(named, place, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda task: task, lambda task: (task.due_at, task.id))

    def get(self, id: str) -> ScheduledTask:
        if task := self._tasks().get(id) or self._tasks().get(id.strip()):
            return task
        raise NotFound(f'No task waits as "{id:.100}". It may have been published or cancelled.')

    def reschedule(
        self, id: str, *, at: datetime | None = None, by: timedelta | None = None
    ) -> ScheduledTask:
        """`by` counts from the due time."""
        if (at is None) == (by is None):
            raise BadInput("Give either a new time or a duration to move by.")
        task = self.get(id)
        due = at if by is None else Shift(by).applied_to(task.due_at)
        return self._tasks().reschedule(task, at=due)

    def trigger(self, id: str) -> ScheduledTask:
        return self._tasks().trigger(self.get(id))

    def cancel(self, id: str) -> ScheduledTask:
        self._tasks().cancel(task := self.get(id))
        return task

    def _tasks(self) -> _Schedules:
        return _Schedules(self._runtime, self._submission)
