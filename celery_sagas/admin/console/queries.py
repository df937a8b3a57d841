"""The inputs that only the console has, shared by its pages and its API."""

from datetime import datetime
from typing import Any, Literal

from flask import g
from pydantic import AwareDatetime, Field, model_validator

from celery_sagas.admin.console.web.bulk_pages import BulkKind, Many, Previewed, TimeoutsChange
from celery_sagas.admin.console.web.inputs import Input, typed_time
from celery_sagas.admin.operations import FailedFilter, Operations, Preview, SagaFilter
from celery_sagas.admin.operations.bulk import Order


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
    key: str

    @model_validator(mode="before")
    @classmethod
    def _empty_key_may_be_left_out(cls, given: dict[str, str]) -> dict[str, str]:
        return {"key": "", **given}


class FailedQuery(Input):
    type: str | None = None
    error: str | None = Field(None, description="Text that the error contains.")
    in_traceback: bool = Field(True, description="False looks for it only in the error's cause.")
    kind: str | None = Field(None, description="The id of a kind of failure, as a preview lists.")
    saga: str | None = None
    key: str | None = Field(None, description="The whole key of the saga that it is for.")
    failed_after: str | None = None
    failed_before: str | None = None

    def where(self) -> FailedFilter:
        after, before = typed_time(self.failed_after), typed_time(self.failed_before)
        rest = self.model_dump(include={"saga", "key", "kind", "in_traceback"})
        return FailedFilter(self.type, self.error, after, before, **rest)


class FailedSearch(FailedQuery):
    """A page looks only in what its list shows, unless asked to look further."""

    in_traceback: bool = False


class Entry(Input):
    entry: int | None = Field(
        None, ge=0, lt=2**63, description="One of the entries with this id. Left out, all of them."
    )


class Decision(Entry):
    expected_failed_at: AwareDatetime | None = Field(
        None, description="The `failed_at` that you saw. Any other gives 409."
    )


class Retry(Decision):
    body: str | dict[str, Any] | None = Field(None, description="To replace the message's own.")
    allow_ended: bool = Field(True, description="False gives 409 if an ended saga would drop it.")


class FailedChange(FailedQuery, Many):
    action: Literal["retry", "discard"]

    def preview(self, as_of: datetime) -> Preview[Any]:
        return operations().failed.preview(self.where(), self.action, as_of)

    def order(self, as_of: datetime) -> Order:
        return operations().failed.order(self.where(), self.action, as_of)


class FailedForm(FailedChange):
    in_traceback: bool = False


class ApplyToTimeouts(TimeoutsChange, Previewed):
    pass


class ApplyToFailed(FailedChange, Previewed):
    pass


FAILED = BulkKind(
    "failed",
    "failed messages",
    FailedSearch,
    FailedForm,
    {
        "retry": "Each goes back in line. Any that fails again returns to the list.",
        "discard": "They will never be handled. This cannot be undone.",
    },
)
