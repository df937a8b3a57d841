"""The inputs that only the console has, shared by its pages and its API."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from flask import g
from pydantic import AwareDatetime, Field

from celery_sagas.admin.console.web.inputs import Input, Move, Reasoned, TimeoutQuery, typed_time
from celery_sagas.admin.operations import (
    BulkChange,
    FailedFilter,
    Operations,
    Progress,
    SagaFilter,
)

# How long one request works on a bulk change: well inside any proxy's or WSGI server's limit.
SLICE_SECONDS = 2.0


def operations() -> Operations:
    current: Operations = g.operations
    return current


class SagaQuery(Input):
    status: Literal["live", "completed", "waiting"] | None = None
    saga: str | None = None
    key: str | None = None

    def where(self) -> SagaFilter:
        return SagaFilter(**self.model_dump())


class SagaKey(Input):
    saga: str
    key: str = ""


class FailedQuery(Input):
    type: str | None = None
    error: str | None = Field(None, description="Text that the error contains.")
    failed_after: str | None = None
    failed_before: str | None = None

    def where(self) -> FailedFilter:
        after, before = typed_time(self.failed_after), typed_time(self.failed_before)
        return FailedFilter(self.type, self.error, after, before)


class Retry(Input):
    body: str | dict[str, Any] | None = Field(None, description="To replace the message's own.")


class Previewed(Input):
    as_of: AwareDatetime = Field(description="From the preview. Anything newer is left alone.")


class TimeoutsChange(TimeoutQuery, Move):
    action: Literal["reschedule", "trigger", "cancel"]
    run: str = Field("", description="A new name, to make a change again that was made before.")

    def change(self) -> BulkChange:
        return BulkChange(self.action, **self.times(), run=self.run)


class ApplyToTimeouts(TimeoutsChange, Previewed, Reasoned):
    def batches(self) -> Iterator[Progress]:
        bulk = operations().bulk
        return bulk.apply(self.where(), self.change(), as_of=self.as_of, reason=self.reason)


class ApplyToFailed(FailedQuery, Previewed):
    action: Literal["retry", "discard"]

    def batches(self) -> Iterator[Progress]:
        failed = operations().failed
        apply = failed.retry_all if self.action == "retry" else failed.discard_all
        return apply(self.where(), as_of=self.as_of)


def work_on(change: ApplyToTimeouts | ApplyToFailed) -> tuple[Progress, bool]:
    """Work for one slice of time. Return what it changed, and whether that was all."""
    # "+2h" must mean the same instant in the preview and in every slice.
    g.typed_at = change.as_of
    deadline, progress = time.monotonic() + SLICE_SECONDS, Progress()
    for progress in change.batches():
        if progress.changed and time.monotonic() > deadline:
            return progress, False
    return progress, True
