"""Which timeouts, sagas, calls or failed messages are meant. Fields left out match everything."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from celery_sagas.api.calls import CallStatus

SagaStatus = Literal[
    "live", "failed", "paused", "aborting", "waiting", "completed", "aborted", "terminated"
]


@dataclass(frozen=True)
class SagaFilter:
    status: SagaStatus | None = None
    """Live includes failed, paused and aborting. Completed includes aborted and terminated."""
    saga: str | None = None
    key: str | None = None
    where: tuple[str, ...] = ()
    """Each is a lookup and one of its values, as in invoice=A-1."""


@dataclass(frozen=True)
class CallFilter:
    status: CallStatus | None = None
    """Left out, all but those that succeeded or were given up."""
    saga: str | None = None
    key: str | None = None
    older_than: timedelta | None = None


@dataclass(frozen=True)
class FailedFilter:
    type: str | None = None
    error: str | None = None
    """Text that the error contains, in any letter case."""
    failed_after: datetime | None = None
    failed_before: datetime | None = None
    saga: str | None = None
    key: str | None = None
    kind: str | None = None
    """The id of a `FailureKind`."""
    in_traceback: bool = True
    """False looks for `error` only in the cause, which is the line that lists show."""
