"""What the monitor's queries return. It knows only what the endpoints report."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field

from celery_sagas.admin.console.web.outputs import Headers, Masked, Output, Text
from celery_sagas.timeouts.models import TimeoutsPreview

UNANSWERED_AFTER = timedelta(minutes=10)
_LATE_AFTER = timedelta(seconds=30)


class Timeout(Output):
    """A pending timeout, as far as its endpoint's reports tell."""

    id: str
    version: int
    due_at: datetime | None
    type: Text | None
    payload: Text | None
    content_type: Text | None
    saga_type: Text
    saga_id: str
    key: Text | None
    overdue: bool
    endpoint: str


class Event(Output):
    at: datetime
    kind: str
    saga_type: Text
    saga_id: str | None
    key: Text | None
    type: Text | None
    timeout_id: Text | None
    version: int | None
    due_at: datetime | None
    payload: Text | None
    actor: Text | None
    reason: Text | None
    rejection: Text | None = None
    operation_id: Text | None
    endpoint: str
    host: Text | None
    action: str | None = Field(description="What was asked for, if it was asked for here.")
    ending: Text | None = Field(description="With `completed`: `aborted`, if the saga was.")


class Operation(Output):
    id: str
    status: Literal["requested", "applied", "rejected", "unanswered"]
    rejection: Text | None = Field(description="The endpoint's reason, if it rejected the change.")
    action: Literal["reschedule", "trigger", "cancel"]
    endpoint: str
    timeout_id: str
    saga_type: str
    key: Text | None
    expected_version: int
    due_at: datetime | None
    payload: Text | None
    actor: Text
    reason: Text | None
    bulk_id: str | None = Field(description="The bulk change that it is part of.")
    requested_at: datetime
    sent_at: datetime | None = Field(description="When the broker took it.")
    send_error: Text | None = Field(description="Why the broker has not taken it yet.")


class TimeoutDetail(Output):
    id: str
    timeout: Timeout | None = Field(description="Null unless it is pending.")
    status: Literal["pending", "triggered", "cancelled", "ended", "unknown"] = Field(
        description="`ended`: its saga ended first. `unknown`: only a rejection named it."
    )
    endpoint: str
    history: Sequence[Event]
    more_events: bool = Field(description="If so, `/api/timeouts/history` has the older ones.")
    operations: list[Operation]
    more_operations: bool


@dataclass(frozen=True)
class FleetPreview(TimeoutsPreview):
    sample: list[Timeout]  # type: ignore[assignment]
    under_way: int = 0
    """Left out, as another change to them awaits its answer."""


class Answers(Output):
    applied: int
    rejected: int
    requested: int
    unanswered: int


class Endpoint(Output):
    name: str
    pending: int
    overdue: int
    next_due: datetime | None
    last_change: datetime

    def is_late(self, now: datetime) -> bool:
        """The monitor cannot see workers. This is the first sign that there are none."""
        return self.next_due is not None and self.next_due <= now - _LATE_AFTER


class Status(Output):
    now: datetime
    endpoints: list[Endpoint] = Field(description="All that it has a report from.")
    last_report: datetime | None
    unsent: int
    unanswered: int = Field(description="Among the operations of the last day.")
    parked: int
    waiting_reports: int = Field(description="Still on the broker's queue.")
    problems: list[Text] = Field(description="Of every monitor on this database.")


class Parked(Output):
    id: str
    received_at: datetime
    error: Masked
    headers: Headers
    size: int
    is_whole: bool = Field(description="If not, `/parked/{id}` has all that was kept.")
    body: Masked = Field(description="Its start: see `is_whole`.")
