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

SyncStatus = Literal["off", "syncing", "synced", "no answer", "no consumer"]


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
    name: Text | None
    cron: Text | None = Field(description="Its rule, if it repeats. Cancelling ends the series.")
    zone: Text | None
    paused: bool = Field(description="Its saga is paused, or is a workflow that has failed.")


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
    ending: Text | None = Field(description="With `completed`: `aborted`, `terminated`, `erased`.")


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
    status: Literal["pending", "triggered", "cancelled", "ended", "gone", "unknown"] = Field(
        description="`ended`: its saga ended first. `gone`: its endpoint no longer has it, and no "
        "report says why. `unknown`: only a rejection named it."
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
    next_due: datetime | None = Field(description="Of the timeouts that are not paused.")
    last_change: datetime | None
    address: Text | None = Field(None, description="Its satellite queue, unless `sync` is `off`.")
    sync: SyncStatus = Field("off", description="`off`: it is not asked for snapshots.")
    checked_at: datetime | None = Field(None, description="When its last whole sync began.")

    @property
    def is_silent(self) -> bool:
        return self.sync in ("no answer", "no consumer")

    def is_late(self, now: datetime) -> bool:
        """The monitor cannot see workers. This is the first sign that there are none."""
        if self.next_due is None or self.next_due > now - _LATE_AFTER:
            return False
        # Until a sync confirms it, the timeout may have fired or been paused.
        is_confirmed = self.checked_at is not None and self.checked_at >= self.next_due
        return is_confirmed or self.sync == "off" or self.is_silent


class Status(Output):
    now: datetime
    endpoints: list[Endpoint] = Field(description="All that it has a report from, or asks.")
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
