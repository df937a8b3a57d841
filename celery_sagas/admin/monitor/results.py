"""What the monitor's queries return: the console's shapes, with the endpoint added."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field

from celery_sagas.admin.console.web import outputs
from celery_sagas.admin.console.web.outputs import Headers, Masked, Output, Text

UNANSWERED_AFTER = timedelta(minutes=10)


class Timeout(outputs.Timeout):
    endpoint: str


class Event(outputs.Event):
    endpoint: str
    host: Text | None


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
    requested_at: datetime
    sent_at: datetime | None = Field(description="When the broker took it.")
    send_error: Text | None = Field(description="Why the broker has not taken it yet.")


class TimeoutDetail(Output):
    id: str
    timeout: Timeout | None = Field(description="Null unless it is pending.")
    status: Literal["pending", "triggered", "cancelled", "ended", "unknown"] = Field(
        description="`ended`: its saga completed first. `unknown`: only a rejection named it."
    )
    endpoint: str
    history: Sequence[Event]
    operations: list[Operation]


class Endpoint(Output):
    name: str
    pending: int
    overdue: int
    next_due: datetime | None


class Status(Output):
    now: datetime
    endpoints: list[Endpoint] = Field(description="Those that have pending timeouts.")
    last_report: datetime | None
    unsent: int
    unanswered: int = Field(description="Among the operations of the last day.")
    parked: int
    problems: list[Text]


class Parked(Output):
    id: str
    received_at: datetime
    error: Masked
    headers: Headers
    size: int
    body: Masked = Field(description="Its first 10,000 bytes.")
