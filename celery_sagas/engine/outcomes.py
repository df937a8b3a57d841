"""What a called task's success, failure or silence does to its saga."""

from functools import partial
from types import MappingProxyType

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, UnknownType, Unrecoverable
from celery_sagas.api.limits import check_size
from celery_sagas.api.message import TaskFailed
from celery_sagas.core.rows import CallRow
from celery_sagas.engine.calls import SagaCalls, deadline_id
from celery_sagas.engine.handling import Handling
from celery_sagas.engine.instance import Instance
from celery_sagas.engine.plan import decode


def deliver(handling: Handling, instance: Instance) -> str | None:
    """Returns why the outcome belongs in the failed list, if it does."""
    row = handling.row
    call = handling.unit.store.calls.get(row.meta["call"])
    if call is None or call.attempt != row.meta["attempt"]:
        return None
    handling.headers = MappingProxyType(call.headers)
    outcome = _Outcome(handling, instance, call)
    outcome.end_deadline()
    problem = outcome.of_undo() if call.status.startswith("undo") else outcome.of_task()
    if instance.row.status == "aborting" and instance.row.id == call.saga_id:
        SagaCalls(handling, instance).continue_abort()
    return problem


class _Outcome:
    def __init__(self, handling: Handling, instance: Instance, call: CallRow) -> None:
        self._handling = handling
        self._instance = instance
        self._call = call
        self._row = handling.row
        self._rows = handling.unit.store.calls
        self._calls = SagaCalls(handling, instance)
        self._succeeded = self._row.type == "TaskSucceeded"
        # "retry" or "discard", if an operator took this outcome from the failed list.
        self._decision = self._row.meta.get("decision")
        self._live = instance.is_live(call.saga_id)
        self._ended = instance.row.id != call.saga_id or instance.row.status == "completed"

    def end_deadline(self) -> None:
        call, unit = self._call, self._handling.unit
        if call.meta["timeout"] is None:
            return
        messages = unit.store.messages
        messages.withdraw(self._instance.row.key, deadline_id(call), unit.now)
        if self._succeeded and call.status != "running":
            # It was only slow, so its silence no longer needs an operator.
            messages.delete(unit.store.failed.with_ids([deadline_id(call)]))

    def of_undo(self) -> str | None:
        call = self._call
        if self._succeeded or self._decision == "discard":
            self._rows.delete(call.id)
        elif call.status == "undoing":
            call.status = "undo_parked"
            self._rows.save(call)
            return self._problem("The undo", "Retrying runs it again, then the remaining undos")
        elif self._decision == "retry":
            self._calls.undo(call)
        return None

    def of_task(self) -> str | None:
        call = self._call
        if self._succeeded:
            self._success()
        elif call.status == "running":
            return self._failure()
        elif call.status == "parked" and self._decision == "retry" and (self._live or self._ended):
            self._calls.run(call)
        elif call.status == "parked" and self._decision:
            self._give_up()
        return None

    def _success(self) -> None:
        call = self._call
        if call.status == "succeeded":
            return
        given_up = call.status == "silent"
        call.result = self._row.meta.get("result", "null").encode()
        if call.undo is None or (self._ended and not given_up):
            self._rows.delete(call.id)
        elif self._ended:
            self._calls.undo(call)
        else:
            newest = self._rows.newest(call.saga_id, "succeeded")
            call.status, call.position = "succeeded", newest.position + 1 if newest else 1
            self._rows.save(call)
        if not given_up:
            self._tell_saga("on_success")

    def _failure(self) -> str | None:
        call = self._call
        aborting = not (self._live or self._ended)
        moot = (
            aborting
            or self._decision == "discard"
            or (self._ended and "deadline" in self._row.meta)
        )
        if "on_failure" in call.meta or moot:
            self._give_up()
            self._tell_saga("on_failure")
            return None
        call.status, call.abandoned_at = "parked", None
        self._rows.save(call)
        return self._problem("The task", "Its call has no on_failure. Retrying runs it again")

    def _give_up(self) -> None:
        call = self._call
        if call.undo is None or self._ended:
            self._rows.delete(call.id)
        else:
            call.status = "silent"
            self._rows.save(call)

    def _tell_saga(self, option: str) -> None:
        method = self._call.meta.get(option)
        if not self._live or self._decision == "discard":
            return
        if method is None:
            self._instance.note("handled", self._row)
            return
        try:
            handler, cls = self._instance.definition.outcome_handler(option, method)
        except InvalidArgument as error:
            raise UnknownType(str(error)) from None
        try:
            max_bytes = self._handling.unit.runtime.settings.max_bytes
            check_size("The outcome", len(self._row.body), max_bytes)
            message = codec.load(cls, self._row.body)
        except InvalidArgument as error:
            task = codec.parse("The outcome", self._row.body)["task"]
            raise Unrecoverable(f"{handler.label} cannot take what {task} gave. {error}") from None
        self._handling.run(
            message, partial(self._handling.run_saga, self._instance, handler, message)
        )

    def _problem(self, what: str, advice: str) -> str:
        failure = decode(TaskFailed, self._row.body)
        assert isinstance(failure, TaskFailed)
        return f"{what} {failure.task} failed. {advice}; discarding skips it.\n{failure.error}"
