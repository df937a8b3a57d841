"""What is stored, as plain objects. Their fields are named like the tables' columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeVar

from celery_sagas.api.failures import FailedMessage, Kind
from celery_sagas.api.times import EARLIEST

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
    # What the kind needs besides: where replies go, which call ended, what an operator asked.
    meta: dict[str, Any]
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
    # The line that it waits in, and the hash of its key. ``core.lanes`` explains both.
    lane: int = 0
    key_hash: int | None = None

    @property
    def address(self) -> Address | None:
        """Set if the row is for that one saga only."""
        return (
            Address(self.saga_type, self.key) if self.saga_type and self.key is not None else None
        )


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

    @property
    def sagas(self) -> list[Address]:
        """The sagas that a failed row was for.

        They are in meta, since setting saga_type and key would hide a retry from other receivers.
        """
        return [self.address] if self.address else [Address(*e) for e in self.meta.get("sagas", ())]

    def as_failed(self) -> FailedMessage:
        assert self.failed_at is not None
        names = self.message_id, self.type, self.kind, self.error or "", self.attempts
        saga = next(iter(self.sagas), (self.saga_type, self.key))
        return FailedMessage(*names, self.headers, self.body, self.failed_at, *saga, self.seq)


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
    # "originator": where reply_to_originator goes. "then": what an abort publishes at its end.
    # "why": the abort's reason. "calls": it has made a call. "doubts": it has given up one that
    # may have had its effect. "parent": the address of the call that started it. "asks": the
    # askers who still wait for its reply. "by:<field>": a hash of a lookup's indexed values.
    # "pages": some of its record is in the pages. ``features.mailbox`` explains "mail",
    # ``features.failures`` "failure", ``features.endings`` "clean_up" and "is_replaced", and
    # ``features.abandoned`` "abandoned".
    meta: dict[str, Any] = field(default_factory=dict)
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

    @property
    def is_stopped(self) -> bool:
        """Whether its inputs are kept waiting, because it is paused or has failed."""
        return self.paused_at is not None or self.failed_at is not None

    def is_live(self, saga_id: str | None) -> bool:
        """Whether that very instance is live, rather than a later one with its key."""
        return self.status == "live" and self.id == saga_id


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

    def trigger(self) -> MessageRow:
        """The row that makes a worker fire this version of the timeout."""
        content = self.type, self.payload, self.headers, {"timeout_id": self.id}
        saga = self.saga_type, self.key, self.saga_id
        due = self.due_at
        return MessageRow(self.trigger_id, "timeout", *content, due, due, *saga, routed=True)


@dataclass
class OutboxRow:
    """Something that leaves the endpoint, kept until the broker confirms it."""

    message_id: str
    # "envelope": a message for another endpoint. "raw": a report or an error-queue copy.
    kind: Literal["task", "envelope", "raw"]
    type: str
    # An endpoint or a queue. A task goes wherever Celery routes it.
    destination: str | None
    body: bytes
    headers: dict[str, str]
    meta: dict[str, Any]
    # The key given to ``schedule``.
    key: str | None = None
    # When it may next be claimed, which each try moves; and when it was first to be published.
    available_at: datetime | None = None
    due_at: datetime | None = None
    attempts: int = 0


@dataclass(kw_only=True)
class StoredOutboxRow(OutboxRow):
    seq: int


@dataclass
class CallRow:
    """A task that a saga called, kept while it runs or may have to be undone."""

    id: str
    saga_id: str
    # "parked": its failure is in the failed list. "silent": given up, but may yet succeed.
    status: Literal["running", "parked", "silent", "succeeded", "undoing", "undo_parked"]
    # Counts publications of the task and its undo, so that an older one's outcome is ignored.
    attempt: int
    signature: bytes
    undo: bytes | None
    # The options given to ctx.call. "unknown": it was given up, and may have had its effect.
    # "child": the saga that it started. "disowned": no code waits for its outcome.
    meta: dict[str, Any]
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


@dataclass
class JobRow:
    """One publication of a called or limited task, followed until the task ends."""

    id: str
    # "delayed" by its countdown, then "waiting" for a place in its limit, then "placed" and
    # published. "loose": it may still run, but nothing waits for it.
    status: Literal["delayed", "waiting", "placed", "loose", "finished"]
    message_id: str
    # A message or an envelope starts a child saga.
    kind: Literal["task", "envelope", "message"]
    type: str
    destination: str | None
    body: bytes
    headers: dict[str, str]
    # "row": the meta of the row to publish. "steps" and "queues": those of its tasks.
    meta: dict[str, Any]
    call_id: str | None
    limit_name: str | None
    share: str
    since: datetime = EARLIEST
    # When its countdown ends, it began to wait, it is next checked on, or it stopped mattering.
    due_at: datetime = EARLIEST
    checks: int = 0
    deaths: int = 0
    # No more of its tasks may start.
    barred: bool = False

    @property
    def is_closed(self) -> bool:
        return self.barred or self.status == "finished"

    def row(self) -> MessageRow | OutboxRow:
        content = self.body, self.headers, self.meta["row"]
        if self.kind == "message":
            return MessageRow(self.message_id, "message", self.type, *content)
        return OutboxRow(self.message_id, self.kind, self.type, self.destination, *content)


@dataclass
class LeaseRow:
    """The right to run one task of a job."""

    id: str
    job_id: str
    status: Literal["free", "running", "done", "failed"] = "free"
    worker: str | None = None
    token: str | None = None
    # A worker renews this while it runs the task, or holds its message unstarted.
    held_until: datetime | None = None
    # The task's own retries so far, and until when only its newest retry may start.
    retries: int = 0
    not_before: datetime | None = None
    # What a finished task of a canvas returned, for when the canvas is published again.
    result: bytes | None = None


def lease_id(job_id: str, task_id: str) -> str:
    digest = blake2b(task_id.encode("utf-8", "surrogatepass"), digest_size=12)
    return f"{job_id}.{digest.hexdigest()}"


@dataclass
class WorkerRow:
    name: str
    # "queues": those that it consumes.
    meta: dict[str, Any]
    # Whether it handles the endpoint's messages, and not only tasks.
    serves: bool
    seen_at: datetime
    alive_until: datetime


@dataclass
class AnswerRow:
    """Where an asker and a handler meet."""

    message_id: str
    # Tells this asking from an earlier one under the same id, which was withdrawn.
    token: str
    # "begun": a handler has committed, though with no reply yet.
    status: Literal["waiting", "begun", "withdrawn", "replied", "rejected", "failed"]
    at: datetime
    # The reply; or, with no type, the reason as text.
    type: str | None = None
    body: bytes | None = None


@dataclass
class ScheduleRow:
    """A task that repeats, and its next occurrence."""

    key: str
    type: str
    body: bytes
    headers: dict[str, str]
    cron: str
    zone: str
    task_id: str
    occurs_at: datetime
    # That time, unless an operator has moved this occurrence.
    due_at: datetime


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
    meta: dict[str, Any]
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
class JournalRow:
    event: str
    at: datetime
    saga_type: str
    key: str
    saga_id: str | None
    type: str | None
    message_id: str | None
    body: bytes | None
    # Any of "effects", "changes", "actor", "reason", "error", "attempt", "task" and "due_at".
    details: dict[str, Any]
    # Set on a saga's last entry, which takes the others with it, and on one of no live saga.
    expires_at: datetime | None = None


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
