"""What the queries return. Times are aware and in UTC."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

T = TypeVar("T")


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
