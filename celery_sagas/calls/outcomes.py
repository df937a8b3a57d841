"""Applying a success, a failure, a deadline or the start of a child to the call it is for."""

from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from celery_sagas.api.message import TaskFailed
from celery_sagas.calls.calling import SagaCalls
from celery_sagas.calls.overruled import is_overruled, why_not_again
from celery_sagas.calls.undos import SagaUndos, matters_once_given_up
from celery_sagas.engine import journal, reports
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.route import Outcome, decode
from celery_sagas.engine.rows import Address, CallRow, but
from celery_sagas.engine.sender import is_child

# Gives a live saga the outcome: with "on_success" or "on_failure", the call, and the body.
Tell = Callable[[str, CallRow, bytes], None]


def settle(attempt: Attempt, outcome: Outcome, call: CallRow, tell: Tell) -> str | None:
    """Apply the outcome to its call. Returns why it belongs in the failed list, if it does."""
    attempt.headers = MappingProxyType(call.headers)
    arrival = _ArrivedOutcome(attempt, outcome, call, tell)
    return arrival.apply_to_undo() if call.status.startswith("undo") else arrival.apply_to_task()


def note_child(draft: Draft, address: Address, saga_id: str, notice: dict[str, Any]) -> None:
    """Record on its call that a child has started, and abort it if it is no longer wanted."""
    call, saga = draft.find_call(saga_id, notice["call"]), draft.sagas[address]
    awaited = call and (call.status in ("running", "undoing") or call.meta.is_unknown)
    if not (call and awaited and call.attempt == notice["attempt"]):
        return
    calls, call = SagaCalls(draft, address), but(call, child=notice["child"])
    calls.save(call)
    is_over = saga.id == saga_id and saga.status == "aborting" and call.status != "running"
    is_left = call.abandoned_at and call.status == "given_up"
    if call.status != "undoing" and (call.meta.is_disowned or is_over or is_left):
        calls.abort_child(call)


class _ArrivedOutcome:
    """A success, failure or deadline that has reached its call, whose saga is locked."""

    def __init__(self, attempt: Attempt, outcome: Outcome, call: CallRow, tell: Tell) -> None:
        saga = attempt.draft.sagas[outcome.address]
        self._attempt, self._draft = attempt, attempt.draft
        self._outcome, self._body = outcome, attempt.row.body
        self._call = call
        self._calls = SagaUndos(attempt.draft, outcome.address)
        self._ended = saga.id != call.saga_id or saga.status == "completed"
        self._is_aborting = not self._ended and saga.status == "aborting"
        # Whether any code waits for this outcome.
        self._is_awaited = saga.runs_code(call.saga_id) and not call.meta.is_disowned
        self._tell = tell
        # An abort undoes a late success in its turn, like any other.
        self._is_overruled = is_overruled(call) and (self._is_awaited or not self._is_aborting)
        # A task that was only slow no longer needs an operator for its silence.
        was_slow = outcome.succeeded and call.status != "running" and not self._is_overruled
        self._calls.drop_deadline(call, failed=was_slow)

    def apply_to_undo(self) -> str | None:
        call, outcome = self._call, self._outcome
        if outcome.succeeded or outcome.decision == "discard" or outcome.has_lost_result:
            self._calls.delete(call)
        elif call.status == "undoing":
            if outcome.deadline:
                self._calls.time_out(call)
            self._calls.save(call, status="undo_parked")
            rest = ", then the remaining undos" if self._is_aborting else ""
            return self._problem("The undo", f"Retrying runs it again{rest}")
        elif outcome.decision == "retry":
            self._calls.undo(call)
        return None

    def apply_to_task(self) -> str | None:
        outcome, decision = self._outcome, self._outcome.decision
        is_failure = not (outcome.succeeded or outcome.has_lost_result)
        if is_failure and (self._call.status == "running" or self._call.meta.is_unknown):
            # The call may outlive its saga, so it keeps no more of the error than a journal does.
            saga_type, error = outcome.address.saga_type, reports.error_in(self._body)
            error = journal.error_line(self._draft, saga_type, error) or "Error"
            meta = replace(self._call.meta, error=error)
            self._call = but(self._call, meta=meta)
        was_unknown = self._call.meta.is_unknown and not decision
        if was_unknown and (outcome.has_lost_result or not (outcome.deadline or outcome.unknown)):
            self._calls.drop_parked_undo(self._call)
            self._call = but(self._call, meta=replace(self._call.meta, is_unknown=False))
            self._calls.save(self._call)
        call = self._call
        if call.status == "parked" and decision and not outcome.succeeded:
            if decision != "retry" or self._is_aborting:
                self._give_up()
            elif why := why_not_again(self._draft, call):
                return self._problem("The task", f"It was not retried, since {why}")
            else:
                self._calls.run(call)
        elif outcome.succeeded and call.meta.has_late_success:
            return None
        elif outcome.succeeded and self._is_overruled:
            self._calls.undo_overruled(call, outcome.result)
        elif outcome.has_lost_result or self._is_too_large():
            return self._lost_result()
        elif outcome.succeeded:
            self._success()
        elif call.status == "running":
            return self._failure()
        return None

    def _is_too_large(self) -> bool:
        """Whether a workflow could not record the result. If so, the body becomes a lost result.

        A class saga's oversized result goes to the failed list instead, to be edited.
        """
        most, is_told = self._draft.setup.settings.max_bytes, self._is_awaited
        if not (is_told and self._outcome.succeeded and self._call.meta.wait):
            return False
        if self._call.status != "running" or len(self._body) <= most:
            return False
        problem = f"it is {len(self._body)} bytes, over the limit of {most} (sagas_max_bytes)."
        self._body = reports.lost_result(self._calls.address_of(self._call), problem).row.body
        return True

    def _success(self) -> None:
        if self._call.status == "succeeded":
            return
        call = but(self._call, result=self._outcome.result)
        is_wanted = call.status != "given_up" and not call.meta.is_disowned
        if call.undo is None or (self._ended and is_wanted):
            self._calls.delete(call)
        elif is_wanted or self._is_aborting:
            self._calls.save(call, status="succeeded", position=self._calls.next_position(call))
        else:
            self._calls.undo_abandoned(call)
        if is_wanted:
            self._tell_saga("on_success")

    def _lost_result(self) -> str | None:
        """Handle a success whose result is gone: the code sees a failure, but the undo is kept."""
        call = self._call
        if call.status == "succeeded" or call.meta.has_succeeded:
            return None
        meta = replace(call.meta, has_succeeded=True)
        if call.undo is not None:
            takes_result = self._calls.takes_result(call.undo)
            meta = replace(meta, if_unknown="park" if takes_result else "undo")
        self._call = self._calls.as_unknown(but(call, meta=meta))
        if call.status == "running":
            return self._fail()
        self._give_up()
        return None

    def _failure(self) -> str | None:
        call, outcome = self._call, self._outcome
        if self._calls.time_out(call) if outcome.deadline else outcome.unknown:
            call = self._calls.as_unknown(call)
        if outcome.deadline and call.meta.limit and not is_child(call.signature):
            call = but(call, meta=replace(call.meta, is_overruled=True))
        self._call = call
        return self._fail()

    def _fail(self) -> str | None:
        call, outcome = self._call, self._outcome
        is_unwanted = self._is_aborting or call.meta.is_disowned or outcome.decision == "discard"
        if call.meta.on_failure or is_unwanted or (self._ended and outcome.deadline):
            self._give_up(tells=True)
            return None
        self._calls.save(call, status="parked", abandoned_at=None)
        return self._problem("The task", "Its call has no on_failure. Retrying runs it again")

    def _give_up(self, *, tells: bool = False) -> None:
        calls, call = self._calls, self._call
        was_abandoned = call.status == "given_up" or call.meta.is_disowned
        if not matters_once_given_up(call) or (self._ended and not was_abandoned):
            calls.delete(call)
        else:
            calls.save(calls.abandon(call) if call.meta.is_unknown else call, status="given_up")
        if tells:
            self._tell_saga("on_failure")
        # While the saga lives, an outcome that is unknown may yet come.
        saga, left = (
            self._draft.sagas[self._outcome.address],
            self._draft.call(call.saga_id, call.id),
        )
        is_due = self._ended or (call.meta.has_succeeded and saga.status == "live")
        if left and left.status == "given_up" and is_due:
            calls.settle_unknown_outcome(left)

    def _tell_saga(self, option: str) -> None:
        if self._is_awaited and self._outcome.decision != "discard":
            self._tell(option, self._call, self._body)

    def _problem(self, what: str, advice: str) -> str:
        failure = decode(TaskFailed, self._body)
        assert isinstance(failure, TaskFailed)
        return f"{what} {failure.task} failed. {advice}; discarding skips it.\n{failure.error}"
