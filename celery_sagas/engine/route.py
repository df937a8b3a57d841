"""Step one, route: from a stored row to typed inputs, each with the address of its saga."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from celery_sagas.api import codec, lookups
from celery_sagas.api.decorators import HandlerLimits
from celery_sagas.api.definition import Handler, SagaDefinition
from celery_sagas.api.errors import InvalidArgument, UnknownType, Unrecoverable
from celery_sagas.api.message import Message
from celery_sagas.api.registry import PlainHandler, Registry
from celery_sagas.api.saga import Saga
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.engine.meta import WorkflowFailure
from celery_sagas.engine.reports import REWIND
from celery_sagas.engine.rows import Address, MessageRow, StoredMessage, Values

_NO_LIMITS = HandlerLimits()


@dataclass(slots=True)
class Received:
    """A message for a saga."""

    # The key under the saga's stored name, then under each of its aliases.
    addresses: list[Address]
    message: Message
    receiver: SagaDefinition
    handler: Handler
    # The state that the saga starts from. A reply has none, as it never starts a saga.
    blank: Saga | None


@dataclass(slots=True)
class ReceivedByLookup:
    """A message for every saga that holds a value in a lookup."""

    # The value, as the key of a lock and of the messages that wait for it.
    address: Address
    field: str
    message: Message
    receiver: SagaDefinition
    handler: Handler
    is_indexed: bool = False


@dataclass(slots=True)
class ReceivedByHandler:
    """A message for a plain handler."""

    message: Message
    receiver: PlainHandler


@dataclass(slots=True)
class Fired:
    """One version of a timeout is due."""

    address: Address
    receiver: SagaDefinition | None
    timeout_id: str


@dataclass(slots=True)
class Outcome:
    """A called task, or its undo, has succeeded, failed or outlasted its deadline."""

    address: Address
    receiver: SagaDefinition | None
    call_id: str
    attempt: int
    succeeded: bool
    deadline: bool
    # It failed in a way that leaves open whether the task had its effect.
    unknown: bool
    # The task succeeded, but its result could not be stored.
    has_lost_result: bool
    # What an undo is given back.
    result: bytes
    # Set if an operator took this outcome from the failed list.
    decision: Literal["retry", "discard"] | None


@dataclass(slots=True)
class Requested:
    """An operator's change to a timeout, from the satellite. Its saga may not exist."""

    address: Address | None
    receiver: SagaDefinition | None
    request: ChangeRequest


@dataclass(slots=True)
class Control:
    """A notice from the engine to one saga. ``engine.reports`` lists the types."""

    address: Address
    receiver: SagaDefinition | None
    type: str
    body: dict[str, Any]


Input = Received | ReceivedByLookup | ReceivedByHandler | Fired | Outcome | Requested | Control


@dataclass(slots=True)
class Routed:
    """A row and its inputs, which succeed or fail together."""

    row: StoredMessage
    inputs: list[Input]
    addresses: list[Address]
    # What the receivers' handlers ask for.
    limits: list[HandlerLimits]
    # Set for a message, whose receivers all run inside one pass through the middleware.
    message: Message | None = None
    # Why a called message is not handled at all.
    refusal: str | None = None
    # Whether it waits for all the older rows of its sagas, even while they are retried.
    is_ordered: bool = False
    # Whether it is a timeout or a call's deadline, which must overtake nothing.
    is_timed: bool = False
    # What was so when the row was found to overtake nothing: the addresses for which older rows
    # were held and, if it is timed, what its saga could be looked up by.
    # For each, it has the time of the newest, or NEVER if any was set aside.
    held_for: Mapping[Address, datetime] = field(default_factory=dict)
    values: Values | None = None
    # When the older row that it has to wait for is next tried.
    blocked_until: datetime | None = None
    # Which of several receivers has just raised ``Rejected``.
    rejecter: str | None = None
    # Set as a workflow raises an error that is in its record, which no retry could change; and
    # what ``messages.failures`` is to keep of it.
    is_hopeless: bool = False
    failure: WorkflowFailure = field(default_factory=WorkflowFailure)

    @property
    def waits_for_older(self) -> bool:
        return self.is_timed or self.is_ordered


def route(registry: Registry, row: StoredMessage) -> Routed:
    if row.kind in ("unreadable", "outgoing"):
        raise Unrecoverable(row.meta.problem or "It is not a message for this endpoint.")
    if row.kind in ("timeout", "outcome", "request", "control"):
        return _for_own_saga(registry.saga(row.saga_type or ""), row)
    cls = registry.message_class(row.type)
    sagas, plain = _receivers(registry, row, cls) if cls else ((), ())
    if cls is None or not (sagas or plain):
        if row.kind == "event":
            return Routed(row, [], [], [])
        raise _nothing_handles(registry, row, cls)
    if row.meta.parent and not row.address and (refusal := registry.why_no_child(cls)):
        return Routed(row, [], [], [], refusal=refusal)
    routed = Routed(row, [], [], [], decode(cls, row.body))
    assert routed.message is not None
    for saga, handler in sagas:
        found = _for_saga(row, routed.message, saga, handler)
        routed.inputs.append(found)
        routed.addresses += (
            [found.address] if isinstance(found, ReceivedByLookup) else found.addresses
        )
        routed.limits.append(handler.mark.limits)
        routed.is_ordered |= saga.ordered or row.meta.set_aside_for is not None
    for function in plain:
        routed.inputs.append(ReceivedByHandler(routed.message, function))
        routed.limits.append(registry.limits[function])
    return routed


def intended(
    registry: Registry, row: MessageRow
) -> list[Received | ReceivedByLookup | ReceivedByHandler | None]:
    """Find whom a message is for, from the fields that can be read, even if it is not valid.

    The receivers are in ``route``'s order. None stands for a saga for which it has no usable key.
    """
    cls = registry.message_class(row.type) if row.kind in ("message", "event") else None
    if cls is None:
        return []
    message, receivers = codec.load_partly(cls, row.body), registry.receivers(cls)
    found: list[Received | ReceivedByLookup | ReceivedByHandler | None] = []
    for saga, handler in receivers.sagas:
        try:
            found.append(_for_saga(row, message, saga, handler))
        except Unrecoverable:
            found.append(None)
    return [*found, *(ReceivedByHandler(message, function) for function in receivers.plain)]


def _for_saga(
    row: MessageRow, message: Message, saga: SagaDefinition, handler: Handler
) -> Received | ReceivedByLookup:
    by, address = handler.mark.by, row.address
    is_start = handler.mark.role == "starts"
    if address and row.saga_id:
        return Received([address], message, saga, handler, None)
    # Then the key is not in the message's fields.
    if saga.cls.__is_keyless__ if is_start else row.meta.is_direct or handler.find_key is None:
        key = row.message_id if row.key is None else row.key
        addresses = [Address(name, key) for name in saga.names]
        return Received(addresses, message, saga, handler, saga.blank_for(key))
    if address and by and address.saga_type in saga.names:
        return Received([address], message, saga, handler, None)
    if by is None:
        key, blank = saga.correlate(handler, message, row.headers)
        return Received([Address(name, key) for name in saga.names], message, saga, handler, blank)
    lock = Address(lookups.lock_name(saga.name, by), saga.value_in(handler, message, row.headers))
    return ReceivedByLookup(lock, by, message, saga, handler)


def receiver_name(place: int, input: Input) -> str:
    """What tells one of a message's several receivers from the others."""
    name = getattr(input.receiver, "name", None) or getattr(input.receiver, "__name__", "")
    return f"{place} {name}"


def decode(cls: type[Message], body: bytes) -> Message:
    try:
        return codec.load(cls, body)
    except InvalidArgument as error:
        raise Unrecoverable(str(error)) from None


def registered_saga(registry: Registry, name: str) -> SagaDefinition:
    """Return the saga that is stored under the name, or raise ``UnknownType``."""
    return known(registry.saga(name), name)


def known(saga: SagaDefinition | None, name: str | None) -> SagaDefinition:
    """Return the saga that was looked up by the name, or raise ``UnknownType`` if it is None."""
    if saga is None:
        raise UnknownType(
            f'No saga named "{name}" is registered in this worker. If the class was renamed, give '
            f'it aliases=["{name}"].'
        )
    return saga


def _for_own_saga(saga: SagaDefinition | None, row: StoredMessage) -> Routed:
    address, meta = row.address, row.meta
    limits = (saga and saga.cls.__outcome_limits__) or _NO_LIMITS
    found: Input
    is_timed = row.kind == "timeout"
    if meta.request or address is None:
        assert meta.request is not None
        found = Requested(address, saga, replace(meta.request, payload=row.body or None))
    elif row.kind == "timeout":
        found = Fired(address, saga, str(meta.timeout_id))
        if saga and (cls := saga.timeout_class(row.type)):
            limits = saga.timeout_handlers[cls].mark.limits
    elif outcome := meta.outcome:
        is_timed = outcome.is_deadline
        how = row.type == "TaskSucceeded", is_timed, outcome.is_unknown, outcome.has_lost_result
        rest = codec.as_bytes(outcome.result), outcome.decision
        found = Outcome(address, saga, outcome.call, outcome.attempt, *how, *rest)
    else:
        found = Control(address, saga, row.type, codec.parse(row.type, row.body))
    ordered = row.kind in ("outcome", "control") and bool(
        meta.set_aside_for or (saga and saga.ordered)
    )
    # A rewind goes ahead of an input that is being retried, whose fault it may be meant to mend.
    ordered &= row.type != REWIND
    addresses = [address] if address else []
    return Routed(row, [found], addresses, [limits], is_ordered=ordered, is_timed=is_timed)


def _receivers(
    registry: Registry, row: MessageRow, cls: type[Message]
) -> tuple[tuple[tuple[SagaDefinition, Handler], ...], tuple[PlainHandler, ...]]:
    everyone = registry.receivers(cls)
    if row.saga_type is None:
        return everyone.sagas, everyone.plain
    name = row.saga_type
    saga = known(registry.saga(name) or registry.saga(lookups.saga_name_in(name)), name)
    handler = saga.handler_for(cls)
    return ((saga, handler),) if handler else (), everyone.plain if row.kind == "reply" else ()


def _nothing_handles(registry: Registry, row: MessageRow, cls: type[Message] | None) -> Exception:
    for saga in registry.sagas if cls and not row.address else ():
        if cls and saga.cls.__is_keyless__ and saga.handler_for(cls):
            return UnknownType(
                f'"{row.type}" does not say which {saga.name} it is for. Send it with '
                f"{saga.name}.handle(id).send, or name its field or a Lookup in receives=."
            )
        if cls and (handler := saga.handler_for(cls)):
            return UnknownType(
                f'"{row.type}" was sent as an ordinary message, but {handler.label} has reply=True '
                "and takes it only as a reply. Answer the saga's own message with ctx.reply, or "
                "drop reply=True and give the handler a key."
            )
    return UnknownType(
        f'Nothing in this worker handles "{row.type}"'
        + (f" for {row.saga_type}" if row.address else "")
        + ". Register its saga or handler, route it to its endpoint with sagas_routes, or, "
        f'if the class was renamed, give it aliases=["{row.type}"].'
    )
