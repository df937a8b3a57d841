"""Class sagas: which of a saga's methods takes an input, if any."""

import logging
from dataclasses import replace
from datetime import timedelta
from functools import partial

from celery_sagas.api import codec
from celery_sagas.api.definition import Handler
from celery_sagas.api.errors import InvalidArgument, UnknownType, Unrecoverable
from celery_sagas.api.limits import check_size
from celery_sagas.api.lookups import LOCK_MARK
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.api.times import NEVER
from celery_sagas.calls import outcomes
from celery_sagas.engine import journal, recovery, reports
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.effects import Post
from celery_sagas.engine.route import (
    Control,
    Fired,
    Outcome,
    Received,
    ReceivedByLookup,
    Requested,
    decode,
    known,
)
from celery_sagas.engine.rows import Address, CallRow, MessageRow, SagaRow, StoredMessage, but
from celery_sagas.lookups import indexing
from celery_sagas.messages.mailbox import list_accepted
from celery_sagas.sagas import states
from celery_sagas.sagas.endings import SagaEnding
from celery_sagas.sagas.running import RunningSaga
from celery_sagas.sagas.starts import is_unwanted, start, stored_at
from celery_sagas.sagas.waiting_starts import has_limited_start, has_waiting_start
from celery_sagas.timeouts import requests
from celery_sagas.timeouts.changes import SagaTimeouts, view

logger = logging.getLogger("celery_sagas")

_PARENT_IS_GONE = "Its parent was aborted, or has withdrawn the call."

SagaInput = Received | Fired | Outcome | Control


class ClassSagas:
    def refusal(self, attempt: Attempt, input: Received | ReceivedByLookup) -> str | None:
        """Return why a held message goes to the failed list, if its saga never started."""
        saga, draft = input.receiver, attempt.draft
        if input.handler.mark.role == "starts" or saga.not_found_handler_for(type(input.message)):
            return None
        if isinstance(input, ReceivedByLookup):
            found = bool(indexing.matches(draft, input))
            wanted = f"with {input.field} {input.address.key!r}"
        else:
            address = stored_at(draft, input.addresses)
            found, wanted = draft.sagas[address].status != "new", repr(address.key)
            found = found or _awaits_start(attempt, input, draft.sagas[address])
        if found:
            return None
        return (
            f"{type(input.message).__name__} waited {draft.setup.settings.early_wait:g} s "
            f"(sagas_early_wait) for {saga.name} {wanted}, which did not start. "
            'Retry it once the saga has started, or use @handles(if_missing="ignore").'
        )

    def step(self, attempt: Attempt, input: SagaInput | ReceivedByLookup | Requested) -> str | None:
        if isinstance(input, Requested):
            requests.apply(attempt.draft, attempt.row, input)
        elif isinstance(input, ReceivedByLookup):
            self._look_up(attempt, input)
        else:
            addresses = input.addresses if isinstance(input, Received) else [input.address]
            return self._step_at(attempt, stored_at(attempt.draft, addresses), input)
        return None

    def _step_at(self, attempt: Attempt, address: Address, input: SagaInput) -> str | None:
        """Give one saga its input, and tell its journal."""
        draft, row, problem = attempt.draft, attempt.row, None
        before, since = draft.sagas[address], len(draft.effects)
        attempt.event = "handled"
        if before.is_stopped and not self._passes(attempt, address, input):
            set_aside(attempt, address, accepted_by=before.id)
        elif isinstance(input, Received):
            address = self._receive(attempt, address, input)
        elif isinstance(input, Fired):
            self._fire(attempt, input)
        elif isinstance(input, Outcome):
            problem = self._settle(attempt, input)
        else:
            self._obey(attempt, input)
        if len(draft.effects) > since and problem is None:
            journal.note_step(draft, address, before, since, attempt.cause, attempt.event, row)
        return problem

    def _passes(self, attempt: Attempt, address: Address, input: SagaInput) -> bool:
        """Whether the input is handled now, though the saga is paused or has failed."""
        saga = attempt.draft.sagas[address]
        is_urgent = isinstance(input, Control) and input.type in (reports.ABORT, reports.HAND_ON)
        return is_urgent or not (saga.is_stopped and saga.is_live(attempt.row.saga_id or saga.id))

    def _receive(self, attempt: Attempt, address: Address, input: Received) -> Address:
        """Returns the saga's address, which is another if the key was last used under an alias."""
        row, mark, saga = attempt.row, input.handler.mark, attempt.draft.sagas[address]
        barred = saga.status == "live" or (saga.status != "new" and mark.ignore)
        was_accepted = row.meta.set_aside_for == saga.id or (
            mark.role != "starts" and was_held_up(row, saga)
        )
        if barred and mark.role == "starts" and row.meta.parent:
            state = "is already live" if saga.status == "live" else "has already run"
            why = f"{row.type} started no saga: {address.saga_type} {address.key!r} {state}."
            recovery.fail_parent(attempt.draft, row, why)
            journal.note(attempt.draft, address, "ignored", attempt.cause)
        elif saga.status == "live" and row.saga_id in (None, saga.id):
            self._run(attempt, address, input.handler, input.message)
        elif was_accepted and saga.ending != "completed":
            _list_accepted(attempt, address)
        elif input.blank is None:
            _not_found(attempt, input, address)
        elif mark.role == "starts":
            if barred:
                _drop(attempt, address)
            elif saga.status == "aborting":
                _hold(attempt, input, input.addresses[0])
            else:
                address = input.addresses[0]
                start(attempt.draft, address, row)
                if is_unwanted(attempt.draft, row):
                    abort_from_outside(attempt, address, _PARENT_IS_GONE)
                else:
                    self._run(attempt, address, input.handler, input.message, input.blank)
        elif _is_early(attempt, input, saga):
            _hold(attempt, input, input.addresses[0])
        else:
            _not_found(attempt, input, address)
        return address

    def _look_up(self, attempt: Attempt, input: ReceivedByLookup) -> None:
        found = indexing.matches(attempt.draft, input)
        for address in found:
            received = Received([address], input.message, input.receiver, input.handler, None)
            step = partial(self._step_at, attempt, address, received)
            attempt.offer(repr(tuple(address)), [address], step)
        if not found and (input.handler.mark.ignore or attempt.row.held):
            _not_found(attempt, input, input.address)
        elif not found:
            _hold(attempt, input, input.address)

    def _settle(self, attempt: Attempt, input: Outcome) -> str | None:
        draft = attempt.draft
        call = draft.call(str(attempt.row.saga_id), input.call_id)
        if call is None or call.attempt != input.attempt:
            return None
        problem = outcomes.settle(attempt, input, call, partial(self._tell, attempt, input))
        saga = draft.sagas[input.address]
        if saga.status == "aborting" and saga.id == call.saga_id:
            SagaEnding(draft, input.address, attempt.cause).continue_abort()
        return problem

    def _obey(self, attempt: Attempt, input: Control) -> None:
        draft, saga_id = attempt.draft, str(attempt.row.saga_id)
        if input.type == reports.CHILD_STARTED:
            outcomes.note_child(draft, input.address, saga_id, input.body)
        elif input.type == reports.ABORT and draft.sagas[input.address].is_live(saga_id):
            abort_from_outside(attempt, input.address, _PARENT_IS_GONE)

    def _fire(self, attempt: Attempt, input: Fired) -> None:
        row, draft = attempt.row, attempt.draft
        timeouts = SagaTimeouts(draft, input.address)
        timeout = timeouts.get(input.timeout_id)
        if timeout is None or timeout.trigger_id != row.message_id:
            return
        saga = known(input.receiver, row.saga_type)
        cls = saga.timeout_class(timeout.type)
        if cls is None:
            raise UnknownType(
                f'{saga.cls.__name__} has no @on_timeout handler for "{timeout.type}". If the '
                f'class was renamed, give it aliases=["{timeout.type}"].'
            )
        message, handler = decode(cls, row.body), saga.timeout_handlers[cls]
        attempt.fires(view(timeout, draft.now, saga, message))
        # Middleware may skip the handler, and the timeout is spent all the same.
        timeouts.fire(timeout)
        attempt.run(message, lambda _: self._run(attempt, input.address, handler, message))

    def _tell(
        self, attempt: Attempt, input: Outcome, option: str, call: CallRow, body: bytes
    ) -> None:
        row, draft, attempt.call_meta = attempt.row, attempt.draft, call.meta
        if (method := getattr(call.meta, option)) is None:
            journal.note(draft, input.address, "handled", attempt.cause)
            return
        try:
            handler, cls = known(input.receiver, row.saga_type).outcome_handler(option, method)
        except InvalidArgument as error:
            raise UnknownType(str(error)) from None
        try:
            check_size("The outcome", len(body), draft.setup.settings.max_bytes)
            message = codec.load(cls, body)
        except InvalidArgument as error:
            task = codec.parse("The outcome", row.body)["task"]
            raise Unrecoverable(f"{handler.label} cannot take what {task} gave. {error}") from None
        attempt.run(message, lambda _: self._run(attempt, input.address, handler, message))

    def _run(
        self,
        attempt: Attempt,
        address: Address,
        handler: Handler,
        message: Message,
        blank: Saga | None = None,
    ) -> None:
        saga = states.load(attempt.draft, address) if blank is None else blank
        attempt.running = running = RunningSaga(attempt, address, is_new=blank is not None)
        self._handle(attempt, handler, saga, message)
        ending = running.ending()
        states.save(attempt.draft, address, saga, handler.label, ending.ending if ending else None)
        if ending:
            running.finish(ending)
        attempt.running = None

    def _handle(self, attempt: Attempt, handler: Handler, saga: Saga, message: Message) -> None:
        attempt.call(handler.function, saga, message)


def abort_from_outside(attempt: Attempt, address: Address, reason: str) -> None:
    cause = attempt.cause._replace(reason=reason)
    SagaEnding(attempt.draft, address, cause).abort(from_outside=True)


def was_held_up(row: StoredMessage, saga: SagaRow) -> bool:
    """Whether the saga has ended while the message was being retried, or waited behind a retry."""
    if saga.status not in ("aborting", "completed") or row.saga_id not in (None, saga.id):
        return False
    came_in_time = saga.completed_at is None or row.ordered_at <= saga.completed_at
    return came_in_time and bool(row.attempts or row.deferrals)


def set_aside(attempt: Attempt, address: Address, *, accepted_by: str | None) -> None:
    """Put a row aside until its saga goes on or ends. A live one has then accepted it."""
    share = _share(attempt, address)
    share.available_at = NEVER
    share.meta = replace(share.meta, set_aside_for=accepted_by or True)
    attempt.draft.add(Post(share))


def _share(attempt: Attempt, address: Address) -> MessageRow:
    """One saga's part of the row, to be held in the row's own place in time."""
    share = but(attempt.row.share_for(address), held=True)
    if share.kind == "share":
        attempt.is_open, attempt.shares = True, attempt.shares + 1
        if not _starts_child(attempt, address):
            share.meta = replace(share.meta, parent=None)
    return share


def _starts_child(attempt: Attempt, address: Address) -> bool:
    inputs = (each for each in attempt.routed.inputs if isinstance(each, Received))
    return any(address in each.addresses and each.handler.mark.role == "starts" for each in inputs)


def _is_early(attempt: Attempt, input: Received, saga: SagaRow) -> bool:
    """Whether a message that has no live saga is to wait for one."""
    if saga.status != "new" or input.handler.mark.ignore:
        return _awaits_start(attempt, input, saga)
    if attempt.row.held and input.receiver.not_found_handler_for(type(input.message)):
        return _awaits_start(attempt, input, saga)
    # ``refusal`` has listed any other that has waited in vain.
    return True


def _awaits_start(attempt: Attempt, input: Received, saga: SagaRow) -> bool:
    draft, row = attempt.draft, attempt.row
    if input.handler.mark.ignore or row.saga_id or saga.status not in ("new", "completed"):
        return False
    if row.held and not row.meta.set_aside_for:
        return has_waiting_start(draft, input)
    # The key has had a run. But for its limit, the next would have begun, and taken the message.
    return has_limited_start(draft, input)


def _hold(attempt: Attempt, input: Received | ReceivedByLookup, address: Address) -> None:
    draft, share = attempt.draft, _share(attempt, address)
    # A start waits out an abort, and another message its start, however long. Neither may spin.
    least = 1 if input.handler.mark.role == "starts" or attempt.row.held else 0
    share.available_at = draft.now + timedelta(seconds=max(draft.setup.settings.early_wait, least))
    draft.add(Post(share))


def _list_accepted(attempt: Attempt, address: Address) -> None:
    row = attempt.row
    why = (
        f"{row.type} was waiting for {address.saga_type} {address.key!r}, which was then aborted "
        "or terminated. Retry it if it is meant for a new run, or discard it."
    )
    _list(attempt, address, why)


def _list(attempt: Attempt, address: Address, why: str) -> None:
    attempt.is_open = True
    list_accepted(attempt.draft, attempt.row.share_for(address), why)


def _not_found(attempt: Attempt, input: Received | ReceivedByLookup, address: Address) -> None:
    handler = input.receiver.not_found_handler_for(type(input.message))
    if handler is None:
        _drop(attempt, address)
    else:
        attempt.call(handler.function, input.receiver.cls, input.message)
        _record_unhandled(attempt, address)


def _drop(attempt: Attempt, address: Address) -> None:
    row = attempt.row
    if row.meta.was_accepted:
        why = f"{row.type} was retried, but {address.saga_type} {address.key!r} has no run to take"
        _list(attempt, address, f"{why} it. Retry it once there is one, or discard it.")
        return
    fields = recovery.log_fields(row, [address])
    text = "%s %s is dropped: it has no live %s %r."
    logger.info(text, row.type, row.message_id, *address, extra=fields)
    _record_unhandled(attempt, address)


def _record_unhandled(attempt: Attempt, address: Address) -> None:
    saga = attempt.draft.sagas[address]
    saga_id = attempt.row.saga_id or (None if saga.status == "new" else saga.id)
    event = "late" if saga_id else "ignored"
    if address.saga_type.startswith(LOCK_MARK):
        # The key is a lookup's value, which may be personal, and which no erase could find here.
        address = address._replace(key="")
    journal.note(attempt.draft, address, event, attempt.cause, saga_id=saga_id)
