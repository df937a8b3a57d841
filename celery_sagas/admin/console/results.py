"""The shapes of the console's JSON."""

from datetime import datetime
from typing import Generic

from pydantic import Field

from celery_sagas.admin.console.web import outputs
from celery_sagas.admin.console.web.outputs import Headers, Item, Masked, Output, Page, Text


class Status(Output):
    endpoint: str
    now: datetime
    ok: bool
    problems: list[Text]
    notes: list[Text]
    backlog: int
    oldest_unhandled: datetime | None
    delayed: int
    held: int
    failed: int
    pending_timeouts: int
    due_timeouts: int
    overdue_timeouts: int
    failed_timeouts: int
    oldest_due: datetime | None
    unsent: int
    oldest_unsent: datetime | None


class Timeout(outputs.Timeout):
    name: Text | None
    failed: bool


class Event(outputs.Event):
    label: str = Field(description="As `kind`, but an operator's trigger and a firing differ.")


class TimeoutDetail(Output):
    id: str
    timeout: Timeout | None = Field(description="Null once it has fired or was cancelled.")
    history: list[Event]
    failure_id: Text | None


class StoredMessage(Output):
    id: Text
    saga_type: Text | None
    key: Text | None
    type: Text
    status: str
    stored_at: datetime
    failed_at: datetime | None
    attempts: int
    error: Masked | None
    headers: Headers
    body: Text
    entry: int = Field(description="Tells apart several sagas' shares of one message.")
    until: datetime | None = Field(description="When it is next tried, or stops being held.")
    awaits: list[Text] = Field(description="If it came early, the types that start its saga.")
    dropped_by: Text | None = Field(
        description="The saga that has ended and would drop it. Null in lists."
    )


class Saga(Output):
    id: str | None
    type: str
    key: Text
    status: str
    started_at: datetime | None
    updated_at: datetime | None
    ending: str | None = Field(description="completed or aborted, once its status is completed.")


class SagaDetail(Output):
    saga: Saga
    state: Text | None = Field(description="JSON text, as stored.")
    timeouts: Page[Timeout]
    messages: list[StoredMessage]
    timeline: list[Event]
    more_messages: bool
    more_events: bool


class Preview(Output, Generic[Item]):
    count: int
    sample: list[Item]
    as_of: datetime
    already_done: int


class TimeoutsPreview(Preview[Timeout]):
    new_times: list[datetime] = Field(description="When each of the sample would be due.")
    in_past: int = Field(description="How many would get a time in the past, and fire at once.")


class FailureKind(Output):
    id: str
    type: Text
    cause: Text
    count: int


class FailedPreview(Preview[StoredMessage]):
    kinds: list[FailureKind]
    dropped: int = Field(description="Of the `checked` latest, those whose saga has ended.")
    checked: int
