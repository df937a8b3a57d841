"""Workflows: each input is a turn of a coroutine, whose awaits become calls and timeouts."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

from celery_sagas.api import codec
from celery_sagas.api.definition import Handler
from celery_sagas.api.message import Message, TaskSucceeded
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import Sleep, WorkflowState, latest_version, record_in
from celery_sagas.calls.overruled import is_overruled
from celery_sagas.calls.undos import is_awaited_clean_up
from celery_sagas.engine import asks, journal, reports
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.effects import DeleteFailedEntry, Open
from celery_sagas.engine.route import Control, Outcome, Received, ReceivedByLookup, known
from celery_sagas.engine.rows import Address, CallRow, MailRow, Runs
from celery_sagas.messages import failures
from celery_sagas.messages.mailbox import list_accepted
from celery_sagas.sagas.class_saga import (
    ClassSagas,
    SagaInput,
    abort_from_outside,
    set_aside,
    was_held_up,
)
from celery_sagas.steps.reading import how_it_ran
from celery_sagas.steps.record import Cut
from celery_sagas.workflows import digests, forgotten, leftovers, pending_starts, recorded_values
from celery_sagas.workflows.surroundings import Surroundings
from celery_sagas.workflows.turns import Turns

_FOR_THE_CODE = (
    reports.TIMEOUT_CANCELLED,
    reports.CLEAN_UP,
    reports.CONTINUE,
    *reports.REWINDING,
)


class Workflows(ClassSagas):
    """Runs workflows. They are found, started and ended as class sagas are."""

    def refusal(self, attempt: Attempt, input: Received | ReceivedByLookup) -> str | None:
        """A message for a pending start waits for as long as that start does."""
        return None if pending_starts.awaited_start(attempt) else super().refusal(attempt, input)

    def _step_at(self, attempt: Attempt, address: Address, input: SagaInput) -> str | None:
        if pending_starts.keep_from_other_runs(attempt, address):
            return None
        # If this fails the workflow, the batch's earlier inputs for it must have committed first.
        draft = attempt.draft
        attempt.inherits |= draft.sagas[address] is not draft.loaded.sagas.get(address)
        if draft.sagas[address].meta.clean_up == "due" and isinstance(input, Outcome):
            call = draft.call(str(attempt.row.saga_id), input.call_id)
            if call and call.saga_id == draft.sagas[address].id and is_awaited_clean_up(call):
                # The code is given nothing until the other tasks have stopped.
                set_aside(attempt, address, accepted_by=call.saga_id)
                return None
        return super()._step_at(attempt, address, input)

    def _passes(self, attempt: Attempt, address: Address, input: SagaInput) -> bool:
        """A call that failed the workflow by timing out may yet succeed, which puts that right.

        If an operator failed the call, the success passes only to be undone. So does the outcome
        of that undo, which a retry waits for.
        """
        draft, saga = attempt.draft, attempt.draft.sagas[address]
        failure = saga.meta.failure
        call = _succeeded_call(attempt, input) if failure and not saga.paused_at else None
        if failure and call and failure.call == call.id:
            if is_overruled(call):
                failure = replace(failure, may_have_succeeded=call.undo is None)
                draft.set_meta(address, replace(saga.meta, failure=failure))
                return True
            if failure.entry != attempt.message_id:
                draft.add(DeleteFailedEntry(failure.entry))
            failures.forget(draft, address, [failure.entry])
        elif failure and failure.call and not saga.paused_at and isinstance(input, Outcome):
            failed = draft.find_call(saga.id, failure.call)
            if failed and failed.meta.late_undo == input.call_id:
                return True
        if attempt.row.type == reports.REWIND and not (saga.paused_at or saga.failed_at):
            return True
        return super()._passes(attempt, address, input)

    def _receive(self, attempt: Attempt, address: Address, input: Received) -> Address:
        draft, row, saga = attempt.draft, attempt.row, attempt.draft.sagas[address]
        is_start = input.handler.mark.role == "starts" and input.blank is not None
        is_barred = is_start and input.handler.mark.ignore
        was_accepted = row.meta.set_aside_for == saga.id
        has_ended = saga.status in ("aborting", "completed")
        has_waited = row.meta.set_aside_for or was_held_up(row, saga)
        may_wait = latest_version(input.receiver.cls).options.if_running in ("queue", "replace")
        is_for_next_run = is_start or (saga.meta.is_replaced and input.blank is not None)
        if saga.status == "live" and is_start and row.meta.parent and may_wait:
            self._run(attempt, address, input.handler, input.message)
        elif saga.status == "aborting" and is_for_next_run and not (was_accepted or is_barred):
            _wait_for_the_end(attempt, address)
        elif has_ended and has_waited and (is_barred or not is_start):
            # It may have been kept for an earlier run, or for one that was to follow.
            leftovers.turn_away(draft, input.receiver, row.share_for(address), can_start=is_start)
            attempt.is_open = True
        else:
            return super()._receive(attempt, address, input)
        return address

    def _settle(self, attempt: Attempt, input: Outcome) -> str | None:
        """An outcome that no code waits for may still matter to a retry, past or to come."""
        draft, row, address = attempt.draft, attempt.row, input.address
        call = draft.call(str(row.saga_id), input.call_id)
        problem = super()._settle(attempt, input)
        is_current = call and call.attempt == input.attempt and forgotten.is_abandoned(call)
        if not (call and is_current and draft.sagas[address].runs_code(call.saga_id)):
            return problem
        if (state := record_in(draft.sagas[address].state)) and state.flow_forgotten:
            draft.add(reports.control(address.instance(call.saga_id), reports.CONTINUE, {}))
        fits = len(row.body) <= draft.setup.settings.max_bytes
        if input.succeeded and call.undo is None and fits and draft.sagas[address].status == "live":
            self._tell(attempt, input, "on_success", call, row.body)
        return problem

    def _obey(self, attempt: Attempt, input: Control) -> None:
        draft, address = attempt.draft, input.address
        definition = known(input.receiver, address.saga_type)
        if input.type == reports.HAND_ON:
            attempt.event = "handed on"
            leftovers.hand_on(draft, address, definition, input.body)
        elif input.type not in _FOR_THE_CODE:
            super()._obey(attempt, input)
        elif draft.sagas[address].runs_code(attempt.row.saga_id):
            handler = definition.timeout_handlers[Sleep]
            attempt.run(Sleep(), lambda _: self._run(attempt, address, handler, Sleep()))

    def _run(
        self,
        attempt: Attempt,
        address: Address,
        handler: Handler,
        message: Message,
        blank: Saga | None = None,
    ) -> None:
        super()._run(attempt, address, handler, message, blank)
        saga = attempt.draft.sagas[address]
        if saga.status == "live" and saga.meta.is_replaced:
            abort_from_outside(attempt, address, "Another start has replaced it.")

    def _handle(self, attempt: Attempt, handler: Handler, saga: Saga, message: Message) -> None:
        attempt.call(partial(_give, attempt, cast(WorkflowState, saga)), message)


def _succeeded_call(attempt: Attempt, input: SagaInput) -> CallRow | None:
    """Return the call, if the input is the success of its present run."""
    if not (isinstance(input, Outcome) and input.succeeded):
        return None
    call = attempt.draft.call(str(attempt.row.saga_id), input.call_id)
    return call if call and call.attempt == input.attempt else None


def _give(attempt: Attempt, state: WorkflowState, message: Message, _: object) -> None:
    """Give the code its input. If a message from the mailbox breaks it, do so without that one.

    That message is then handled alone, so that the retries and the failed entry are its own.
    """
    before, skipped = dict(vars(state)), dict[int, MailRow]()
    while True:
        world = Surroundings(attempt, state, skipped)
        turns = Turns(world)
        is_guarded = turns.may_take_mail()
        try:
            with attempt.guard.savepoint(attempt.session()) if is_guarded else nullcontext():
                _Input(world, turns).give(message)
            break
        except Exception as error:
            if not (is_guarded and (culprit := turns.culprit(error))):
                raise
        attempt.guard.check()
        vars(state).update(before)
        skipped[culprit.position] = culprit
    if skipped and not (world.saga.ending() or attempt.draft.sagas[world.address].failed_at):
        world.set_aside_skipped()


class _Input:
    """Says what one row means to a workflow's code."""

    def __init__(self, world: Surroundings, turns: Turns) -> None:
        self._world, self._turns = world, turns
        self._attempt, self._row, self._state = world.attempt, world.attempt.row, world.state

    def give(self, message: Message) -> None:
        world, row, state = self._world, self._row, self._state
        if world.draft.sagas[world.address].meta.clean_up and state.flow_turns:
            self._tell_of_abort()
        if world.saga.is_new:
            self._start(message)
        elif not state.flow_turns:
            raise recorded_values.no_record(*world.address)
        elif self._attempt.timeout:
            self._turns.run(["due", self._attempt.timeout.id])
        elif row.kind == "control":
            self._obey(codec.parse(row.type, row.body))
        elif isinstance(message, TaskSucceeded) and self._attempt.call_meta.is_disowned:
            ids = dict.fromkeys((row.call_id, message.task_id))
            self._turns.run(*(["late", codec.as_text(row.body), id] for id in ids))
        elif row.kind == "outcome":
            self._settle(message)
        elif self._is_second_start(message):
            self._start_again(message)
        else:
            self._receive()

    def _start(self, message: Message) -> None:
        state, ask, newest = self._state, self._row.meta.ask, self._state.newest_form(message)
        state.flow_version = state.version_for(type(newest)) or state.__workflow__.version
        letter = recorded_values.letter_of(self._row)
        if newest is not message:
            letter[:2] = newest.__stored_names__[0], codec.as_text(codec.write(newest))
        if ask and ask["reply"]:
            self._attempt.is_open = True
            self._world.askers.add(ask)
        self._turns.run(["start", letter])

    def _obey(self, body: dict[str, Any]) -> None:
        if self._row.type == reports.WORKFLOW_FAILED:
            # An operator may have rewound it since this was retried.
            if body.get("rewinds") in (None, self._state.flow_rewinds):
                self._turns.rewind(Cut(*body["cut"]), body["await"])
        elif self._row.type == reports.REWIND:
            self._rewind()
        elif self._row.type in (reports.CLEAN_UP, reports.CONTINUE):
            self._release_calls()
        else:
            self._turns.run(["cancelled", body["id"]])

    def _tell_of_abort(self) -> None:
        """Tell the code of the abort, before any other input.

        The abort has ended the timeouts of spared sleeps too, so those sleeps begin again.
        """
        if not (machine := self._turns.machine()).is_aborted:
            spared = self._world.spared(machine.pending)
            sleeps = (["again", each.number] for each in spared if each.wait.kind == "sleep")
            self._turns.run(["aborted", *(each.number for each in spared)], *sleeps)

    def _release_calls(self) -> None:
        world = self._world
        if not world.saga.ending():
            world.reused_ids = world.forgotten.release(self._turns.machine().pending.by_number)
            self._turns.run(*(["again", number] for number in world.reused_ids))

    def _rewind(self) -> None:
        draft, address = self._world.draft, self._world.address
        meta = draft.sagas[address].meta
        if (asked := meta.rewind) and asked.message_id == self._row.message_id:
            draft.set_meta(address, replace(meta, rewind=None))
            draft.add(Open(address))
            self._turns.rewind(Cut(*asked.cut), None, undo=asked.undo, may_undo=asked.may_undo)

    def _settle(self, outcome: Message) -> None:
        call, row = self._world.call(str(self._row.call_id)), self._row
        run, number = self._attempt.call_meta.wait or (None, 0)
        succeeded = isinstance(outcome, TaskSucceeded)
        body = row.body if succeeded == (row.type == "TaskSucceeded") else codec.write(outcome)
        doubt = ["unknown"] if self._attempt.call_meta.is_unknown else []
        given = ["outcome", number, succeeded, codec.as_text(body), *doubt]
        draft = self._world.draft
        if loaded := draft.loaded.calls.get(str(row.call_id)):
            runs = draft.loaded.runs.get(loaded.id, Runs())
            is_full = journal.is_full(draft, self._world.address.saga_type)
            self._world.ran[number] = how_it_ran(loaded, runs, row.ordered_at, values=is_full)
        if not (run == self._state.flow_run and self._turns.run(given)) and call:
            self._world.abandon(call.id)
            self._turns.run()

    def _receive(self) -> None:
        world = self._world
        self._attempt.is_open = True
        if self._turns.machine().letters.early:
            self._turns.run()
        world.arrived = world.accept(self._row)
        self._turns.run()
        if world.draft.mail[world.address][world.arrived] is not None:
            self._attempt.event = "waiting"

    def _is_second_start(self, message: Message) -> bool:
        code = self._turns.machine().workflow
        if isinstance(message, code.receives) and not self._row.meta.parent:
            return False
        return self._state.version_for(type(message)) is not None

    def _start_again(self, message: Message) -> None:
        world, attempt, row = self._world, self._attempt, self._row
        attempt.is_open, ask = True, row.meta.ask
        policy, name = (
            self._state.__workflow__.options.if_running,
            f"{world.address[0]} {world.address[1]!r}",
        )
        if not row.meta.parent and self._is_duplicate(message):
            attempt.event = "duplicate"
            if ask:
                world.askers.join(ask, self._turns.machine().letters.first_answers)
        elif policy == "queue":
            attempt.event = "queued"
            world.accept(row)
        elif policy == "replace":
            _wait_for_the_end(attempt, world.address)
        elif policy == "ignore":
            attempt.event = "ignored"
            asks.fail(world.draft, ask, f"was dropped: {name} has started.")
        else:
            attempt.event = "refused"
            list_accepted(
                world.draft,
                row.share_for(world.address),
                f"{row.type} could not start {name}, which is still running. Retry it after that "
                'run has ended, or give the workflow if_running="queue", "replace" or "ignore".',
            )
        self._turns.run()

    def _is_duplicate(self, message: Message) -> bool:
        """A start that follows any other message, taken or still waiting, is for the next run."""
        letters = self._turns.machine().letters
        has_others = letters.has_taken_others or letters.early or self._world.mailbox
        if letters.first is None or has_others:
            return False
        first, message = map(self._state.newest_form, (letters.read(letters.first.letter), message))
        return type(first) is type(message) and digests.digest(first) == digests.digest(message)


def _wait_for_the_end(attempt: Attempt, address: Address) -> None:
    """Keep a start until the present run has ended, and the messages behind it too."""
    meta = attempt.draft.sagas[address].meta
    attempt.draft.set_meta(address, replace(meta, is_replaced=True))
    set_aside(attempt, address, accepted_by=None)
