"""What a called task's success, failure or silence does to its call."""

from collections.abc import Callable
from types import MappingProxyType

from celery_sagas.api.message import TaskFailed
from celery_sagas.core.decide import Attempt
from celery_sagas.core.effects import DropDeadline
from celery_sagas.core.route import Outcome, decode
from celery_sagas.core.rows import CallRow, but
from celery_sagas.features.calls import SagaCalls, deadline_id

# Gives a live saga the outcome: with "on_success" or "on_failure", and the call.
Tell = Callable[[str, CallRow], None]


def settle(attempt: Attempt, outcome: Outcome, tell: Tell) -> str | None:
    """Returns why the outcome belongs in the failed list, if it does."""
    draft = attempt.draft
    call = draft.call(str(attempt.row.saga_id), outcome.call_id)
    if call is None or call.attempt != outcome.attempt:
        return None
    attempt.headers = MappingProxyType(call.headers)
    if call.meta["timeout"] is not None:
        # A task that was only slow no longer needs an operator for its silence.
        slow = outcome.succeeded and call.status != "running"
        hashed = call.meta.get("hashed") == call.attempt
        draft.add(DropDeadline(outcome.address.key, deadline_id(call), hashed, slow))
    settling = _Settling(attempt, outcome, call, tell)
    problem = settling.of_undo() if call.status.startswith("undo") else settling.of_task()
    saga = draft.sagas[outcome.address]
    if saga.status == "aborting" and saga.id == call.saga_id:
        SagaCalls(attempt, outcome.address).continue_abort()
    return problem


def failure_in_brief(body: bytes) -> str:
    """A TaskFailed's task and exception. The error's text may be personal, so it stays out."""
    failure = decode(TaskFailed, body)
    assert isinstance(failure, TaskFailed)
    if failure.timed_out:
        return f"The task {failure.task} gave no outcome in time."
    name, colon, _ = failure.error.partition(":")
    cause = f" with {name}" if colon and name.isidentifier() else ""
    return f"The task {failure.task} failed{cause}."


class _Settling:
    def __init__(self, attempt: Attempt, outcome: Outcome, call: CallRow, tell: Tell) -> None:
        saga = attempt.draft.sagas[outcome.address]
        self._attempt = attempt
        self._outcome = outcome
        self._call = call
        self._calls = SagaCalls(attempt, outcome.address)
        self._live = saga.is_live(call.saga_id)
        self._ended = saga.id != call.saga_id or saga.status == "completed"
        self._tell = tell

    def of_undo(self) -> str | None:
        call, outcome = self._call, self._outcome
        if outcome.succeeded or outcome.decision == "discard":
            self._calls.delete(call)
        elif call.status == "undoing":
            self._calls.save(call, status="undo_parked")
            return self._problem("The undo", "Retrying runs it again, then the remaining undos")
        elif outcome.decision == "retry":
            self._calls.undo(call)
        return None

    def of_task(self) -> str | None:
        call, decision = self._call, self._outcome.decision
        if self._outcome.succeeded:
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
            newest = self._attempt.draft.calls_of(call.saga_id, "succeeded", most=1)
            position = newest[0].position + 1 if newest else 1
            self._calls.save(call, status="succeeded", position=position)
        if not given_up:
            self._tell_saga("on_success")

    def _failure(self) -> str | None:
        outcome, aborting = self._outcome, not (self._live or self._ended)
        moot = aborting or outcome.decision == "discard" or (self._ended and outcome.deadline)
        if "on_failure" in self._call.meta or moot:
            self._give_up()
            self._tell_saga("on_failure")
            return None
        self._calls.save(self._call, status="parked", abandoned_at=None)
        return self._problem("The task", "Its call has no on_failure. Retrying runs it again")

    def _give_up(self) -> None:
        if self._call.undo is None or self._ended:
            self._calls.delete(self._call)
        else:
            self._calls.save(self._call, status="silent")

    def _tell_saga(self, option: str) -> None:
        if self._live and self._outcome.decision != "discard":
            self._tell(option, self._call)

    def _problem(self, what: str, advice: str) -> str:
        failure = decode(TaskFailed, self._attempt.row.body)
        assert isinstance(failure, TaskFailed)
        return f"{what} {failure.task} failed. {advice}; discarding skips it.\n{failure.error}"
