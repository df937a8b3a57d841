"""The shapes of the console's JSON."""

from datetime import datetime
from typing import Generic

from pydantic import Field

from celery_sagas.admin.console.web import outputs
from celery_sagas.admin.console.web.outputs import Headers, Item, Masked, Object, Output, Page, Text


class CallTally(Output):
    count: int
    oldest: datetime | None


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
    calls: dict[str, CallTally] = Field(description="By status.")
    workers: int
    paused_sagas: int
    kept: int


class Timeout(outputs.Timeout):
    name: Text | None
    failed: bool
    cron: str | None = Field(description="The rule by which it repeats, in `zone`.")
    zone: str | None


class ScheduledTask(Output):
    id: Text
    task: Text
    due_at: datetime
    key: Text | None
    cron: str | None
    zone: str | None


class Call(Output):
    id: str
    task: Text
    task_id: Text | None
    saga_type: Text | None = Field(description="Null for a limited task that no saga called.")
    key: Text | None
    saga_id: str | None
    status: str
    since: datetime
    deadline: datetime | None
    limit: Text | None
    share: Text | None
    worker: Text | None
    deaths: int = Field(description="How many workers have died while running it.")
    child: Object | None
    failure_id: Text | None


class JournalEntry(Output):
    seq: int = Field(description="Negative if it is from the history, before the journal began.")
    event: str
    label: str = Field(description="As `event`, in the words of the pages.")
    at: datetime
    saga_type: Text
    key: Text
    saga_id: str | None
    type: Text | None
    message_id: Text | None
    body: Text | None
    changes: Object
    effects: list[Object]
    actor: Text | None
    reason: Text | None
    error: Text | None
    attempt: int | None
    task: Text | None
    due_at: str | None
    timeout_id: Text | None
    call_id: Text | None
    failure_entry: int | None


class FlowStep(Output):
    at: datetime
    text: Text
    failed: bool


class FlowPlace(Output):
    steps: list[FlowStep]
    more_steps: bool
    waits: list[Text]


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
    sagas: list[Object] = Field(description="Each saga that it is known to be for.")
    lookup: str | None = Field(description="It is for any saga whose field of this name has `key`.")
    call_id: str | None
    timeout_id: str | None
    needs_force: Text | None = Field(description="Why a retry needs `force`. Null in lists.")


class Saga(Output):
    id: str | None
    type: str
    key: Text
    status: str
    started_at: datetime | None
    updated_at: datetime | None
    ending: str | None = Field(description="completed, aborted or terminated, once it has ended.")
    version: int
    paused_at: datetime | None
    parent: Object | None
    lookup: str | None = Field(description="Messages wait for any whose field so named has `key`.")


class SagaDetail(Output):
    saga: Saga
    state: Text | None = Field(description="JSON text, as stored.")
    timeouts: Page[Timeout]
    messages: list[StoredMessage]
    timeline: list[Event]
    more_messages: bool
    more_events: bool
    calls: Page[Call]
    waits_for: list[Text] = Field(description="What keeps its abort from ending.")
    workflow: FlowPlace | None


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
