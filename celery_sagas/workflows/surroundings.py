"""The world in which a workflow's machine has its effects, for one attempt at one input."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

from celery.exceptions import SoftTimeLimitExceeded

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, Rejected, Unrecoverable
from celery_sagas.api.flow import Wait
from celery_sagas.api.message import Message
from celery_sagas.api.workflow import ReceiveTimeout, Sleep, WorkflowState
from celery_sagas.calls.undos import is_awaited_clean_up
from celery_sagas.engine import expiry, journal, recovery, reports
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.effects import Post
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.rows import Address, CallRow, Cause, MailRow, MessageRow
from celery_sagas.messages.mailbox import Mailbox, as_share, list_accepted
from celery_sagas.sagas.running import RunningSaga
from celery_sagas.store.faults import causes, fault_of
from celery_sagas.workflows import raised, recorded_values
from celery_sagas.workflows.askers import Askers
from celery_sagas.workflows.clean_up import is_clean_up
from celery_sagas.workflows.forgotten import ForgottenCalls
from celery_sagas.workflows.recorded_values import Letter, Taken
from celery_sagas.workflows.records import Record, read_message
from celery_sagas.workflows.strands import Gain, Pending, Pendings

logger = logging.getLogger("celery_sagas")


def is_attempts_trouble(error: Exception) -> bool:
    """Whether it comes of the database or a time limit, and so not of the workflow's code."""
    return bool(fault_of(error)) or any(isinstance(e, SoftTimeLimitExceeded) for e in causes(error))


class Surroundings:
    """Turns a live machine's awaits and sends into the draft's calls, timeouts and messages."""

    def __init__(self, attempt: Attempt, state: WorkflowState, skipped: dict[int, MailRow]) -> None:
        """The code is not given the ``skipped`` messages, nor those that wait behind them."""
        self.attempt, self.draft, self.state = attempt, attempt.draft, state
        self.now = self.draft.now
        self.saga = cast(RunningSaga, attempt.running)
        self.address = Address(self.saga.saga_type, self.saga.key)
        self.record = Record(self.draft, self.address, state)
        self.mailbox = Mailbox(self.draft, self.address)
        self.askers = Askers(self.draft, self.address)
        self.forgotten = ForgottenCalls(attempt, self.saga.calls, state)
        # By position: those that are skipped, and those that the code has been offered.
        self._skipped, self.offered = skipped, dict[int, MailRow]()
        # The position at which this attempt's own message was put in the mailbox.
        self.arrived: int | None = None
        # For the calls that run again after a rewind: the task ids that they keep.
        self.reused_ids: dict[int, str | None] = {}
        # After a rewind: the ids of the earlier calls and timeouts that were never stopped, and the
        # awaits whose results are to be given again.
        self.under_way: dict[int, str] = {}
        self.owed: set[int] = set()
        # By number, how the calls ran whose outcomes are being given.
        self.ran: dict[int, dict[str, Any]] = {}
        self.step_seconds = 0.0
        # The size of this turn's results and messages, and the successes that it has abandoned.
        self._size = 0
        self._abandoned: list[str] = []

    def begin_turn(self) -> None:
        self._size = 0

    def roll_back(self) -> None:
        """Follow the draft, which a savepoint has just taken back."""
        self.mailbox, self._abandoned = Mailbox(self.draft, self.address), []

    # Messages

    def accept(self, row: MessageRow) -> int:
        """Put a message in the mailbox, and return its position."""
        last = max(self.state.flow_messages, self.mailbox.last_position)
        position = (row.meta.set_aside_for == self.saga.id and row.meta.mail_position) or last + 1
        self.state.flow_messages = max(last, position)
        meta = replace(row.meta.for_one_saga(), mail=None, mail_position=None)
        content = row.message_id, row.type, row.body, row.headers, meta, row.ordered_at or self.now
        self.mailbox.put(MailRow(self.saga.saga_type, self.saga.key, position, *content))
        return position

    def peek(self, classes: tuple[type[Message], ...], reserved: dict[int, str]) -> Letter | None:
        def is_wanted(name: str) -> bool:
            return issubclass(self.draft.setup.registry.message_class(name) or object, classes)

        while row := self.mailbox.oldest(is_wanted, reserved):
            if row.position in self._skipped:
                break
            if expiry.has_expired(row, self.now):
                self.mailbox.remove(row.position, row.type)
                expiry.record(self.draft, as_share(row), [self.address])
            elif row.position == self.arrived or self._is_readable(row):
                self._grow(len(row.body))
                self.offered[row.position] = row
                return recorded_values.letter_of(row)
        return None

    def set_aside_skipped(self) -> None:
        """Make each skipped message the workflow's next input. After them, it looks at its mail."""
        rows = [row for _, row in sorted(self._skipped.items())]
        first = min(self.attempt.row.ordered_at, *(row.ordered_at for row in rows))
        saga = self.address.instance(self.saga.id)
        inputs = [*map(as_share, rows), reports.control(saga, reports.CONTINUE, {}).row]
        for row, share in zip(rows, inputs, strict=False):
            self.mailbox.remove(row.position, row.type)
            share.meta = replace(share.meta, set_aside_for=self.saga.id, mail_position=row.position)
        for steps, each in enumerate(inputs, -len(inputs)):
            each.ordered_at = first + steps * timedelta.resolution
            self.draft.add(Post(each))

    def refuse(self, taken: Taken, error: Rejected) -> None:
        name, body, back, *place = taken.letter
        is_full = journal.is_full(self.draft, self.address.saga_type)
        reason = recovery.reason_for(error)
        shown = reason if is_full else recovery.reason_without_quotes(error)
        cause = Cause(name, place[1] if place else None, reason=shown)
        journal.note(self.draft, self.address, "rejected", cause, body=codec.as_bytes(body))
        self.askers.reject(MessageMeta.load(back).ask, error, is_to_start=taken.order == 0)

    def hand_over(self, gain: Gain) -> None:
        if not isinstance(gain, Taken):
            return
        name, _, back, *place = gain.letter
        self.askers.add(MessageMeta.load(back).ask)
        if place:
            self.mailbox.remove(place[0], name)
            if place[0] != self.arrived:
                journal.note(self.draft, self.address, "taken", Cause(name, place[1]))

    def drop(self, gain: Gain) -> None:
        if isinstance(gain, Taken):
            self.mailbox.look_again()
        elif gain.wait.given["options"].undo is not None and (
            call := self._call_of(gain, "succeeded")
        ):
            self.abandon(call.id)

    def _is_readable(self, row: MailRow) -> bool:
        """Return whether the message still fits its class. If not, move it to the failed list."""
        try:
            read_message(self.draft.setup.registry, row.type, codec.as_text(row.body))
        except Unrecoverable as error:
            self.mailbox.remove(row.position, row.type)
            list_accepted(self.draft, as_share(row), str(error))
            return False
        return True

    # Calls and timeouts

    def begin(self, pending: Pending) -> str | None:
        wait, attempt = pending.wait, self.attempt
        if pending.number in self.under_way:
            return self.under_way[pending.number]
        if wait.kind == "call":
            task_id = self.reused_ids.pop(pending.number, None)
            if self.forgotten.delay(pending, task_id):
                return pending.id
            return self.saga.calls.start(
                attempt.sender(),
                wait.given["target"],
                wait.given["options"],
                task_id,
                wait=(self.state.flow_run, pending.number),
                is_clean_up=is_clean_up(pending.strand.frames()),
                on_success="flow_succeeded",
                on_failure="flow_failed",
            )
        if (due := wait.given["due"]) is None:
            return None
        payload = Sleep() if wait.kind == "sleep" else ReceiveTimeout()
        return self.saga.timeouts.request(payload, due, pending.name, attempt.passed_headers()).id

    def is_child(self, target: Any) -> bool:
        setup = self.draft.setup
        if isinstance(target, Message):
            return True
        return setup.tasks.child_in(target, setup.registry, is_undo=False) is not None

    def withdraw(self, pending: Pending) -> None:
        if pending.wait.kind != "call":
            if self.saga.timeouts.get(pending.id):
                self.saga.timeouts.cancel(pending.id, None)
            return
        call = self._call_of(pending, "running")
        if call and call.status == "running" and not call.meta.is_disowned:
            self.saga.calls.disown(call)
        elif pending.number in self.owed and (call := self._call_of(pending, "succeeded")):
            self.abandon(call.id)

    def spared(self, pending: Pendings) -> list[Pending]:
        """Return the calls and sleeps of the clean-up that was under way when the abort came."""
        calls = [e.meta for e in self.saga.calls.having("running") if is_awaited_clean_up(e)]
        if self.attempt.row.kind == "outcome" and not self.attempt.call_meta.is_disowned:
            calls.append(self.attempt.call_meta)
        going_on = {e.wait[1] for e in calls if e.wait and e.wait[0] == self.state.flow_run}

        def is_spared(each: Pending) -> bool:
            is_idle = each.wait.kind == "sleep" or each.number in self.state.flow_delayed
            return is_clean_up(each.strand.frames()) if is_idle else each.number in going_on

        return list(filter(is_spared, pending))

    def call(self, id: str) -> CallRow | None:
        return self.draft.find_call(self.saga.id, id)

    def _call_of(self, pending: Pending, status: str) -> CallRow | None:
        """Find an await's call, which has a new id if an operator has run it again."""
        if call := self.call(str(pending.id)):
            return call
        wait = [self.state.flow_run, pending.number]
        calls = (each for each in self.saga.calls.having(status) if not each.meta.is_disowned)
        return next((each for each in calls if list(each.meta.wait or ()) == wait), None)

    def abandon(self, id: str) -> None:
        """Mark a success that the code will never be given. An abort may yet undo it."""
        if (call := self.call(id)) and call.status == "succeeded":
            self.saga.calls.save(self.saga.calls.abandon(call))
            self._abandoned.append(call.id)

    def undo_abandoned(self) -> None:
        for id in reversed(self._abandoned):
            if (call := self.call(id)) and call.status == "succeeded":
                self.saga.calls.undo_abandoned(call)
        self._abandoned = []

    # Steps and sending

    def step(self, wait: Wait[Any], run: Callable[[Any], Any]) -> tuple[Any, Exception | None]:
        attempt, ambient = self.attempt, sys.exc_info()[1]
        began = self.draft.setup.stopwatch()
        try:
            with attempt.guard.savepoint(attempt.session()):
                result = run(attempt.context)
        except Exception as error:
            if is_attempts_trouble(error):
                raise
            attempt.guard.check()
            if (data := raised.stored(error, ambient)) is None:
                raise
            self._grow(len(str(data)))
            return data, error
        finally:
            self.step_seconds = round(self.draft.setup.stopwatch() - began, 4)
        text = recorded_values.step_success(wait, result, self.draft.setup.settings.max_bytes)
        self._grow(len(text))
        return text, None

    def emit(self, method: str, arguments: Any, options: Any, to: Taken | None) -> None:
        if method not in ("reply", "reject"):
            getattr(self.attempt.context, method)(*arguments, **options)
        elif to is None:
            raise InvalidArgument(f"flow.{method} was given a to= that this run has not received.")
        elif method == "reject":
            # It was not raised, so nothing else says which error the code is handling.
            arguments[0].__context__ = arguments[0].__context__ or sys.exc_info()[1]
            self.refuse(to, arguments[0])
        else:
            self._reply(arguments[0], to)

    def _reply(self, message: Message, to: Taken) -> None:
        back, registry = MessageMeta.load(to.letter[2]), self.draft.setup.registry
        if self.askers.reply(back.ask, message, is_to_start=to.order == 0):
            return
        if back.reply_to != {} or registry.message_class(message.__stored_names__[0]):
            self.attempt.sender().reply(message, back.reply_to, None, None)
        else:
            name = type(message).__name__
            logger.info("%s %r replied with a %s that nobody awaits.", *self.address, name)

    def _grow(self, size: int) -> None:
        self._size += size
        self.record.check_room(self._size)
