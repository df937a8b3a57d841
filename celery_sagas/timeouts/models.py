"""Which timeouts are meant, and what is shown of them beside ``Timeout`` itself."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from celery_sagas.api.timeouts import Timeout
from celery_sagas.events.models import EventView
from celery_sagas.operations.bulk import Preview
from celery_sagas.operations.filters import OfSagas, Time

CANCELLED_SLEEP = (
    "Cancelling a sleep raises SleepCancelled in its workflow, which fails unless its code catches "
    "that. To end a sleep early, trigger it."
)


class TimeoutHistoryFilter(OfSagas):
    saga_id: str | None = None
    """Only those of the saga with this id."""
    type: str | None = None
    """Only those of this timeout type."""


class TimeoutFilter(TimeoutHistoryFilter):
    """Selects timeouts for ``sagas.timeouts.page`` and ``count``."""

    name: str | None = None
    """Only those requested under this name."""
    status: Literal["pending", "overdue", "failed"] | None = None
    """Pending includes overdue, which is five minutes late or more."""
    due_after: Time = None
    """Only those due at or after this time."""
    due_before: Time = None
    """Only those due before this time."""


@dataclass(frozen=True)
class TimeoutDetail:
    id: str
    timeout: Timeout | None
    """None once it has fired or was cancelled: only the history is left."""
    history: list[EventView]
    """Oldest first."""
    failure_id: str | None = None
    """Its entry in the failed list."""

    @property
    def title(self) -> str:
        subject = self.timeout or self.history[0]
        return f"{subject.type} for {subject.saga_type} {subject.key}"


@dataclass(frozen=True)
class DueBucket:
    start: datetime
    end: datetime
    count: int


@dataclass(frozen=True)
class TimeoutsPreview(Preview[Timeout]):
    sample: list[Timeout]
    new_times: list[datetime] = field(default_factory=list)
    """When each of the sample would be due. Empty for a cancellation."""
    in_past: int = 0
    """How many a reschedule would leave in the past, so that they fire at once."""
    paused: int = 0
    """How many of those to trigger cannot fire yet, as their sagas are paused or have failed."""
    sleeps: int = 0
    """How many of those to cancel are workflows' sleeps, which would raise `SleepCancelled`."""
    repeating: int = 0
    """How many of those to cancel repeat, so that their whole series would end."""

    @property
    def warnings(self) -> list[str]:
        repeat = "repeats" if self.repeating == 1 else "repeat"
        counted = (
            (self.in_past, "The new time of {} of them is in the past, so they fire at once."),
            (self.paused, "The saga of {} of them is paused or has failed, and must go on first."),
            (self.sleeps, "A workflow sleeps on {} of them. " + CANCELLED_SLEEP),
            (self.repeating, "{} of them " + repeat + ". Cancelling ends the whole series."),
        )
        return [text.format(f"{count:,}") for count, text in counted if count]
