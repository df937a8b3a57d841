"""Working out, before any lock is taken, who receives a message and which sagas it touches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from celery_sagas.api import codec, keys
from celery_sagas.api.definition import Handler, SagaDefinition
from celery_sagas.api.errors import InvalidArgument, UnknownType, Unrecoverable
from celery_sagas.api.message import Message
from celery_sagas.api.registry import PlainHandler, Registry
from celery_sagas.api.saga import Saga
from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.engine.instance import unknown_saga


class Target(NamedTuple):
    definition: SagaDefinition
    handler: Handler
    # The key under the saga's stored name, then under each of its aliases.
    refs: list[Address]
    # The state that the saga starts from. A reply has none, as it never starts a saga.
    blank: Saga | None


@dataclass
class Plan:
    row: StoredMessage
    refs: list[Address] = field(default_factory=list)
    message: Message | None = None
    targets: list[Target] = field(default_factory=list)
    plain: tuple[PlainHandler, ...] = ()


def make_plan(registry: Registry, row: StoredMessage) -> Plan:
    if row.kind in ("unreadable", "outgoing"):
        raise Unrecoverable(row.meta.get("problem", "It is not a message for this endpoint."))
    addressed = [Address(row.saga_type, row.key)] if row.saga_type and row.key is not None else []
    if row.kind in ("timeout", "outcome", "request"):
        return Plan(row, addressed)
    cls = registry.message_class(row.type)
    sagas, plain = _receivers(registry, row, cls) if cls else ([], ())
    if cls is None or not (sagas or plain):
        if row.kind == "event":
            return Plan(row)
        raise UnknownType(
            f'Nothing in this worker handles "{row.type}"'
            + (f" for {row.saga_type}" if addressed else "")
            + ". Register its saga or handler, route it to its endpoint with sagas_routes, or, "
            f'if the class was renamed, give it aliases=["{row.type}"].'
        )
    message = decode(cls, row.body)
    if row.kind == "reply":
        targets = [Target(saga, handler, addressed, None) for saga, handler in sagas]
    else:
        targets = [target(saga, handler, message, row.headers) for saga, handler in sagas]
    return Plan(row, [ref for each in targets for ref in each.refs], message, targets, plain)


def target(
    saga: SagaDefinition, handler: Handler, message: Message, headers: Mapping[str, str]
) -> Target:
    blank = saga.correlate(handler, message, headers)
    key = keys.key_of(blank)
    return Target(saga, handler, [Address(name, key) for name in saga.names], blank)


def decode(cls: type[Message], body: bytes) -> Message:
    try:
        return codec.load(cls, body)
    except InvalidArgument as error:
        raise Unrecoverable(str(error)) from None


def _receivers(
    registry: Registry, row: StoredMessage, cls: type[Message]
) -> tuple[list[tuple[SagaDefinition, Handler]], tuple[PlainHandler, ...]]:
    everyone = registry.receivers(cls)
    if row.saga_type is None:
        return list(everyone.sagas), everyone.plain
    saga = registry.saga(row.saga_type)
    if saga is None:
        raise unknown_saga(row.saga_type)
    handler = saga.handler_for(cls)
    return [(saga, handler)] if handler else [], everyone.plain if row.kind == "reply" else ()
