"""A saga's journal, as operators see them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class JournalEntry:
    """One thing that happened to a saga. Only a full journal has ``body`` and ``changes``."""

    # Orders the entries.
    seq: int
    event: str
    at: datetime
    saga_type: str
    key: str
    saga_id: str | None
    # Of the message, timeout or task that it is about.
    type: str | None
    message_id: str | None
    body: bytes | None
    # Each field that changed, with its new value in JSON's shapes.
    changes: dict[str, Any] = field(default_factory=dict)
    # What it caused. Each has "effect", and most have "type" and "id".
    effects: list[dict[str, Any]] = field(default_factory=list)
    actor: str | None = None
    reason: str | None = None
    # For a failure: the error, and which attempt it was. For an outcome: the task.
    error: str | None = None
    attempt: int | None = None
    task: str | None = None
    # For a moved timeout: its new time.
    due_at: str | None = None
