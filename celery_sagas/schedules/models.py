"""Which scheduled tasks are meant, and what is shown of one."""

from dataclasses import dataclass
from datetime import datetime

from celery_sagas.operations.filters import Filter


class ScheduleFilter(Filter):
    """Says which scheduled tasks are meant."""

    key: str | None = None
    """Only the one with this key, or with this task id."""


@dataclass(frozen=True)
class ScheduledTask:
    """A task that waits in the database. If it repeats, this is its next occurrence."""

    id: str
    """The id that the task will be published under."""
    task: str
    due_at: datetime
    key: str | None
    cron: str | None = None
    zone: str | None = None
