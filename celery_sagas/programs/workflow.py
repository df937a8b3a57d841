"""Workflows: each input is a turn of a coroutine, whose awaits become calls and timeouts."""

import logging
from itertools import islice
from typing import Any, cast

from celery.exceptions import SoftTimeLimitExceeded

from celery_sagas.api import codec, keys
from celery_sagas.api.definition import Handler
from celery_sagas.api.errors import InvalidArgument, Rejected, Unrecoverable
from celery_sagas.api.flow import Abort, Restart, Wait
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import ReceiveTimeout, Sleep, WorkflowState
from celery_sagas.core import asks, journal, recovery, reports
from celery_sagas.core.decide import Attempt
from celery_sagas.core.effects import Amend
from celery_sagas.core.route import Control, known
from celery_sagas.core.rows import Address, Cause
from celery_sagas.programs import kept, sandbox
from celery_sagas.programs.class_saga import ClassSagas
from celery_sagas.programs.machine import Machine
from celery_sagas.programs.records import Record, Suspended
from celery_sagas.programs.running import RunningSaga
from celery_sagas.store.faults import causes, fault_of

logger = logging.getLogger("celery_sagas")

_MOST_ASKS, _MOST_SHOWN = 100, 20
# A harness replays after each of so many inputs, and then after every so many.
_REHEARSALS = 50


class Workflows(ClassSagas):
    """It finds, starts and ends an instance as for a class saga. Only the handling differs."""

    def _obey(self, attempt: Attempt, input: Control) -> None:
        if input.type != reports.TIMEOUT_CANCELLED:
            super()._obey(attempt, input)
        elif attempt.draft.sagas[input.address].is_live(attempt.row.saga_id):
            handler = known(input.receiver, input.address.saga_type).timeout_handlers[Sleep]
            attempt.run(Sleep(), lambda _: self._run(attempt, input.address, handler, Sleep()))

    def _handle(self, attempt: Attempt, handler: Handler, saga: Saga, message: Message) -> None:
        attempt.call(_Turn(attempt, cast(WorkflowState, saga)).take, message)


class _Turn:
    """One input for one instance; and the world in which its machine has effects."""

    def __init__(self, attempt: Attempt, state: WorkflowState) -> None:
        self._attempt, self._draft, self._state = attempt, attempt.draft, state
        self._saga = cast(RunningSaga, attempt.running)
        self._address = Address(self._saga.saga_type, self._saga.key)
        self._rehearses = self._draft.setup.rehearses
        self._record = Record(self._draft, self._address, state, traced=self._rehearses)

    def take(self, message: Message, _: object) -> None:
        if not (self._saga.is_new or self._state.flow_turns):
            raise kept.no_record(*self._address)
        given = self._input(message)
        while given is not None:
            given = self._play_guarded(self._record.resumed(), given)

    def _input(self, message: Message) -> list[Any] | None:
        attempt, row, state = self._attempt, self._attempt.row, self._state
        if attempt.timeout:
            return ["due", attempt.timeout.id]
        if row.kind == "control":
            return ["cancelled", codec.parse(row.type, row.body)["id"]]
        if row.kind == "outcome":
            run, number = self._draft.loaded.calls[row.meta["call"]].meta.get("wait", (None, 0))
            outcome = ["outcome", number, row.type == "TaskSucceeded", kept.text(row.body)]
            return outcome if run == state.flow_run else None
        if not (self._saga.is_new or isinstance(message, state.__workflow__.receives)):
            logger.info(
                "%s %s is dropped: %s %r has started.", row.type, row.message_id, *self._address
            )
            started = f"was dropped: {self._address.saga_type} {self._address.key!r} has started."
            asks.fail(self._draft, row.meta.get("ask"), started)
            attempt.is_open = True
            return None
        back = {name: row.meta[name] for name in ("reply_to", "ask") if name in row.meta}
        if (ask := back.get("ask")) and ask["reply"]:
            attempt.is_open = True
            self._set_asks([*self._asks, ask])
        letter = [row.type, kept.text(row.body), back]
        return ["start", letter, []] if self._saga.is_new else ["message", letter]

    def _play_guarded(self, suspended: Suspended, given: list[Any]) -> list[Any] | None:
        """If the code rejects an early message, take the input again without that message."""
        machine, attempt = suspended.machine, self._attempt
        early = given[2] if given[0] == "start" else [letter for _, letter in machine.mailbox]
        if not early or (given[0] == "message" and not machine.is_receiving):
            return self._play(suspended, given)
        try:
            with attempt.guard.savepoint(attempt.session()):
                return self._play(suspended, given)
        except Rejected as error:
            place = next((n for n, each in enumerate(early) if each is machine.last_taken), None)
            if place is None:
                raise
            self._reject(early.pop(place), error)
        if given[0] != "start":
            self._play(self._record.resumed(), ["rejected", place])
        return given

    def _reject(self, letter: list[Any], error: Rejected) -> None:
        name, body, back = letter
        ask, reason = back.get("ask"), recovery.reason_for(error)
        cause = Cause(name, ask and ask["id"], reason=reason)
        journal.note(self._draft, self._address, "rejected", cause, body=kept.body(body))
        if ask in self._asks:
            asks.reject(self._draft, ask, type(error), reason)
            self._set_asks([each for each in self._asks if each != ask])

    def _play(self, suspended: Suspended, given: list[Any]) -> list[Any] | None:
        """Returns the next input, if the workflow has restarted."""
        machine, last = suspended.machine, suspended.last
        # Until the turn is recorded, the machine matches no record.
        suspended.last = None
        turn = machine.play(given, self._draft.now, self)
        is_recorded = turn and (self._rehearses or not machine.ending)
        suspended.last = self._record.append(turn) if turn and is_recorded else last
        is_sampled = machine.turns <= _REHEARSALS or not machine.turns % _REHEARSALS
        if turn and self._rehearses and is_sampled:
            self._rehearse(machine)
        if machine.ending is None:
            self._state.flow_waits = list(islice(machine.waits(), _MOST_SHOWN))
            self._record.keep(suspended)
            return None
        result, raised = machine.ending
        self._state.flow_waits = []
        if isinstance(raised, Restart):
            return self._restart(machine, raised.args[0])
        if left := sorted({letter[0] for _, letter in machine.mailbox}):
            text = "%s %r has ended without receiving the %s that it was sent."
            logger.warning(text, *self._address, " and ".join(left))
        try:
            if isinstance(raised, Abort):
                self._saga.end("abort", raised.then, str(raised)[:4096] or None)
            else:
                self._saga.end("complete", result)
        except InvalidArgument as error:
            raise Unrecoverable(
                f"The workflow {self._address.saga_type} cannot end. {error}"
            ) from None
        return None

    def _restart(self, machine: Machine, message: Message) -> list[Any]:
        if not isinstance(message, machine.workflow.starts):
            wanted = " or ".join(cls.__name__ for cls in machine.workflow.starts)
            raise Unrecoverable(f"flow.restart takes a {wanted}, not a {type(message).__name__}.")
        for field in self._state.__key_fields__:
            old, new = (keys.key_part(getattr(each, field)) for each in (self._state, message))
            if old != new:
                raise Unrecoverable(
                    f'flow.restart cannot change the key "{field}" from {old!r} to {new!r}. To '
                    "start another instance, use flow.send."
                )
        for call in self._saga.calls.having("succeeded", "silent"):
            self._saga.calls.delete(call)
        self._record.clear()
        names, body = self._attempt.sender().encode(message)
        return ["start", [names[0], kept.text(body), {}], [letter for _, letter in machine.mailbox]]

    def _rehearse(self, machine: Machine) -> None:
        with sandbox.awaiting_every_helper():
            again = self._record.replayed(may_end=True)
        for first, second in zip(machine.trace or (), again.machine.trace or (), strict=False):
            if first != second:
                raise Unrecoverable(
                    f"{machine.workflow.__name__} did not do the same when it was replayed. "
                    f"{first[0]} was {first[1]!r:.300}, and then {second[1]!r:.300}. Use flow.now, "
                    "flow.random and flow.uuid(), and read anything else in flow.step."
                )

    @property
    def _asks(self) -> list[asks.Ask]:
        return list(self._draft.sagas[self._address].meta.get("asks", ()))

    def _set_asks(self, waiting: list[asks.Ask]) -> None:
        for ask in waiting[:-_MOST_ASKS]:
            asks.conclude(self._draft, ask, f"was followed by {_MOST_ASKS} other questions")
        meta = self._draft.sagas[self._address].meta | {"asks": waiting[-_MOST_ASKS:]}
        self._draft.add(Amend(self._address, {"meta": meta}))

    # The world

    def call(self, wait: Wait[Any], number: int) -> str:
        target, options = wait.given["target"], wait.given["options"]
        outcomes = {"on_success": "flow_succeeded", "on_failure": "flow_failed"}
        place = [self._state.flow_run, number]
        return self._saga.calls.start(
            self._attempt.sender(), target, options, wait=place, **outcomes
        )

    def set_timeout(self, wait: Wait[Any], name: str | None) -> str:
        payload = Sleep() if wait.kind == "sleep" else ReceiveTimeout()
        headers = self._attempt.passed_headers()
        return self._saga.timeouts.request(payload, wait.given["due"], name, headers).id

    def step(self, wait: Wait[Any]) -> tuple[Any, Exception | None]:
        attempt, given = self._attempt, wait.given
        try:
            with attempt.guard.savepoint(attempt.session()):
                result = given["function"](attempt.context, *given["args"], **given["kwargs"])
        except Exception as error:
            # These are the whole attempt's trouble, and not for the workflow to catch.
            if fault_of(error) or any(isinstance(e, SoftTimeLimitExceeded) for e in causes(error)):
                raise
            attempt.guard.check()
            if (data := kept.step_failure(error)) is None:
                raise
            return data, error
        return kept.step_success(wait, result, self._draft.setup.settings.max_bytes), None

    def withdraw(self, kind: str, id: str) -> None:
        saga = self._saga
        if kind != "call":
            if saga.timeouts.get(id):
                saga.timeouts.cancel(id, None)
        elif not saga.calls.cancel(id) and (call := self._draft.find_call(saga.id, id)):
            saga.calls.disown(call)

    def emit(self, method: str, arguments: Any, options: Any, reply_to: Any) -> None:
        if method != "reply":
            getattr(self._attempt.context, method)(*arguments, **options)
            return
        if reply_to is None:
            raise InvalidArgument(
                "flow.reply was given a to= that is not a recently received message."
            )
        ask, waiting = reply_to.get("ask"), self._asks
        if ask in waiting and asks.reply(self._draft, ask, arguments[0]):
            self._set_asks([each for each in waiting if each != ask])
        elif "reply_to" in reply_to or self._is_handled_here(arguments[0]):
            self._attempt.sender().reply(arguments[0], reply_to.get("reply_to", {}), None, None)
        else:
            name = type(arguments[0]).__name__
            logger.info("%s %r replied with a %s that nobody awaits.", *self._address, name)

    def _is_handled_here(self, message: Message) -> bool:
        return self._draft.setup.registry.message_class(message.__stored_names__[0]) is not None
