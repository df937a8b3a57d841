"""What the command line and the console need of calls, beyond ``sagas.calls``."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Literal

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_size
from celery_sagas.calls.listing import DEFAULT_ERROR, CallList, missing, read
from celery_sagas.calls.models import Call, CallFilter
from celery_sagas.calls.search import CallSearch
from celery_sagas.calls.settling import LockedCalls, Settler
from celery_sagas.engine.rows import Cause
from celery_sagas.operations.base import ForOperator, Writing
from celery_sagas.operations.bulk import (
    CHANGED,
    SAMPLE,
    SELECTED_AT_ONCE,
    LeftAlone,
    Order,
    Preview,
    Target,
)
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.names import Names, check_text
from celery_sagas.operations.payloads import typed_result
from celery_sagas.runtime import Runtime

Action = Literal["retry", "resolve", "fail"]
_IS_FINAL = (
    "A task that has not started never runs, even a scheduled one. This cannot be taken back."
)
MEANINGS: dict[str, str] = {
    "retry": "Each is sent again. One that is running, or waits for its limit, is left alone.",
    "resolve": "Each saga is told that its call succeeded. " + _IS_FINAL,
    "fail": "Each saga is told that its call failed. " + _IS_FINAL,
}


@dataclass(frozen=True)
class CallChange:
    action: Action
    result: str | None = None
    """For a resolve: what the task returned, as JSON."""
    error: str | None = None
    """For a fail: the error that the saga is given."""

    def __post_init__(self) -> None:
        if self.result is not None and self.action != "resolve":
            raise InvalidArgument("Only a resolve takes a result.")
        if self.error is not None and self.action != "fail":
            raise InvalidArgument("Only a fail takes an error.")
        typed_result(self.result)
        check_text("The error", self.error or "")

    def make(self, settler: Settler) -> None:
        if self.action == "resolve":
            settler.resolve(typed_result(self.result))
        elif self.action == "fail":
            settler.fail(self.error or DEFAULT_ERROR)
        else:
            settler.retry()


class CallOperations(ForOperator, CallList):
    def detail(self, id: str) -> Call:
        """Return the call whose id was typed, or raise ``NotFound``."""
        if (call := self.get(id)) is None:
            raise missing(id)
        return call

    def change(self, id: str, change: CallChange, *, reason: str | None = None) -> None:
        self._change(id, self._cause(None, reason), change.make)

    def preview(self, where: CallFilter, as_of: datetime) -> Preview[Call]:
        """What `order` would select. `as_of` is a moment ago, by the database's clock."""
        found = self._selection(where, as_of)
        sample = list(islice(found, SAMPLE))
        return Preview(len(sample) + sum(1 for _ in found), sample, as_of)

    def order(self, where: CallFilter, change: CallChange, as_of: datetime) -> Order:
        as_of = times.instant(as_of, "as_of")
        check_size("The result", len(change.result or ""), self._runtime.settings.max_bytes)
        targets = ((each.id, _revision(each)) for each in self._selection(where, as_of))
        details = {name: text for name in ("result", "error") if (text := getattr(change, name))}
        return Order("calls", change.action, where, as_of, targets, details)

    def _selection(self, where: CallFilter, as_of: datetime) -> Iterator[Call]:
        search, after = CallSearch(self._names, where, as_of, is_previewed=True), None
        while True:
            with self._runtime.connect() as store:
                found = read(self._runtime, store, search, after, SELECTED_AT_ONCE)
            if not found:
                return
            yield from (each for each in found if not each.outcome)
            after = found[-1].id


def change_calls(
    runtime: Runtime, writing: Writing, row: BulkRow, targets: list[Target]
) -> list[LeftAlone]:
    (draft, store), marks = writing, dict(targets)
    change = CallChange(row.action, **row.details)  # type: ignore[arg-type]
    search = CallSearch(Names(runtime.registry), CallFilter(), draft.now, list(marks))
    by, left = Cause(actor=row.actor, reason=row.reason), dict.fromkeys(marks, CHANGED)
    locked = LockedCalls(runtime, draft, store, read(runtime, store, search, None, None), by)
    # They are read again, now that their sagas are locked.
    for call in read(runtime, store, search, None, None):
        if _revision(call) != marks[call.id] or not (settler := locked.settler_for(call)):
            continue
        if change.action == "resolve" and call.undo_if_resolved:
            left[call.id] = f"Resolving it would run {call.undo_if_resolved}, so do that by itself."
            continue
        before = len(draft.effects)
        try:
            change.make(settler)
            del left[call.id]
        except InvalidArgument as refusal:
            draft.undo(before)
            left[call.id] = str(refusal)
    return [LeftAlone(*each) for each in left.items()]


def _revision(call: Call) -> str:
    return f"{call.status} {call.since.isoformat()}"
