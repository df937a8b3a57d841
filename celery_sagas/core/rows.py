"""What is stored, as plain objects. Their fields are named like the tables' columns."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

Kind = Literal[
    "message",  # for every receiver of its type, found by key
    "event",  # the same, but published by a process that knew of no receiver: none is fine
    "share",  # one saga's share of a message that came before the saga started
    "reply",  # for the saga with that id, and for plain handlers
    "timeout",  # fires the timeout whose trigger id is the message id
    "outcome",  # how a called task ended
    "request",  # an operator's timeout change, from the satellite
    "unreadable",  # broker input that could not be parsed, kept for the failed list
    "outgoing",  # an outbox row that the broker refused, kept for the failed list
]


class SagaRef(NamedTuple):
    saga_type: str
    key: str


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
    announced: bool = False


@dataclass(kw_only=True)
class StoredMessage(MessageRow):
    seq: int
    ordered_at: datetime
    attempts: int
    # Delayed retries used.
    rounds: int
    # Claims that were never handed back. Above 1, an earlier claimant may have died.
    claims: int
    # Runs alone that never returned, and runs alone that lost their database connection.
    deaths: int
    disconnects: int
    # Times that it stepped back without an attempt being charged.
    deferrals: int
    error: str | None
    failed_at: datetime | None


@dataclass
class SagaRow:
    saga_type: str
    key: str
    id: str
    # "new" exists only inside a transaction, as the lock on a key that has no saga.
    status: Literal["new", "live", "aborting", "completed"] = "new"
    state: bytes | None = None
    state_version: int = 0
    timeout_count: int = 0
    # "originator": where reply_to_originator goes. "then": what an abort publishes at its end.
    # "calls": it has called a task.
    meta: dict[str, Any] = field(default_factory=dict)
    started_at: datetime | None = None
    updated_at: datetime | None = None
    completed_at: datetime | None = None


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
    # "on_success", "on_failure" and "timeout", as given to ctx.call.
    meta: dict[str, Any]
    headers: dict[str, str]
    result: bytes | None = None
    # The order in which the saga's calls succeeded.
    position: int = 0
    # Set if its saga ended while an outcome could still matter.
    abandoned_at: datetime | None = None
