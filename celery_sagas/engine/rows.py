"""What is stored, as plain objects. Their fields are named like the tables' columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeVar

from celery_sagas.api.addresses import ReplyTo
from celery_sagas.api.ids import new_id
from celery_sagas.api.kinds import Kind
from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.meta import CallMeta, MessageMeta, SagaMeta, TaskMeta

_R = TypeVar("_R")


def but(row: _R, **changes: Any) -> _R:
    """A changed copy, at a fifth of the cost of ``dataclasses.replace``."""
    copy = object.__new__(type(row))
    copy.__dict__ = row.__dict__ | changes
    return copy


class Address(NamedTuple):
    """Where one saga is stored."""

    saga_type: str
    key: str

    @classmethod
    def of(cls, saga: ReplyTo | None) -> "Address | None":
        return cls(saga["saga_type"], saga["key"]) if saga and "key" in saga else None

    def instance(self, saga_id: str) -> ReplyTo:
        """Return where messages for that very instance go."""
        return {"saga_type": self.saga_type, "key": self.key, "saga_id": saga_id}


# The fields and values that a saga can be looked up by.
Values = frozenset[tuple[str, str]]


class Cause(NamedTuple):
    """Why something is done to a saga: a message, or an operator."""

    type: str | None = None
    message_id: str | None = None
    actor: str | None = None
    reason: str | None = None
    is_timeout: bool = False


def by_type(addresses: Iterable[Address]) -> Iterator[tuple[str, list[str]]]:
    for name, group in groupby(sorted(addresses), lambda address: address.saga_type):
        yield name, [address.key for address in group]


@dataclass
class MessageRow:
    """An unfinished message: ready, delayed, held or failed."""

    message_id: str
    kind: Kind
    type: str
    body: bytes
    headers: dict[str, str]
    meta: MessageMeta
    # When it was stored or is to be delivered. It keeps later timeouts of its saga waiting.
    ordered_at: datetime | None = None
    # When a worker may claim it; None in the failed list.
    available_at: datetime | None = None
    saga_type: str | None = None
    key: str | None = None
    saga_id: str | None = None
    # Its sagas are recorded, so a firing timeout need not decode it to find them.
    routed: bool = False
    held: bool = False
    # A wake-up for available_at has been asked for.
    has_wake_up: bool = False
    # The line that it waits in, and the hash of its key. ``engine.lanes`` explains both.
    lane: int = 0
    key_hash: int | None = None

    @property
    def address(self) -> Address | None:
        """Set if the row is for that one saga only."""
        return (
            Address(self.saga_type, self.key) if self.saga_type and self.key is not None else None
        )

    @property
    def call_id(self) -> str | None:
        """The call that it is an outcome of."""
        return self.meta.outcome.call if self.meta.outcome else None

    def share_for(self, address: Address) -> "MessageRow":
        """Return a copy for that saga alone, in the row's own place in time."""
        kind = self.kind if self.kind in ("timeout", "outcome", "control") else "share"
        content = self.type, self.body, self.headers, self.meta.for_one_saga()
        share = MessageRow(self.message_id, kind, *content, self.ordered_at)
        share.saga_type, share.key, share.saga_id, share.routed = *address, self.saga_id, True
        return share


@dataclass(kw_only=True)
class StoredMessage(MessageRow):
    seq: int
    ordered_at: datetime
    attempts: int
    # Delayed retries used.
    rounds: int
    # Claims that were never handed back. Above 1, an earlier claimant may have died.
    claims: int
    # Runs as a suspect that never returned, and runs that lost their database connection.
    deaths: int
    disconnects: int
    # Times that it stepped back without an attempt being charged.
    deferrals: int
    # Runs alone that lost a lock conflict.
    conflicts: int
    error: str | None
    failed_at: datetime | None

    @classmethod
    def unstored(cls, outcome: MessageRow, number: int) -> "StoredMessage":
        """Stand in for an outcome's row, which is stored only if it cannot be handled at once.

        It is given its time when its batch has read the clock.
        """
        counts = "attempts", "rounds", "deaths", "disconnects", "deferrals", "conflicts"
        values: dict[str, Any] = vars(outcome) | dict.fromkeys(counts, 0)
        return cls(**values, seq=-number, claims=1, error=None, failed_at=None)

    @property
    def is_stored(self) -> bool:
        return self.seq > 0

    @property
    def sagas(self) -> list[Address]:
        """The sagas that a failed row was for."""
        return [self.address] if self.address else [Address(*e) for e in self.meta.failed_for]


@dataclass
class SagaRow:
    saga_type: str
    key: str
    id: str
    # "new" exists only inside a transaction, as the lock on a key that has no saga.
    status: Literal["new", "live", "aborting", "completed"] = "new"
    state: bytes | None = None
    state_version: int = 0
    pending_timeouts: int = 0
    meta: SagaMeta = field(default_factory=SagaMeta)
    started_at: datetime | None = None
    updated_at: datetime | None = None
    completed_at: datetime | None = None
    # How many entries its journal has been given under its lock.
    version: int = 0
    paused_at: datetime | None = None
    # "completed", "aborted" or "terminated".
    ending: str | None = None
    # Set while a workflow waits for its entry in the failed list to be retried.
    failed_at: datetime | None = None
    # Once it has ended: an ``api.outcomes.RunOutcome``.
    outcome: bytes | None = None

    @property
    def is_stopped(self) -> bool:
        """Whether its inputs are kept waiting: it is paused, has failed or is to be rewound."""
        return bool(self.paused_at or self.failed_at or self.meta.rewind)

    def is_live(self, saga_id: str | None) -> bool:
        """Whether that very instance is live, rather than a later one with its key."""
        return self.status == "live" and self.id == saga_id

    def runs_code(self, saga_id: str | None) -> bool:
        """Whether that instance's code takes inputs: it is live, or a workflow that cleans up."""
        return self.is_live(saga_id) or (self.id == saga_id and self.meta.clean_up == "running")


@dataclass
class TimeoutRow:
    id: str
    saga_type: str
    key: str
    saga_id: str
    name: str | None
    type: str
    payload: bytes
    content_type: str
    headers: dict[str, str]
    version: int
    trigger_id: str
    due_at: datetime
    # "staged": it has its message row.
    status: Literal["waiting", "staged", "failed"] = "waiting"
    # If it repeats: the rule, and the occurrence that this is, wherever it has been moved.
    cron: str | None = None
    zone: str | None = None
    occurs_at: datetime | None = None

    @property
    def current_name(self) -> str | None:
        """Its name, unless it is a failed or moved occurrence, whose rule has gone on under it."""
        return None if self.occurs_at and not self.cron else self.name

    def trigger(self) -> MessageRow:
        """The row that makes a worker fire this version of the timeout."""
        content = self.type, self.payload, self.headers, MessageMeta(timeout_id=self.id)
        saga = self.saga_type, self.key, self.saga_id
        due = self.due_at
        return MessageRow(self.trigger_id, "timeout", *content, due, due, *saga, routed=True)


TaskKind = Literal[
    "task",  # a Celery task or canvas
    "member",  # a task of a canvas, other than its last
    "spare",  # a call that a unique task stands for, as ``engine.unique`` explains
    "cron",  # a rule, each of whose occurrences becomes a task
    "message",  # starts a saga at this endpoint, once its limit allows
    "envelope",  # a message for another endpoint
    "raw",  # a report, or a copy for the error queue
]
TaskState = Literal[
    "scheduled",  # until its time, or that of its next attempt
    "deferred",  # a continuation, until its workflow has ended or failed; or a spare
    "waiting",  # for a place in its limit
    "ready",  # an inline call's, until a saga's worker takes it
    "publishing",  # until the broker confirms it
    "queued",  # in the broker, or reserved by a worker
    "lost",  # gone from a queue on which it is not safe to publish it again
    "running",  # under a lease
    "done",
    "failed",
    "cancelled",
]
# A limited job of these kinds holds its place for as long as its saga lives.
SAGA_KINDS = ("message", "envelope")
# In these states a row has no place in its limit, and no copy of it may start.
UNPLACED = ("scheduled", "waiting")
STARTABLE = ("ready", "publishing", "queued", "lost")
PLACED = (*STARTABLE, "running")
# Such a row is kept only to stop a spare copy.
ENDED = ("done", "failed", "cancelled")


@dataclass
class OutboxRow:
    """What a publisher is given."""

    # A task's id, or that of a canvas's last task.
    message_id: str
    kind: TaskKind
    type: str
    # An endpoint or a queue. A task goes wherever Celery routes it.
    destination: str | None
    body: bytes
    headers: dict[str, str]
    meta: TaskMeta


@dataclass
class TaskRow(OutboxRow):
    """A row of ``tasks``. With its members, if it has any, it is a job."""

    # The key given to ``schedule``, until publishing begins.
    key: str | None = None
    id: str = field(default_factory=new_id)
    state: TaskState = "publishing"
    # The saga that caused it, and the call that it runs.
    saga_type: str | None = None
    saga_key: str | None = None
    call_id: str | None = None
    limit_name: str | None = None
    share: str = ""
    # Orders the waiting jobs of a share by priority, the lowest first.
    limit_rank: int = 0
    # Its limit's name, from when it begins to wait or gives up a place until the limit has seen it.
    notice_for: str | None = None
    # For a limited call: the job that holds a place for its saga, or for the nearest ancestor.
    holder_id: str | None = None
    # A member's or a spare's job.
    job_id: str | None = None
    # Where its task stands in the canvas, as ``engine.canvas`` explains. None if the row has no
    # task of its own left to run, as a group has none.
    path: str | None = ""
    since: datetime = EARLIEST
    # When it is, or was last, to be published or to begin waiting.
    due_at: datetime = EARLIEST
    # When a publisher may next claim it, and how often the broker has refused it.
    available_at: datetime | None = None
    refusals: int = 0
    # When a scheduled row that no publisher claims is next looked at. For a queued one, the end of
    # the pause between two searches for it. For one that is ready, lost or ended, since when.
    check_at: datetime | None = None
    # Where its own task goes, if the job has several.
    own_queue: str | None = None
    own_priority: int = 0
    # Where the job's next task waits in the broker. It arrived there between these two times.
    queue: str | None = None
    priority: int = 0
    first_published_at: datetime | None = None
    published_at: datetime | None = None
    started_at: datetime | None = None
    # The lease. A worker renews it while it runs the task, or has its message reserved.
    worker: str | None = None
    token: str | None = None
    held_until: datetime | None = None
    # While it runs: its latest ``update_state``, as ``api.progress`` stores it.
    progress: bytes | None = None
    # How often it was published again because it was gone, and how many workers died of it.
    copies: int = 0
    deaths: int = 0
    # The attempts of its ``RetryPolicy`` that have failed.
    failures: int = 0
    # The task's own retries, the newest one's arguments, and until when no older copy may start.
    retries: int = 0
    arguments: bytes | None = None
    # Until when no copy of it may start. It is ``NEVER`` once Celery has revoked its id.
    not_before: datetime | None = None
    # How often the task has replaced itself, and with what it last did.
    generation: int = 0
    replacement: bytes | None = None
    # What a finished member returned, for when its canvas is published again. For a
    # continuation, an ``api.outcomes.Conclusion``.
    result: bytes | None = None
    # None of the job's tasks may start any more. It ends when the running ones have.
    is_cancelled: bool = False
    # If the job ended now, it might have had its effect.
    is_in_doubt: bool = False
    # Why a background loop could not process it, and has put it off.
    error: str | None = None
    # A rule's next occurrence, which an operator's moving of ``due_at`` leaves alone.
    cron: str | None = None
    zone: str | None = None
    occurs_at: datetime | None = None
    paused_at: datetime | None = None
    # While it is scheduled: one more than the number of its changes and of its rule's runs.
    version: int = 1
    # Of the tasks with this key, one is under way at a time. ``engine.unique`` explains how.
    unique_key: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    @property
    def was_published(self) -> bool:
        """False for a job that has started only if it is running inline."""
        return bool(self.first_published_at or self.published_at)

    @property
    def owner(self) -> Address | None:
        return Address(self.saga_type, self.saga_key or "") if self.saga_type else None

    def caused_by(self, saga: Address | None) -> "TaskRow":
        """Return a copy that belongs to that saga."""
        return but(self, saga_type=saga.saga_type, saga_key=saga.key) if saga else self

    def timing(self, at: datetime, now: datetime) -> dict[str, Any]:
        """Return the columns that make the row go out at that time, or then wait for its limit."""
        if self.kind == "spare":
            return {"state": "deferred", "due_at": at, "available_at": None, "check_at": None}
        if self.paused_at:
            return {"state": "scheduled", "due_at": at, "available_at": None, "check_at": None}
        if self.kind == "cron" or self.meta.behind or (self.limit_name and at > now):
            return {"state": "scheduled", "due_at": at, "available_at": None, "check_at": at}
        if self.limit_name:
            return {"state": "waiting", "due_at": at, "available_at": None, "check_at": None}
        if self.state == "ready":
            return {"state": "ready", "due_at": at, "available_at": None, "check_at": at}
        state = "scheduled" if at > now or self.key is not None else "publishing"
        return {"state": state, "due_at": at, "available_at": at, "check_at": None}


class Lessee(NamedTuple):
    """A wake-up that will run, straight after a commit, the inline calls that the commit makes."""

    token: str
    worker: str
    most: int


def member_id(job_id: str, task_id: str) -> str:
    digest = blake2b(task_id.encode("utf-8", "surrogatepass"), digest_size=12)
    return f"{job_id}.{digest.hexdigest()}"


@dataclass
class CallRow:
    """A task that a saga called, kept while it runs or may have to be undone."""

    id: str
    saga_id: str
    # "parked": its failure is in the failed list. "given_up": it may yet succeed.
    status: Literal["running", "parked", "given_up", "succeeded", "undoing", "undo_parked"]
    # Counts publications of the task and its undo, so that an older one's outcome is ignored.
    attempt: int
    signature: bytes
    undo: bytes | None
    meta: CallMeta
    headers: dict[str, str]
    result: bytes | None = None
    # The order in which the saga's calls succeeded.
    position: int = 0
    # Set if its saga ended while an outcome could still matter.
    abandoned_at: datetime | None = None
    # The task id is set only if it is not the call's own id.
    saga_type: str | None = None
    key: str | None = None
    task: str = ""
    task_id: str | None = None
    job_id: str | None = None
    since: datetime = EARLIEST
    # The saga that it has started, if it is a message.
    child: ReplyTo | None = None


class Runs(NamedTuple):
    """What a call's job says of the runs of its task."""

    # When the latest began, and how many came before it.
    started_at: datetime | None = None
    repeats: int = 0
    is_queued: bool = False
    # Its saga has no other call, which spares a query as the saga ends.
    is_only_call: bool = False


@dataclass
class WorkerRow:
    name: str
    # Those that it consumes.
    queues: list[str]
    # Whether it handles the endpoint's messages, and not only tasks.
    serves: bool
    seen_at: datetime
    alive_until: datetime


# The type of each row that a handle reads.
START = "celery_sagas.Start"
AnswerStatus = Literal[
    "waiting",
    "queued",  # a start that waits for another run to end, or has been retried
    "begun",  # a handler has committed, though with no reply yet; or a start has its run
    "withdrawn",
    "replied",
    "rejected",
    "failed",
    # How a start's run has ended.
    "completed",
    "aborted",
    "terminated",
]


@dataclass
class AnswerRow:
    """Where an asker and a handler meet, or a handle and the run that it follows."""

    message_id: str
    # Tells this asking from an earlier one under the same id, which was withdrawn.
    token: str
    status: AnswerStatus
    # Its retention counts from this time.
    at: datetime
    # The reply, or a run's outcome; or the reason for a failure or a rejection, as text.
    type: str | None = None
    body: bytes | None = None
    # The saga whose data it may hold, for ``erase``; and the run that a handle follows.
    saga_type: str | None = None
    saga_key: str | None = None
    saga_id: str | None = None


@dataclass
class MailRow:
    """A message that a workflow has accepted, and that its code has not yet been given."""

    saga_type: str
    key: str
    # Orders the messages of one key.
    position: int
    message_id: str
    type: str
    body: bytes
    headers: dict[str, str]
    meta: MessageMeta
    ordered_at: datetime

    @property
    def box(self) -> Address:
        return Address(self.saga_type, self.key)


@dataclass
class PageRow:
    """Some turns of a workflow's record, from the one numbered ``first``."""

    saga_id: str
    first: int
    body: bytes


@dataclass
class SlowRow:
    """A handler that has been running for long, as its worker last saw it."""

    message_seq: int
    token: str
    message_id: str
    type: str
    worker: str
    stack: str
    since: datetime
    alive_until: datetime
