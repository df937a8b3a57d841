"""Giving one input to one instance: its turn, and the turns of the messages that were waiting."""

from collections import deque
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

from celery_sagas.api import codec, keys, outcomes
from celery_sagas.api.errors import InvalidArgument, RecordMismatch, Rejected, Unrecoverable
from celery_sagas.api.flow import Abort, Cancelled, Restart
from celery_sagas.api.ids import new_id
from celery_sagas.engine import recovery, reports
from celery_sagas.engine.effects import Remember
from celery_sagas.engine.meta import MessageMeta, WorkflowFailure
from celery_sagas.engine.quoted_errors import errors_behind
from celery_sagas.engine.recovery import park_new
from celery_sagas.engine.rows import MailRow, MessageRow
from celery_sagas.messages import failures
from celery_sagas.steps import ended
from celery_sagas.steps.reading import Reading
from celery_sagas.steps.record import Cut, Turn, turn_in
from celery_sagas.workflows import fields, recorded_values, sandbox
from celery_sagas.workflows.escapes import Origin
from celery_sagas.workflows.machine import Machine
from celery_sagas.workflows.recorded_values import Taken
from celery_sagas.workflows.records import Suspended
from celery_sagas.workflows.rewinding import Rewind
from celery_sagas.workflows.surroundings import Surroundings, is_attempts_trouble

_MOST_SHOWN = 20
# A harness replays after each of so many inputs, and then after every so many.
_REHEARSALS = 50


class _Refusal(Exception):
    """The code has rejected a message that this turn took."""

    def __init__(self, taken: Taken, error: Rejected) -> None:
        self.taken, self.error = taken, error


class Turns:
    """Plays one attempt's inputs on the machine, records the turns, and acts on the code's end."""

    def __init__(self, world: Surroundings) -> None:
        self._world, self._attempt, self._draft = world, world.attempt, world.draft
        self._state, self._record = world.state, world.record
        self._inputs: deque[list[Any]] = deque()
        self._has_played = self._is_over = False
        self._suspended: Suspended | None = None
        self._rewind: Rewind | None = None
        # The message that an error would now be blamed on, and the one that led to a restart.
        self._suspect: Taken | None = None
        self._restarted_by: Taken | None = None
        # Whether the first turn's input was the attempt's own message.
        self._began_with_own = False

    def machine(self) -> Machine:
        """The instance's machine, with every recorded turn taken."""
        return self._resumed().machine

    def run(self, *inputs: list[Any]) -> bool:
        """Play the inputs, then all the mail that is waited for. Returns whether any was wanted."""
        self._inputs += inputs
        while not self._is_over and (given := self._next()):
            self._play_guarded(given)
        if self._suspended and self._suspended.last is not None and not self._is_over:
            self._record.cache_after_commit(self._suspended)
        ending = self._world.saga.ending()
        if self._draft.sagas[self._world.address].status == "live" and not (
            ending and ending.ending == "abort"
        ):
            self._world.undo_abandoned()
        return self._has_played

    def may_take_mail(self) -> bool:
        """Whether this input may lead the code to a message that was waiting before it."""
        row, has_mail = self._attempt.row, bool(self._world.mailbox)
        if row.type in reports.REWINDING or not self._state.flow_turns:
            return has_mail or row.type in reports.REWINDING
        machine, is_message = self.machine(), row.kind not in ("timeout", "outcome", "control")
        wakes = not is_message or machine.pending.receiving
        return bool(wakes and (has_mail or machine.letters.early))

    def culprit(self, error: Exception) -> MailRow | None:
        """Return the message that made the code raise the error, unless that is the input."""
        position, world = self._suspect and self._suspect.position, self._world
        is_own = position == world.arrived and self._began_with_own
        if position is None or is_own or is_attempts_trouble(error):
            return None
        return None if isinstance(error, Rejected) else world.offered.get(position)

    def rewind(
        self, cut: Cut, failed: int | None, *, undo: bool = True, may_undo: bool = False
    ) -> None:
        """Forget all that follows the cut, and go on from there."""
        self._rewind = rewind = Rewind(self._world, cut, failed, undo=undo, may_undo=may_undo)
        self.run(*[["resume"]] * (rewind.partial is not None), ["refill"])

    def _resumed(self) -> Suspended:
        if self._suspended is None:
            self._suspended = self._record.resumed()
        return self._suspended

    def _next(self) -> list[Any] | None:
        if self._inputs and self._inputs[0] == ["resume"]:
            return self._inputs.popleft()
        if self._state.flow_turns and (early := self.machine().letters.early):
            self._move_to_mailbox([letter for _, letter in early])
            return ["moved"]
        if self._rewind and self._inputs and self._inputs[0] == ["refill"]:
            self._inputs = deque(self._rewind.inputs(self.machine()))
        if self._inputs:
            return self._inputs.popleft()
        if not (self._world.mailbox.counts and (machine := self.machine()).pending.receiving):
            return None
        self._world.begin_turn()
        letter = self._world.peek(tuple(machine.pending.receiving), machine.letters.reserved)
        return letter and ["message", letter]

    def _move_to_mailbox(self, letters: list[recorded_values.Letter]) -> None:
        for name, body, back in letters:
            row = MessageRow(
                new_id(), "share", name, codec.as_bytes(body), {}, MessageMeta.load(back)
            )
            row.ordered_at = self._attempt.row.ordered_at - timedelta.resolution
            self._world.accept(row)

    def _play_guarded(self, given: list[Any]) -> None:
        """If the code rejects a message, take the input again without that message."""
        world, attempt = self._world, self._attempt
        # A savepoint is needed unless the only message to reject is the attempt's own.
        is_alone = not self._has_played and len(world.mailbox) <= (world.arrived is not None)
        is_plain = is_alone or not world.mailbox.counts
        before = dict(vars(self._state))
        try:
            with nullcontext() if is_plain else attempt.guard.savepoint(attempt.session()):
                self._play(given)
            return
        except _Refusal as refusal:
            taken, error = refusal.taken, refusal.error
        if taken.position is None or (taken.position == world.arrived and not self._has_played):
            raise error
        self._suspended = self._suspect = None
        vars(self._state).update(before)
        world.roll_back()
        world.mailbox.remove(taken.position, taken.letter[0])
        world.refuse(taken, error)
        if given != ["message", taken.letter]:
            self._inputs.appendleft(given)

    def _play(self, given: list[Any]) -> None:
        suspended = self._resumed()
        machine, last = suspended.machine, suspended.last
        # Until the turn is recorded, the machine matches no record.
        suspended.last = None
        self._world.begin_turn()
        if not self._has_played and given[0] == "message":
            self._began_with_own = recorded_values.position_of(given[1]) == self._world.arrived
        if (turn := self._take_turn(machine, given)) is None:
            suspended.last, self._suspect = last, None
            return
        if given[0] == "outcome" and (ran := self._world.ran.get(given[1])):
            turn["ran"] = ran
        waits, ending = list(islice(machine.waits(), _MOST_SHOWN)), machine.ending
        failed = self._judge(machine)
        self._has_played, self._state.flow_waits = True, waits
        fields.take_from(machine, self._state)
        rehearses = self._draft.setup.rehearses
        # An abort keeps the record until its undos are done, and its steps are read from there.
        is_abort = ending and (isinstance(ending[1], Abort) or self._is_cleaning_up)
        is_recorded = rehearses or failed or not ending
        if is_recorded:
            line = self._record.append(turn)
            suspended.last = line if self._suspended else None
        elif is_abort:
            self._record.append(turn, is_last=True)
        if rehearses and (machine.turns <= _REHEARSALS or not machine.turns % _REHEARSALS):
            suspect, self._suspect = self._suspect, None
            self._rehearse(machine, may_end=bool(ending))
            self._suspect = suspect
        if failed:
            self._fail(failed, machine.acts > failed.acts)
        elif ending:
            if not (is_abort or isinstance(ending[1], Restart)):
                turns = [*map(turn_in, self._record.lines(0)), *[turn] * (not is_recorded)]
                ended.note_turns(self._draft, self._world.saga.id, turns)
            self._end(machine, *ending)
        self._suspect, self._restarted_by = None, machine.letters.last if ending else None

    def _take_turn(self, machine: Machine, given: list[Any]) -> Turn | None:
        try:
            if given == ["resume"] and (back := self._rewind) and back.partial:
                return machine.resume(back.partial, back.sent, self._world, redraws=back.redraws)
            return machine.play(given, self._world)
        finally:
            self._blame(machine.letters.last)

    def _blame(self, taken: Taken | None) -> None:
        """The message that a restart is given stands for the one that led to that restart."""
        self._suspect = self._restarted_by if taken and taken.order == 0 else taken

    def _judge(self, machine: Machine) -> Origin | None:
        """Raise if the turn is not to commit. Returns an error that ends the code, but commits.

        Clean-up commits only once its error has had the last of its attempts.
        """
        error, taken = machine.ending and machine.ending[1], machine.letters.last
        is_refusable = taken is not None and (taken.position or not self._has_played)
        if not machine.ending and (origin := machine.held_up()):
            is_rejection = is_refusable and isinstance(origin.error, Rejected)
            if is_rejection or not self._is_last(origin.error):
                self._suspended = None
                error = origin.error if machine.would_escape(origin.error) else None
        if not isinstance(error, Exception) or isinstance(error, Abort):
            return None
        origin = machine.origins.of(error)
        is_fresh = origin in machine.origins.fresh
        self._blame(origin.taken if is_fresh else None)
        if isinstance(error, Rejected):
            if taken and is_refusable and is_fresh:
                # Its clean-up may have taken another message since.
                raise _Refusal(
                    origin.taken if origin.taken and origin.taken.position else taken, error
                )
            origin.original = _too_late(error)
        error = origin.original or error
        if is_fresh and not (machine.acts > origin.acts and self._is_last(error)):
            raise error
        if self._is_cleaning_up or self._can_run_call_again(machine, origin):
            self._attempt.routed.is_hopeless = True
            raise error
        return origin

    def _can_run_call_again(self, machine: Machine, origin: Origin) -> bool:
        """If nothing has happened since this input failed a call, the input itself is listed."""
        row, is_call = self._attempt.row, origin.pending and origin.pending.wait.kind == "call"
        is_own = row.kind == "outcome" and not self._has_played
        if (
            is_own
            and is_call
            and (origin.cut.turn + 1, origin.acts) == (machine.turns, machine.acts)
        ):
            is_unknown = self._attempt.call_meta.is_unknown or row.type == "TaskSucceeded"
            self._attempt.routed.failure = WorkflowFailure(
                call=row.call_id,
                may_have_succeeded=is_unknown,
                repeats_key=self._repeats_key(origin),
            )
            return True
        return False

    def _repeats_key(self, origin: Origin) -> bool:
        """Whether the await that raised is a child that was given a ``flow.uuid()``."""
        if origin.pending is None or origin.pending.wait.kind != "call":
            return False
        reading = Reading(self._draft.setup.registry, map(turn_in, self._record.lines(0)))
        return origin.pending.number in reading.children_with_keys()

    def _is_last(self, error: Exception) -> bool:
        attempt = self._attempt
        return recovery.is_spent(self._draft.setup.settings, attempt.row, attempt.routed, error)

    @property
    def _is_cleaning_up(self) -> bool:
        return self._draft.sagas[self._world.address].status == "aborting"

    # Ends

    def _fail(self, origin: Origin, has_cleaned_up: bool) -> None:
        """Fail the workflow, with an entry in the failed list whose retry rewinds to the error."""
        world, row, error = self._world, self._attempt.row, origin.original or origin.error
        self._is_over, self._state.flow_waits, pending = True, [], origin.pending
        is_unknown = bool(pending and pending.is_unknown)
        saga = world.address.instance(world.saga.id)
        body = {"cut": list(origin.cut), "await": pending and pending.number}
        body["rewinds"] = self._state.flow_rewinds
        entry = reports.control(saga, reports.WORKFLOW_FAILED, body).row
        entry.headers = dict(self._attempt.headers)
        entry.meta = MessageMeta(may_have_succeeded=is_unknown)
        entry.ordered_at = row.ordered_at - timedelta.resolution
        park_new(self._draft, entry, recovery.describe(error), row.attempts + 1, error)
        failure = WorkflowFailure(
            is_own=True,
            has_cleaned_up=has_cleaned_up,
            may_have_succeeded=is_unknown,
            repeats_key=self._repeats_key(origin),
        )
        failures.mark(self._draft, world.address, entry.message_id, failure)
        tell = partial(self._draft.setup.listener.attempt_failed, row, error)
        self._draft.add(Remember(entry.message_id, None, tell))

    def _end(self, machine: Machine, result: Any, raised: BaseException | None) -> None:
        self._state.flow_waits, self._suspended, saga = [], None, self._world.saga
        self._inputs.clear()
        if isinstance(raised, Restart) and not self._is_cleaning_up:
            self._restart(*raised.args)
            return
        self._is_over = True
        try:
            if isinstance(raised, Abort):
                met = (e for e in machine.origins.errors() if not isinstance(e, Abort))
                saga.end("abort", raised.then, str(raised)[:4096], (*errors_behind(raised), *met))
            elif isinstance(raised, Cancelled) or self._is_cleaning_up:
                saga.end("abort", None)
            else:
                most = self._draft.setup.settings.max_bytes
                saga.end("complete", outcomes.storable(result, machine.workflow.returns, most))
        except InvalidArgument as error:
            raise Unrecoverable(f"The workflow {saga.saga_type} cannot end. {error}") from None

    def _restart(self, args: Any, kwargs: Any, keep_undos: bool | None) -> None:
        state, calls = self._state, self._world.saga.calls
        try:
            message = state.start_from(args, kwargs)
        except InvalidArgument as error:
            raise Unrecoverable(f"flow.restart needs the workflow's arguments. {error}") from None
        version = state.version_for(type(message)) or state.flow_version
        for field in () if state.__is_keyless__ else state.__key_fields__:
            old, new = (keys.key_part(getattr(each, field)) for each in (state, message))
            if old != new:
                raise Unrecoverable(
                    f'flow.restart cannot change the key "{field}" from {old!r} to {new!r}. To '
                    "start another instance, use flow.send."
                )
        self._world.undo_abandoned()
        outstanding = [] if keep_undos else calls.having("succeeded")
        if outstanding and keep_undos is None:
            raise Unrecoverable(
                f"flow.restart would drop the undo of {outstanding[0].task}, so a later abort "
                "could not run it. Say which you want: keep_undos=True or keep_undos=False."
            )
        for call in outstanding:
            calls.delete(call)
        self._record.replace([])
        state.flow_delayed, state.flow_renewals, state.flow_kept = {}, [], state.flow_fields
        state.flow_run, state.flow_version = state.flow_run + 1, version
        names, body = self._attempt.sender().encode(message)
        self._inputs.append(["start", [names[0], codec.as_text(body), {}]])

    def _rehearse(self, machine: Machine, *, may_end: bool) -> None:
        again, problem = self._record.blank(), None
        try:
            with sandbox.awaiting_every_helper():
                again.replay(self._record.lines(0), may_end=may_end)
        except RecordMismatch as mismatch:
            problem = str(mismatch).partition(" Put the old")[0]
        for first, second in zip(machine.trace or (), again.machine.trace or (), strict=False):
            if first != second:
                problem = f"{first[0]} was {first[1]!r:.300}, and then {second[1]!r:.300}."
                break
        if problem:
            raise Unrecoverable(
                f"{machine.workflow.__name__} did not do the same when it was replayed. {problem} "
                "Use flow.now, flow.random and flow.uuid(), and read anything else in flow.step."
            )


def _too_late(rejection: Rejected) -> Unrecoverable:
    error = Unrecoverable(
        "Rejected was raised too late: a call or a wait has committed since the message was "
        "received. To refuse a message at any time, call flow.reject(reason) and carry on."
    )
    error.__cause__ = rejection
    return error
