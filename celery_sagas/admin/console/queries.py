"""The inputs that only the console has, shared by its pages and its API."""

from datetime import datetime
from typing import Any, Literal

from flask import g
from pydantic import AwareDatetime, Field, model_validator

from celery_sagas.admin.console.web.bulk_pages import BulkKind, Many, Previewed, TimeoutsChange
from celery_sagas.admin.console.web.inputs import Change, Input, Reasoned, selection
from celery_sagas.admin.operations import Operations
from celery_sagas.api.calls import Ceilings
from celery_sagas.calls.models import CallFilter
from celery_sagas.calls.operations import MEANINGS as CALL_MEANINGS
from celery_sagas.calls.operations import Action as CallAction
from celery_sagas.calls.operations import CallChange
from celery_sagas.failed.models import FailedFilter
from celery_sagas.instances.changes import MEANINGS, Action, SagaChange
from celery_sagas.instances.models import InstanceFilter
from celery_sagas.limits.listing import SHARES_SHOWN
from celery_sagas.operations.bulk import Order, Preview
from celery_sagas.operations.payloads import as_typed


def operations() -> Operations:
    current: Operations = g.operations
    return current


class SagaKey(Input):
    saga: str
    key: str

    @model_validator(mode="before")
    @classmethod
    def _empty_key_may_be_left_out(cls, given: dict[str, str]) -> dict[str, str]:
        return {"key": "", **given}


class OfType(Input):
    type: str | None = None


class Resume(Change):
    shift_timeouts: bool = Field(False, description="Put its timeouts off by the pause's length.")


class Edit(Change):
    fields: dict[str, Any] = Field({}, description="The fields to set. The others stay.")
    state: str | dict[str, Any] | None = Field(None, description="Or else a whole new state.")


_UNDO = "Whether to run the forgotten steps' undos, or drop them. Needed if there are any."


class ToStep(Input):
    to: int | str = Field(union_mode="left_to_right", description="A step's number or name.")


class Rewind(Change, ToStep):
    undo: bool | None = Field(None, description=_UNDO)
    force: bool = Field(False, description="Rewind although the preview has `needs_force`.")


class Erase(SagaKey, Reasoned):
    pass


class SagasMany(InstanceFilter, Many):
    action: Action
    shift_timeouts: bool = False
    to: str | None = Field(None, description="For a rewind: the step's name.")
    undo: bool | None = Field(None, description=_UNDO)

    def change(self) -> SagaChange:
        raise NotImplementedError

    def preview(self, as_of: datetime) -> Preview[Any]:
        return operations().sagas.preview(selection(InstanceFilter, self), self.change(), as_of)

    def order(self, as_of: datetime) -> Order:
        return operations().sagas.order(selection(InstanceFilter, self), self.change(), as_of)


class SagasChange(SagasMany):
    fields: dict[str, Any] = Field({}, description="For an edit: the fields to set.")

    def change(self) -> SagaChange:
        return SagaChange(self.action, self.shift_timeouts, self.fields, None, self.to, self.undo)


class SagasForm(SagasMany):
    # A field=value on each line.
    assignments: str = ""

    def is_complete(self) -> bool:
        return bool({"edit": self.assignments, "rewind": self.to}.get(self.action, True))

    def change(self) -> SagaChange:
        lines = [line for line in self.assignments.splitlines() if line.strip()]
        fields = operations().sagas.fields(self.saga, lines) if lines else {}
        return SagaChange(self.action, self.shift_timeouts, fields, None, self.to, self.undo)


class ApplyToSagas(SagasChange, Previewed):
    pass


class Resolve(Reasoned):
    result: Any = Field(None, description="What the task returned.")


class Fail(Reasoned):
    error: str | None = Field(None, description="The error that the saga is given.")


class SetLimit(Reasoned):
    """A value that is left out stays as it is. Null, or "none", lifts one."""

    rate: str | float | None = Field(None, description="Starts in all, such as 10/s.")
    rate_per_share: str | float | None = None
    concurrency: str | int | None = None
    concurrency_per_share: str | int | None = None

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(Ceilings.model_fields), exclude_unset=True)


class OfShare(Reasoned):
    share: str | None = Field(None, description="Left out, the whole limit.")


class Shares(Input):
    shares: int = Field(SHARES_SHOWN, ge=0, description="How many of a limit's shares to give.")


class FailedPageFilter(FailedFilter):
    """A page looks only in what its list shows, unless asked to look further."""

    in_traceback: bool = False


class Entry(Input):
    entry: int | None = Field(
        None, ge=0, lt=2**63, description="One of the entries with this id. Left out, all of them."
    )


class Decision(Entry, Reasoned):
    expected_failed_at: AwareDatetime | None = Field(
        None, description="The `failed_at` that you saw. Any other gives 409."
    )


class Retry(Decision):
    body: str | dict[str, Any] | None = Field(None, description="To replace the message's own.")
    force: bool = Field(
        False, description="Retry although the entry has `dropped_by` or `needs_force`."
    )


class FailedChange(FailedFilter, Many):
    action: Literal["retry", "discard"]

    def preview(self, as_of: datetime) -> Preview[Any]:
        return operations().failed.preview(selection(FailedFilter, self), self.action, as_of)

    def order(self, as_of: datetime) -> Order:
        return operations().failed.order(selection(FailedFilter, self), self.action, as_of)


class FailedForm(FailedChange):
    in_traceback: bool = False


class CallsChange(CallFilter, Many):
    action: CallAction
    result: Any = Field(None, description="For a resolve: what each task returned.")
    error: str | None = Field(None, description="For a fail: the error that each saga is given.")

    def change(self) -> CallChange:
        result = None if self.result is None else as_typed(self.result)
        return CallChange(self.action, result, self.error)

    def preview(self, as_of: datetime) -> Preview[Any]:
        return operations().calls.preview(selection(CallFilter, self), as_of)

    def order(self, as_of: datetime) -> Order:
        return operations().calls.order(selection(CallFilter, self), self.change(), as_of)


class CallsForm(CallsChange):
    # As JSON text.
    result: str | None = None

    def change(self) -> CallChange:
        return CallChange(self.action, self.result, self.error)


class ApplyToCalls(CallsChange, Previewed):
    pass


class ApplyToTimeouts(TimeoutsChange, Previewed):
    pass


class ApplyToFailed(FailedChange, Previewed):
    pass


SAGAS = BulkKind("sagas", "sagas", InstanceFilter, SagasForm, MEANINGS)
CALLS = BulkKind("calls", "calls", CallFilter, CallsForm, CALL_MEANINGS)
FAILED = BulkKind(
    "failed",
    "failed messages",
    FailedPageFilter,
    FailedForm,
    {
        "retry": "Each goes back in line. Any that fails again returns to the list.",
        "discard": "They will never be handled. This cannot be undone.",
    },
)
