"""What a worker would do with a stored message, worked out without running its handler."""

from collections.abc import Sequence

from celery_sagas.api.registry import Registry
from celery_sagas.engine.route import Received, route
from celery_sagas.engine.rows import Address, SagaRow, StoredMessage
from celery_sagas.events.statements import LAST, EventRows
from celery_sagas.messages import failures
from celery_sagas.store.store import Store

_MOST_READ = 100


def dropped_by(store: Store, registry: Registry, rows: Sequence[StoredMessage]) -> list[str | None]:
    """For each message, the saga that has ended and so would drop it, as in `Invoice A-1`."""
    inputs = [_received(registry, row) for row in rows]
    addresses = {address for each in inputs for input in each for address in input.addresses}
    sagas = {Address(row.saga_type, row.key): row for row in store.sagas.read(addresses)}
    dropping = (
        (input.addresses[0] for input in each if _is_dropped(row, input, sagas))
        for row, each in zip(rows, inputs, strict=True)
    )
    return [next(map(" ".join, each), None) for each in dropping]


def needs_force(store: Store, row: StoredMessage) -> str | None:
    """Why a retry of a failed workflow's entry may do harm."""
    found = (failures.caused_by(saga, row) for saga in store.sagas.read(row.sagas))
    return next(filter(None, map(failures.why_force, filter(None, found))), None)


def handled_since(store: Store, registry: Registry, row: StoredMessage) -> int:
    """Count the other messages that the entry's sagas have handled since it first failed.

    Only the end of each journal is read, so the count stops at about a hundred.
    """
    count = 0
    for saga_type, key in row.sagas:
        names, has_failed = registry.saga_names(saga_type), False
        for entry in EventRows(store.sql).journal(names, key, LAST, _MOST_READ, backwards=True):
            if entry.message_id == row.message_id:
                has_failed |= entry.event in ("failed", "parked")
            elif entry.event == "handled":
                count += has_failed or entry.at > (row.failed_at or entry.at)
    return count


def starters(registry: Registry, saga_type: str) -> list[str]:
    """The types of the messages that start such a saga."""
    saga = registry.saga(saga_type)
    handlers = saga.handlers.items() if saga else ()
    return [cls.__stored_names__[0] for cls, each in handlers if each.mark.role == "starts"]


def _received(registry: Registry, row: StoredMessage) -> list[Received]:
    try:
        return [input for input in route(registry, row).inputs if isinstance(input, Received)]
    except Exception:  # Routing runs users' code. Such a message fails again, and is not lost.
        return []


def _is_dropped(row: StoredMessage, input: Received, sagas: dict[Address, SagaRow]) -> bool:
    stored = [sagas[address] for address in input.addresses if address in sagas]
    if any(saga.status == "live" and row.saga_id in (None, saga.id) for saga in stored):
        return False
    if input.blank is not None and input.handler.mark.role == "starts":
        return bool(stored) and input.handler.mark.ignore
    ended = bool(stored) or input.blank is None
    return ended and not input.receiver.not_found_handler_for(type(input.message))
