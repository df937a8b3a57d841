"""Class sagas: which of a saga's methods takes an input, if any."""

import logging
from datetime import timedelta
from functools import partial

from celery_sagas.api import codec
from celery_sagas.api.definition import Handler
from celery_sagas.api.errors import InvalidArgument, UnknownType, Unrecoverable
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_size
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.core.decide import Attempt
from celery_sagas.core.effects import Post, Record, Start
from celery_sagas.core.route import Fired, Outcome, Received, Requested, decode, known
from celery_sagas.core.rows import Address, CallRow, MessageRow
from celery_sagas.features import outcomes, requests
from celery_sagas.features.timeouts import SagaTimeouts, view
from celery_sagas.programs import states
from celery_sagas.programs.running import RunningSaga

logger = logging.getLogger("celery_sagas")

_PRECEDENCE = ("live", "aborting", "completed", "new")


class ClassSagas:
    def refusal(self, attempt: Attempt, input: Received) -> str | None:
        """A held message is refused if it has waited in vain."""
        saga, name = input.receiver, type(input.message).__name__
        if (
            attempt.draft.sagas[_stored_at(attempt, input)].status != "new"
            or input.handler.mark.role == "starts"
            or saga.not_found_handler_for(type(input.message))
        ):
            return None
        return (
            f"{name} waited {attempt.draft.setup.settings.early_wait:g} s (sagas_early_wait) for "
            f"{saga.name} {input.addresses[0].key!r}, which did not start. Retry it once the saga "
            'has started, or use @handles(if_missing="ignore").'
        )

    def step(self, attempt: Attempt, input: Received | Fired | Outcome | Requested) -> str | None:
        match input:
            case Received():
                self._receive(attempt, input)
            case Fired():
                self._fire(attempt, input)
            case Outcome():
                return outcomes.settle(attempt, input, partial(self._tell, attempt, input))
            case Requested():
                requests.apply(attempt.draft, attempt.row, input)
        return None

    def _receive(self, attempt: Attempt, input: Received) -> None:
        row, mark, address = attempt.row, input.handler.mark, _stored_at(attempt, input)
        saga = attempt.draft.sagas[address]
        if saga.status == "live" and row.saga_id in (None, saga.id):
            self._run(attempt, address, input.handler, input.message)
        elif input.blank is None:
            _not_found(attempt, input, address)
        elif mark.role == "starts":
            if saga.status != "new" and mark.ignore:
                _drop(attempt, address)
            elif saga.status == "aborting":
                _hold(attempt, input)
            else:
                address = input.addresses[0]
                start(attempt, address)
                self._run(attempt, address, input.handler, input.message, input.blank)
        elif saga.status == "new" and not mark.ignore and not row.held:
            _hold(attempt, input)
        else:
            _not_found(attempt, input, address)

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
        attempt.timeout = view(timeout, draft.now, saga, message)
        # Middleware may skip the handler, and the timeout is spent all the same.
        timeouts.fire(timeout)
        attempt.run(message, lambda _: self._run(attempt, input.address, handler, message))

    def _tell(self, attempt: Attempt, input: Outcome, option: str, call: CallRow) -> None:
        row, draft = attempt.row, attempt.draft
        if (method := call.meta.get(option)) is None:
            cause = draft.change("handled", input.address, type=row.type, message_id=row.message_id)
            draft.add(Record(cause))
            return
        try:
            handler, cls = known(input.receiver, row.saga_type).outcome_handler(option, method)
        except InvalidArgument as error:
            raise UnknownType(str(error)) from None
        try:
            check_size("The outcome", len(row.body), draft.setup.settings.max_bytes)
            message = codec.load(cls, row.body)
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
        held = states.take(attempt, address, blank, handler.label)
        attempt.running = running = RunningSaga(attempt, address, is_new=blank is not None)
        attempt.call(handler.function, held.saga, message)
        ending = running.ending()
        states.put_back(attempt, address, held, ending.ending if ending else None)
        if ending:
            running.finish(ending)
        attempt.running = None


def start(attempt: Attempt, address: Address) -> None:
    saga, meta = attempt.draft.sagas[address], attempt.row.meta
    origin = {"originator": meta["reply_to"]} if "reply_to" in meta else {}
    attempt.draft.add(Start(address, saga.id if saga.status == "new" else new_id(), origin))


def _stored_at(attempt: Attempt, input: Received) -> Address:
    """Under whichever of the saga's names the key's instance was stored."""
    if len(input.addresses) == 1:
        return input.addresses[0]
    return min(
        input.addresses, key=lambda each: _PRECEDENCE.index(attempt.draft.sagas[each].status)
    )


def _hold(attempt: Attempt, input: Received) -> None:
    row, draft = attempt.row, attempt.draft
    share = MessageRow(row.message_id, "share", row.type, row.body, row.headers, row.meta)
    share.saga_type, share.key = input.addresses[0]
    share.ordered_at = row.ordered_at
    # A start message waits out an abort however long that takes, so it must not spin.
    least = 1 if input.handler.mark.role == "starts" else 0
    share.available_at = draft.now + timedelta(seconds=max(draft.setup.settings.early_wait, least))
    share.held = share.routed = True
    draft.add(Post(share))


def _not_found(attempt: Attempt, input: Received, address: Address) -> None:
    handler = input.receiver.not_found_handler_for(type(input.message))
    if handler is None:
        _drop(attempt, address)
    else:
        attempt.call(handler.function, input.receiver.cls, input.message)
        _count(attempt, address)


def _drop(attempt: Attempt, address: Address) -> None:
    row = attempt.row
    fields = {"saga": address.saga_type, "key": address.key, "message_id": row.message_id}
    text = "%s %s is dropped: it has no live %s %r."
    logger.info(text, row.type, row.message_id, *address, extra=fields)
    _count(attempt, address)


def _count(attempt: Attempt, address: Address) -> None:
    row, draft = attempt.row, attempt.draft
    late = draft.sagas[address].status != "new" or row.saga_id is not None
    change = draft.change("late" if late else "ignored", address, type=row.type)
    change.message_id, change.saga_id = row.message_id, row.saga_id or change.saga_id
    draft.add(Record(change))
