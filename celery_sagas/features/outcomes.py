"""What a call's success, failure or silence does to it; and what its child's start does."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from celery_sagas.api.message import TaskFailed
from celery_sagas.core.decide import Attempt
from celery_sagas.core.draft import Draft
from celery_sagas.core.route import Outcome, decode
from celery_sagas.core.rows import Address, CallRow, but
from celery_sagas.core.sender import is_child
from celery_sagas.features.calls import SagaCalls, without
from celery_sagas.features.endings import SagaEnding

# Gives a live saga the outcome: with "on_success" or "on_failure", and the call.
Tell = Callable[[str, CallRow], None]


def settle(attempt: Attempt, outcome: Outcome, tell: Tell) -> str | None:
    """Returns why the outcome belongs in the failed list, if it does."""
    draft = attempt.draft
    call = draft.call(str(attempt.row.saga_id), outcome.call_id)
    if call is None or call.attempt != outcome.attempt:
        return None
    attempt.headers = MappingProxyType(call.headers)
    settling = _Settling(attempt, outcome, call, tell)
    problem = settling.of_undo() if call.status.startswith("undo") else settling.of_task()
    saga = draft.sagas[outcome.address]
    if saga.status == "aborting" and saga.id == call.saga_id:
        SagaEnding(draft, outcome.address, attempt.cause).continue_abort()
    return problem


def note_child(draft: Draft, address: Address, saga_id: str, notice: dict[str, Any]) -> None:
    """A child has started. If its parent has aborted meanwhile, so must the child."""
    call, saga = draft.find_call(saga_id, notice["call"]), draft.sagas[address]
    awaited = call and (call.status in ("running", "undoing") or "unknown" in call.meta)
    if not (call and awaited and call.attempt == notice["attempt"]):
        return
    calls, call = SagaCalls(draft, address), but(call, meta=call.meta | {"child": notice["child"]})
    calls.save(call)
    aborting = "disowned" in call.meta or (saga.id == saga_id and saga.status == "aborting")
    # Only an abort leaves a call both abandoned and silent.
    if call.status != "undoing" and (aborting or (call.abandoned_at and call.status == "silent")):
        calls.abort_child(call)


class _Settling:
    def __init__(self, attempt: Attempt, outcome: Outcome, call: CallRow, tell: Tell) -> None:
        saga = attempt.draft.sagas[outcome.address]
        self._attempt = attempt
        self._outcome = outcome
        self._call = call
        self._calls = SagaCalls(attempt.draft, outcome.address)
        self._live = saga.is_live(call.saga_id)
        self._ended = saga.id != call.saga_id or saga.status == "completed"
        self._tell = tell
        # A task that was only slow no longer needs an operator for its silence.
        self._calls.drop_deadline(call, failed=outcome.succeeded and call.status != "running")

    def of_undo(self) -> str | None:
        call, outcome = self._call, self._outcome
        if outcome.succeeded or outcome.decision == "discard":
            self._calls.delete(call)
        elif call.status == "undoing":
            if outcome.deadline:
                self._calls.time_out(call)
            self._calls.save(call, status="undo_parked")
            return self._problem("The undo", "Retrying runs it again, then the remaining undos")
        elif outcome.decision == "retry":
            self._calls.undo(call)
        return None

    def of_task(self) -> str | None:
        outcome, decision = self._outcome, self._outcome.decision
        doubted = "unknown" in self._call.meta
        if doubted and not (outcome.deadline or outcome.unknown):
            self._calls.drop_precaution(self._call)
            self._call = but(self._call, meta=without(self._call.meta, "unknown"))
            self._calls.save(self._call)
        call = self._call
        if outcome.succeeded:
            self._success()
        elif call.status == "running":
            return self._failure()
        elif call.status == "parked" and decision == "retry" and (self._live or self._ended):
            self._calls.run(call)
        elif call.status == "parked" and decision:
            self._give_up()
        return None

    def _success(self) -> None:
        if self._call.status == "succeeded":
            return
        call = but(self._call, result=self._outcome.result)
        given_up = call.status == "silent"
        if call.undo is None or (self._ended and not given_up):
            self._calls.delete(call)
        elif self._ended:
            self._calls.undo(call)
        else:
            self._calls.save(call, status="succeeded", position=self._calls.next_position(call))
        if not given_up:
            self._tell_saga("on_success")

    def _failure(self) -> str | None:
        call, outcome, aborting = self._call, self._outcome, not (self._live or self._ended)
        if self._calls.time_out(call) if outcome.deadline else outcome.unknown:
            position = self._calls.next_position(call) if "if_unknown" in call.meta else 0
            self._call = but(call, meta=call.meta | {"unknown": True}, position=position)
        moot = aborting or outcome.decision == "discard" or (self._ended and outcome.deadline)
        if "on_failure" in call.meta or moot:
            self._give_up()
            self._tell_saga("on_failure")
            return None
        self._calls.save(self._call, status="parked", abandoned_at=None)
        return self._problem("The task", "Its call has no on_failure. Retrying runs it again")

    def _give_up(self) -> None:
        call = self._call
        # A child that has timed out lives on, and is still to be aborted with its parent.
        matters = call.undo is not None or ("unknown" in call.meta and is_child(call.signature))
        if matters and not self._ended:
            self._calls.save(call, status="silent")
        else:
            self._calls.delete(call)

    def _tell_saga(self, option: str) -> None:
        if self._live and self._outcome.decision != "discard":
            self._tell(option, self._call)

    def _problem(self, what: str, advice: str) -> str:
        failure = decode(TaskFailed, self._attempt.row.body)
        assert isinstance(failure, TaskFailed)
        return f"{what} {failure.task} failed. {advice}; discarding skips it.\n{failure.error}"
