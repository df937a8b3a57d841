"""What a handle does to a run: start it, read it, send to it and abort it."""

import threading
from dataclasses import replace
from typing import Any

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound, Unrecoverable
from celery_sagas.api.handle import ENDED, Sending, Sighting, Wanted
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.outcomes import Outcome
from celery_sagas.api.saga import Saga
from celery_sagas.engine import asks, journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import Ask
from celery_sagas.engine.route import known
from celery_sagas.engine.rows import Address, Cause
from celery_sagas.instances.changes import LockedSaga, SagaChange
from celery_sagas.operations import callers
from celery_sagas.operations.names import key_text
from celery_sagas.runs.sightings import sight
from celery_sagas.runtime import Runtime
from celery_sagas.sagas.starts import start_types, stored_at
from celery_sagas.store.store import Store


def start(runtime: Runtime, name: str, message: Message, options: Sending) -> Wanted:
    """Store a start, with the row that its handle reads. A known id stores neither again."""
    saga = known(runtime.registry.saga(name), name)
    id = new_id() if options.id is None else check_name("task_id", options.id)
    key = id if saga.cls.__is_keyless__ else _key_in(saga, message, options)
    ask: Ask = {"id": id, "token": new_id(), "reply": None, "starts": (saga.name, str(key))}

    address, named = Address(saga.name, str(key)), replace(options, id=id)
    callers.post(runtime, options.session, lambda s: s.send_to(address, message, named, ask=ask))
    committed, database = None, runtime.database
    if not (options.session or runtime.attempt()) and database.has_caller(None):
        database.after_commit(None, (committed := threading.Event()).set)
    return Wanted(saga.names, key, id, committed=committed)


def locate(runtime: Runtime, cls: type[Saga], key: object, id: str | None) -> Wanted:
    if (key is None) == (id is None):
        raise InvalidArgument(f"Give either the key of a {cls.__name__}, or the id= of its start.")
    saga = runtime.registry.saga(cls.__stored_names__[0]) or SagaDefinition(cls)
    if id is not None:
        return Wanted(saga.names, None, check_name("id", id))
    return Wanted(saga.names, key_text(saga.cls, key), None, start_types(saga))


def is_uncommitted(runtime: Runtime, wanted: Wanted) -> bool:
    """Return whether the start is in a framework's transaction that the caller has open."""
    is_pending = wanted.committed is not None and not wanted.committed.is_set()
    return is_pending and runtime.database.has_caller(None)


def look(runtime: Runtime, wanted: Wanted) -> Sighting:
    if is_uncommitted(runtime, wanted):
        return found(wanted, None)
    with runtime.connect() as store:
        return found(wanted, sight(store, [wanted])[wanted])


def found(wanted: Wanted, seen: Sighting | None) -> Sighting:
    if seen is None:
        raise NotFound(
            f"There is no {wanted.names[0]} {wanted.start_id or wanted.key!r:.100}. Its start has "
            "not committed, or its run ended longer ago than the retention."
        )
    return seen


def send(runtime: Runtime, wanted: Wanted, message: Message, options: Sending) -> str:
    check_message(message)
    saga, name = known(runtime.registry.saga(wanted.names[0]), wanted.names[0]), type(message)
    if saga.handler_for(name) is None:
        raise InvalidArgument(f"{saga.name} takes no {name.__name__}. Add it to its receives=.")
    key, saga_id = wanted.key, None
    # A keyless workflow's key has only ever this run.
    if key is None or (wanted.start_id and not saga.cls.__is_keyless__):
        key, saga_id = _run_of(runtime, wanted)
    if (own := _key_in(saga, message, options)) not in (None, key):
        raise InvalidArgument(f"This {name.__name__} is for {saga.name} {own!r}, not for {key!r}.")
    address = Address(saga.name, key)
    return callers.post(
        runtime, options.session, lambda s: s.send_to(address, message, options, saga_id=saga_id)
    )


def abort(runtime: Runtime, wanted: Wanted, cause: Cause, session: Any) -> None:
    """Abort the run that a start has led to, and never another run of the same key."""

    def work(draft: Draft, store: Store) -> None:
        key = found(wanted, sight(store, [wanted])[wanted]).key
        draft.lock(addresses := [Address(name, key) for name in wanted.names])
        address = stored_at(draft, addresses)
        [start], saga = store.answers.locked([str(wanted.start_id)]), draft.sagas[address]
        if start.status in ENDED:
            raise ChangeRejected("SagaNotLive", f"{address.saga_type} {key!r} is {start.status}.")
        if start.saga_id == saga.id:
            change = SagaChange("abort")
            LockedSaga(runtime, (draft, store)).make(change, saga, cause.actor, cause.reason)
        else:
            asks.withdraw_start(draft, start, Outcome(reason=cause.reason))
            journal.note(draft, address, "withdrawn", cause._replace(message_id=start.message_id))

    if runtime.attempt():
        raise InvalidArgument("A handler cannot abort a run. Send that workflow a message.")
    callers.in_draft(runtime, session, work)


def _run_of(runtime: Runtime, wanted: Wanted) -> tuple[str, str | None]:
    """Return a start's key, and the id of its run if that has begun."""
    with runtime.connect() as store:
        seen = sight(store, [wanted])[wanted]
    if seen is None and wanted.key is not None:
        return wanted.key, None  # The start may be in the same transaction as the message.
    seen = found(wanted, seen)
    if seen.saga_id is None and (seen.is_queued or seen.update.status != "pending"):
        how = "waits behind another run" if seen.is_queued else f"is {seen.update.status}"
        raise InvalidArgument(
            f"This start of {wanted.names[0]} {seen.key!r} {how}, so it cannot be sent a message."
        )
    return seen.key, seen.saga_id


def _key_in(saga: SagaDefinition, message: Message, options: Sending) -> str | None:
    """Return None for a message that does not hold the key."""
    handler = saga.handler_for(type(message))
    if handler is None or handler.find_key is None or handler.mark.by:
        return None
    if saga.cls.__is_keyless__ and handler.mark.role == "starts":
        raise InvalidArgument(f"{type(message).__name__} starts a new {saga.name}. Use delay.")
    try:
        return saga.correlate(handler, message, options.headers or {})[0]
    except Unrecoverable as error:
        raise InvalidArgument(str(error)) from None
