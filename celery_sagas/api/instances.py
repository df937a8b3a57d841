"""A saga instance and its journal, as operators see them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from celery_sagas.api.saga import Saga

InstanceStatus = Literal[
    "live", "failed", "paused", "aborting", "completed", "aborted", "terminated"
]


@dataclass(frozen=True)
class Instance:
    saga_type: str
    key: str
    id: str
    status: InstanceStatus
    # It grows with each input and each change. ``edit`` takes it as ``expected_version``.
    version: int
    started_at: datetime | None
    updated_at: datetime | None
    paused_at: datetime | None
    ended_at: datetime | None
    # None once it has ended, or if this process cannot load it.
    state: Saga | None
    # "endpoint", "saga_type", "key", "saga_id" and "call", if another saga called it.
    parent: dict[str, str] | None = None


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
