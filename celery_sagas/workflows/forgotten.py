"""Holding back the calls of a retried workflow until their earlier runs and undos have ended.

Otherwise an undo could run after the new call, and reverse it.
"""

from functools import cached_property

from celery_sagas.api.workflow import WorkflowState
from celery_sagas.calls.calling import SagaCalls
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.rows import CallRow
from celery_sagas.workflows.strands import Pending


def is_abandoned(call: CallRow) -> bool:
    """Whether it is a workflow's call that is unfinished, though no code waits for it."""
    is_disowned = call.status == "running" and call.meta.is_disowned
    return call.meta.wait is not None and (is_disowned or call.status.startswith("undo"))


class ForgottenCalls:
    def __init__(self, attempt: Attempt, calls: SagaCalls, state: WorkflowState) -> None:
        self._attempt, self._calls, self._state = attempt, calls, state

    def note(self) -> None:
        """Note the calls that are unfinished as the workflow is retried."""
        self._state.flow_forgotten = list({_wait_of(each): None for each in self._abandoned()})
        self._state.flow_delayed = {}

    def delay(self, pending: Pending, task_id: str | None) -> bool:
        """Put the call off if it must wait. Returns whether it must."""
        state, must_wait = self._state, self._must_wait(pending)
        if must_wait:
            state.flow_delayed = state.flow_delayed | {pending.number: task_id}
        return must_wait

    def release(self, pending: dict[int, Pending]) -> dict[int, str | None]:
        """Return the calls that need wait no longer, each with the task id that it keeps."""
        state = self._state
        state.flow_forgotten = list({_wait_of(each): None for each in self._unfinished})
        delayed = {n: id for n, id in state.flow_delayed.items() if n in pending}
        state.flow_delayed = {n: id for n, id in delayed.items() if self._must_wait(pending[n])}
        return {n: id for n, id in delayed.items() if n not in state.flow_delayed}

    def _must_wait(self, pending: Pending) -> bool:
        return bool(self._state.flow_forgotten and {pending.id, pending.wait.label} & self._busy)

    @cached_property
    def _busy(self) -> set[str]:
        """The ids of the unfinished calls, and the names of those that have undos."""
        calls, name_of = self._unfinished, self._attempt.sender().name_of
        ids = {id for each in calls for id in (each.id, each.task_id) if id}
        return ids | {name_of(each.signature) for each in calls if each.undo is not None}

    @cached_property
    def _unfinished(self) -> list[CallRow]:
        waits = set(self._state.flow_forgotten)
        return [each for each in self._abandoned() if _wait_of(each) in waits] if waits else []

    def _abandoned(self) -> list[CallRow]:
        return list(filter(is_abandoned, self._calls.having("running", "undoing", "undo_parked")))


def _wait_of(call: CallRow) -> tuple[int, int]:
    run, number = call.meta.wait or (0, 0)
    return run, number
