"""Storing what arrives from the broker. Once one of these returns, it is safe to acknowledge."""

from typing import Any

from celery_sagas.api import results
from celery_sagas.api.ids import new_id
from celery_sagas.core import crash
from celery_sagas.core.rows import MessageRow, StoredMessage
from celery_sagas.engine import recovery, relay
from celery_sagas.engine.calls import outcome_row
from celery_sagas.engine.mail import Mail
from celery_sagas.engine.pump import Pump
from celery_sagas.engine.runtime import Runtime
from celery_sagas.engine.sender import Address
from celery_sagas.engine.unit import Unit
from celery_sagas.store.store import Store


def accept_message(runtime: Runtime, row: MessageRow) -> None:
    mail = Mail(runtime)
    mail.add_once(row)
    _store(runtime, mail, row)


def accept_success(
    runtime: Runtime,
    address: Address,
    task_id: str,
    result: Any,
    exact_result: str,
    shapes: Any = None,
) -> None:
    """``result`` is plain JSON data. ``exact_result`` is the text that an undo is given back."""
    body = {"task": address["task"], "task_id": task_id, "result": result}
    if shapes:
        body[results.SHAPES] = shapes
    row = outcome_row(address, "TaskSucceeded", body)
    if address["keep_result"]:
        row.meta["result"] = exact_result
    _accept_outcome(runtime, row)


def accept_failure(runtime: Runtime, address: Address, task_id: str, error: str) -> None:
    body = {"task": address["task"], "task_id": task_id, "error": error}
    _accept_outcome(runtime, outcome_row(address, "TaskFailed", body))


def accept_request(runtime: Runtime, pump: Pump, row: MessageRow) -> None:
    """Store a satellite request and apply it at once, so that requests keep their order."""
    token = new_id()

    def store_claimed(store: Store) -> StoredMessage | None:
        now = row.ordered_at = row.available_at = store.now()
        if not store.messages.first_sight(row.message_id, now):
            return None
        found = store.sagas.locate(str(row.saga_id))
        if found and found.saga_type in runtime.registry.saga_names(str(row.saga_type)):
            row.saga_type, row.key = found
        return store.messages.add_claimed(row, token, now + recovery.LEASE)

    crash.reach("received", [row])
    stored = runtime.transact_in_worker(store_claimed)
    crash.reach("stored", [row])
    if stored is None:
        relay.publish_due(runtime)
    elif pump.handle(token, [stored]).made_ready:
        runtime.publisher.wake()
    crash.reach("before_acknowledge", [row])


def accept_unreadable(runtime: Runtime, row: MessageRow, fingerprint: str) -> None:
    """Keep bad input in the failed list, once however often the broker delivers it."""

    def park(store: Store) -> Unit:
        unit = Unit(runtime, store)
        if store.messages.first_sight(fingerprint, unit.now):
            recovery.park_new(unit, row, row.meta["problem"], 1)
            unit.write()
        return unit

    runtime.transact_in_worker(park).mail.committed()


def _accept_outcome(runtime: Runtime, row: MessageRow) -> None:
    # A repeat needs no deduplication record: it finds that its call has moved on.
    mail = Mail(runtime)
    mail.add(row)
    _store(runtime, mail, row)


def _store(runtime: Runtime, mail: Mail, row: MessageRow) -> None:
    crash.reach("received", [row])
    runtime.transact_in_worker(mail.write)
    crash.reach("stored", [row])
    mail.committed()
    crash.reach("before_acknowledge", [row])
