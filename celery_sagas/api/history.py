"""What happened to a saga or one of its timeouts."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

Event = Literal[
    # To a timeout. "ended" means that its saga completed or aborted first.
    "requested",
    "rescheduled",
    "cancelled",
    "triggered",
    "rejected",
    "ended",
    # To a saga. "late" and "ignored" are messages that found it completed and not started.
    "started",
    "handled",
    "aborted",
    "completed",
    "late",
    "ignored",
    # A message that was not handled, as the time given in expires= had passed.
    "expired",
]


@dataclass
class Change:
    """One entry of the history, and what signals receive as ``change``."""

    event: Event
    at: datetime
    saga_type: str
    key: str | None
    saga_id: str | None
    # The timeout's type or, for what happened to a saga, the type of the message.
    type: str | None = None
    message_id: str | None = None
    timeout_id: str | None = None
    version: int | None = None
    trigger_id: str | None = None
    # For a rejection, the time that was asked for.
    due_at: datetime | None = None
    payload: bytes | None = None
    content_type: str | None = None
    # These three are set when an operator asked for the change.
    operation_id: str | None = None
    actor: str | None = None
    reason: str | None = None
    # For a rejection: "Reschedule" or "Cancel", and why it was refused.
    requested_change: str | None = None
    rejection: str | None = None
