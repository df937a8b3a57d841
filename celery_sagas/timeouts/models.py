"""Which timeouts are meant, and what is shown of them beside ``Timeout`` itself."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from celery_sagas.api.timeouts import Timeout
from celery_sagas.events.models import EventView
from celery_sagas.operations.bulk import Preview
from celery_sagas.operations.filters import OfSagas, Time


class TimeoutHistoryFilter(OfSagas):
    saga_id: str | None = None
    """Only those of the saga with this id."""
    type: str | None = None
    """Only those of this timeout type."""


class TimeoutFilter(TimeoutHistoryFilter):
    """Says which timeouts are meant."""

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
