"""What the queries return. Times are aware and in UTC."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from celery_sagas.admin.operations.causes import FailureKind, cause_of
from celery_sagas.api.calls import Call
from celery_sagas.api.instances import JournalEntry
from celery_sagas.api.lookups import lock_name
from celery_sagas.api.timeouts import Timeout
from celery_sagas.core import reports
from celery_sagas.core.rows import Address
from celery_sagas.operations.bulk import Preview
from celery_sagas.operations.events import Event
from celery_sagas.operations.paging import Page

T = TypeVar("T")

_CONTROLS = {
    reports.CLEAN_UP: "the start of its clean-up",
    reports.CONTINUE: "a look at what it was waiting for",
    reports.HAND_ON: "the messages that it left",
    reports.WORKFLOW_FAILED: "the workflow's error",
    reports.CHILD_STARTED: "the start of a child",
    reports.ABORT: "its parent's request to abort",
    reports.TIMEOUT_CANCELLED: "a cancelled sleep",
}


@dataclass(frozen=True)
class SagaSummary:
    id: str | None
    """None until it starts."""
    type: str
    key: str
    status: str
    """live, failed, paused, aborting or completed. Before it starts: waiting while messages are
    held for it, and unstarted once they have given up."""
    started_at: datetime | None
    updated_at: datetime | None
    ending: str | None = None
    """completed, aborted or terminated, once its status is completed."""
    version: int = 0
    paused_at: datetime | None = None
    parent: dict[str, str] | None = None
    """Until it ends, the "endpoint", "saga_type", "key" and "saga_id" of its caller."""
    lookup: str | None = None
    """Set if messages wait for any saga whose field of this name holds `key`."""

    @property
    def address(self) -> Address:
        return Address(lock_name(self.type, self.lookup) if self.lookup else self.type, self.key)


@dataclass(frozen=True)
class StoredMessage:
    """An unfinished message."""

    id: str
    type: str
    status: str
    """ready, delayed, held, failed, kept by a paused or failed saga, or untaken by a workflow."""
    stored_at: datetime
    failed_at: datetime | None
    attempts: int
    error: str | None
    """With its traceback."""
    headers: dict[str, str]
    body: bytes
    saga_type: str | None = None
    """With `key`, set when it is for one particular saga."""
    key: str | None = None
    entry: int = 0
    """Tells apart the shares of one message, which have the same id."""
    until: datetime | None = None
    """When a delayed one is next tried, or a held one stops waiting."""
    awaits: list[str] = field(default_factory=list)
    """If it came before its saga, the types of message that start that."""
    dropped_by: str | None = None
    """The saga that has ended, and would drop it. Set only by `failed.get` and `entries`."""
    sagas: list[dict[str, str]] = field(default_factory=list)
    """The "saga_type" and "key" of each saga that it is known to be for."""
    lookup: str | None = None
    """Set if it is for any saga whose field of this name holds `key`."""
    call_id: str | None = None
    timeout_id: str | None = None
    needs_force: str | None = None
    """Why a retry is refused unless it is forced. Set only by `failed.get` and `entries`."""

    @property
    def cause(self) -> str:
        return cause_of(self.error or "")

    @property
    def subject(self) -> str:
        return in_words(self.type)

    @property
    def owner(self) -> str:
        """Whom it is for, in words."""
        if self.lookup:
            return f"any {self.saga_type} whose {self.lookup} is {self.key}"
        return ", ".join(f"{each['saga_type']} {each['key']}" for each in self.sagas)


@dataclass(frozen=True)
class CallEntry(Call):
    deadline: datetime | None = None
    """When it is taken to have failed, if it has not reported."""
    failure_id: str | None = None
    """Its entry in the failed list."""


@dataclass(frozen=True)
class StoryEntry(JournalEntry):
    """An entry of the journal or, with a negative `seq`, of the history from before that."""

    timeout_id: str | None = None
    call_id: str | None = None
    """Set while the call is stored."""
    failure_entry: int | None = None
    """Set while its message is in the failed list."""

    label: str = field(default="", init=False)
    """As `event`, in the words of the pages."""

    def __post_init__(self) -> None:
        words = {"triggered": "fired", "brought forward": "triggered"}
        object.__setattr__(self, "label", words.get(self.event, self.event))

    @property
    def subject(self) -> str:
        return self.task or in_words(self.type or "")

    @property
    def outcome(self) -> str | None:
        return self.task and ("succeeded" if self.type == "TaskSucceeded" else "failed")


def in_words(type_name: str) -> str:
    """A message's type, unless it is one that only the engine sends."""
    return _CONTROLS.get(type_name, type_name)


@dataclass(frozen=True)
class FlowStep:
    at: datetime
    text: str
    failed: bool = False


@dataclass(frozen=True)
class FlowPlace:
    """Where a workflow is."""

    steps: list[FlowStep]
    """The latest that it has finished, oldest first."""
    more_steps: bool
    waits: list[str]
    """What it waits for, each with its file and line."""


@dataclass(frozen=True)
class SagaDetail:
    saga: SagaSummary
    state: str | None
    """JSON text, as stored. None unless it is live, and for a workflow."""
    timeouts: Page[Timeout]
    """The first page. `timeouts.page` with `saga_id` continues it."""
    messages: list[StoredMessage]
    """Those held or kept for it, waiting for a retry or failed."""
    timeline: list[Event]
    """The latest events in its key's history, oldest first."""
    more_messages: bool = False
    more_events: bool = False
    """Whether the list was cut."""
    calls: Page[CallEntry] = field(default_factory=lambda: Page([]))
    """The first page of those that it waits for."""
    waits_for: list[str] = field(default_factory=list)
    """What keeps an abort from ending."""
    workflow: FlowPlace | None = None
    journal: str = "events"
    """How much its journal keeps: events or full."""
    trimmed: bool = False
    """Whether it has had more entries than a journal keeps."""


@dataclass(frozen=True)
class CallTally:
    count: int
    oldest: datetime | None


@dataclass(frozen=True)
class SlowHandler:
    """A handler that has been running for long, and where it was a moment ago."""

    message_id: str
    type: str
    worker: str
    since: datetime
    stack: str


@dataclass(frozen=True)
class Status:
    """The figures behind a probe and the metrics."""

    endpoint: str
    now: datetime
    ok: bool
    """Whether there are no `problems`."""
    backlog: int
    """Messages that a worker could handle now."""
    oldest_unhandled: datetime | None
    delayed: int
    held: int
    failed: int
    pending_timeouts: int
    due_timeouts: int
    """Pending, with the due time passed."""
    overdue_timeouts: int
    failed_timeouts: int
    oldest_due: datetime | None
    unsent: int
    """Outbox rows that the broker should have by now."""
    oldest_unsent: datetime | None
    problems: list[str] = field(default_factory=list)
    """A sentence for each kind of work that is overdue. Empty when all is well."""
    slow_handlers: list[SlowHandler] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """A sentence for each thing that slows the work down, though nothing may be overdue yet."""
    calls: dict[str, CallTally] = field(default_factory=dict)
    """For each status in which something waits for a call."""
    workers: int = 0
    """Those that are alive, and handle the endpoint's messages."""
    paused_sagas: int = 0
    kept: int = 0
    """Messages, timeouts and outcomes that wait for a paused saga."""

    def age(self, moment: datetime | None) -> float:
        """Seconds from `moment` to now, or 0 without one: `age(oldest_due)` is the lateness."""
        return max((self.now - moment).total_seconds(), 0.0) if moment else 0.0


@dataclass(frozen=True)
class FailedPreview(Preview[StoredMessage]):
    sample: list[StoredMessage]
    kinds: list[FailureKind] = field(default_factory=list)
    """Of all the matches, the most common first."""
    dropped: int = 0
    """How many of the `checked` latest are for a saga that has ended, and would drop them."""
    checked: int = 0
