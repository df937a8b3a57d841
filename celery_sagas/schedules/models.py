"""Which scheduled tasks are meant, and what is shown of one."""

from dataclasses import dataclass, field
from datetime import datetime

from celery_sagas.api.cron import Overlap
from celery_sagas.operations.filters import Filter


class ScheduleFilter(Filter):
    """Selects scheduled tasks for ``sagas.schedules.page``."""

    key: str | None = None
    """Only the one with this key, or with this task id."""


@dataclass(frozen=True)
class ScheduledTask:
    """Describes a task that waits in the database until it is due, or a rule's next run."""

    id: str
    """The id that the task will be published under."""
    task: str
    due_at: datetime
    key: str | None
    cron: str | None = None
    zone: str | None = None
    version: int = 1
    """It grows with each change, and with each run of a rule."""
    arguments: str = ""
    """A line such as ``report(7)`` for each task of the signature, with passwords masked."""
    overdue: bool = False
    """Workers are five minutes or more late with it."""
    paused_at: datetime | None = None
    then_at: datetime | None = None
    """For a rule, the time of the run after this one. For a paused rule, the time of its first run
    if it is resumed now.
    """
    later_runs: dict[str, datetime] = field(default_factory=dict, hash=False)
    """A rule's runs that were moved past its next one, by their task ids."""
    overlap: Overlap = "allow"
    limit: str | None = None
    share: str | None = None
    unique: str | None = None
    is_behind: bool = False
    """It also waits for an earlier task with its ``unique`` key to end."""


@dataclass(frozen=True)
class ExtraRun:
    """A run of a rule that an operator asked for."""

    task_id: str


def status_of(task: ScheduledTask) -> str:
    if task.paused_at:
        return "paused"
    return "overdue" if task.overdue else "behind" if task.is_behind else "pending"
