"""What happened to a saga, a timeout or a scheduled task."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass
class Event:
    """Describes one thing that happened to a saga, a timeout, a scheduled task or a limit.

    Journals and histories are lists of events, and a signal gets one as ``change``. ``Change`` and
    ``JournalEntry`` are other names for this class. ``body`` and ``changes`` are filled only if the
    saga's journal is ``"full"``.
    """

    # What happened, such as "started", "handled", "completed", "requested" or "triggered".
    event: str
    at: datetime
    saga_type: str
    # The saga's key or, for a scheduled task, that task's key or id.
    key: str | None
    saga_id: str | None
    # The name of the message, timeout or task that the event is about.
    type: str | None = None
    message_id: str | None = None
    timeout_id: str | None = None
    # The timeout's or scheduled task's version.
    version: int | None = None
    trigger_id: str | None = None
    # When the timeout or task is due. For a rejection, the time that was asked for.
    due_at: datetime | None = None
    payload: bytes | None = None
    content_type: str | None = None
    # Set when an operator asked for the change.
    operation_id: str | None = None
    actor: str | None = None
    reason: str | None = None
    # For a rejected change to a timeout: "Reschedule" or "Cancel", and why it was refused.
    requested_change: str | None = None
    rejection: str | None = None
    body: bytes | None = None
    # Each field that changed, with its new value in JSON's shapes.
    changes: dict[str, Any] = field(default_factory=dict)
    # What it caused. Each has "effect", and most have "type" and "id".
    effects: list[dict[str, Any]] = field(default_factory=list)
    # For a failure: the error, and which attempt it was. For an outcome: the task.
    error: str | None = None
    attempt: int | None = None
    task: str | None = None
    # Orders the stored events. It is 0 in what a signal receives.
    seq: int = 0


Change = Event
JournalEntry = Event
