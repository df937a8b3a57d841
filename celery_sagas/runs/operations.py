"""What a handle does to a run: start it, read it, send to it and abort it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound, Unrecoverable
from celery_sagas.api.handle import ENDED, RunRef, SendOptions, Sighting
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.outcomes import RunOutcome
from celery_sagas.api.saga import Saga
from celery_sagas.engine import asks, journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import EndJob, Post
from celery_sagas.engine.meta import Ask
from celery_sagas.engine.route import registered_saga
from celery_sagas.engine.rows import START, Address, AnswerRow, Cause
from celery_sagas.engine.sender import Sender, as_message
from celery_sagas.instances.changes import LockedSaga, SagaChange
from celery_sagas.operations import callers
from celery_sagas.operations.names import key_text
from celery_sagas.runs.sightings import sight
from celery_sagas.runtime import Runtime
from celery_sagas.sagas.starts import start_types, stored_at
from celery_sagas.store.store import Store
from celery_sagas.tasks.statements import TaskRows


class NewStart:
    """A start that has its id and its key. It ``is_awaited`` if it is to have a continuation.

    ``made_id`` is a new id that the caller has had to make already.
    """

    def __init__(
        self,
        saga: SagaDefinition,
        message: Message,
        options: SendOptions,
        *,
        is_awaited: bool,
        made_id: str | None = None,
    ) -> None:
        self._may_be_known = options.id is not None
        self.id = (made_id or new_id()) if options.id is None else check_name("task_id", options.id)
        key = self.id if saga.cls.__is_keyless__ else _key_in(saga, message, options)
        self.address = Address(saga.name, str(key))
        self._names, self._message = saga.names, message
        self._options = replace(options, id=self.id)
        self._ask: Ask = {"id": self.id, "token": new_id(), "reply": None}
        self._ask["starts"] = tuple(self.address)
        if is_awaited:
            self._ask["is_awaited"] = True

    def send_once(
        self, runtime: Runtime, also: Callable[[Draft, Store], None] = lambda draft, store: None
    ) -> None:
        """Send it in the caller's transaction, and ``also`` do that, unless its id is known."""
        attempt, session = runtime.attempt(), self._options.session

        def work(draft: Draft, store: Store) -> bool:
            if self._may_be_known and self._is_among(store.answers.get([self.id])):
                return False
            self.send(attempt.sender() if attempt else Sender(runtime, draft.add))
            also(draft, store)
            return True

        def confirm(draft: Draft, store: Store) -> None:
            """Another start may have taken the id meanwhile. Only a lock sees past a snapshot."""
            self._is_among(
                (store.answers.get if store.sql.own else store.answers.locked)([self.id])
            )

        # A handler's start is not written until the handler has returned.
        if callers.in_draft(runtime, session, work) and self._may_be_known and not attempt:
            callers.in_draft(runtime, session, confirm)

    def _is_among(self, starts: list[AnswerRow]) -> bool:
        """Return whether a stored start has its id. It then takes that start's key."""
        for stored in starts:
            if stored.type != START or stored.saga_type not in self._names:
                raise taken(self.id)
            self.address = self.address._replace(key=str(stored.saga_key))
            return True
        return False

    def send(self, sender: Sender, holder: str | None = None) -> None:
        """Send it. ``holder`` is a job that keeps a place in a limit while the run lasts."""
        ask: Ask = {**self._ask, "holder": holder} if holder else self._ask
        sender.send_to(self.address, self._message, self._options, ask=ask)

    def wanted(self, runtime: Runtime) -> RunRef:
        """Return what its handle follows, once it has been sent."""
        committed, database = None, runtime.database
        if not (self._options.session or runtime.attempt()) and database.has_caller(None):
            database.after_commit(None, (committed := threading.Event()).set)
        return RunRef(self._names, self.address.key, self.id, committed=committed)


def start(
    runtime: Runtime, name: str, message: Message, options: SendOptions, *, is_awaited: bool = False
) -> RunRef:
    """Store a start, with the row that its handle reads. A known id stores neither again."""
    new = NewStart(registered_saga(runtime.registry, name), message, options, is_awaited=is_awaited)
    if options.id is None:
        callers.post(runtime, options.session, new.send)
    else:
        new.send_once(runtime)
    return new.wanted(runtime)


def taken(id: str) -> InvalidArgument:
    return InvalidArgument(f"The task id {id!r} is that of another start. Give each its own.")


def locate(runtime: Runtime, cls: type[Saga], key: object, id: str | None) -> RunRef:
    if (key is None) == (id is None):
        raise InvalidArgument(f"Give either the key of a {cls.__name__}, or the id= of its start.")
    saga = runtime.registry.saga(cls.__stored_names__[0]) or SagaDefinition(cls)
    if id is not None:
        return RunRef(saga.names, None, check_name("id", id))
    return RunRef(saga.names, key_text(saga.cls, key), None, start_types(saga))


def is_uncommitted(runtime: Runtime, wanted: RunRef) -> bool:
    """Return whether the start is in a framework's transaction that the caller has open."""
    is_pending = wanted.committed is not None and not wanted.committed.is_set()
    return is_pending and runtime.database.has_caller(None)


def look(runtime: Runtime, wanted: RunRef) -> Sighting:
    if is_uncommitted(runtime, wanted):
        return found(wanted, None)
    with runtime.connect() as store:
        store.sql.reuse_plans()
        return found(wanted, sight(store, [wanted])[wanted])


def found(wanted: RunRef, seen: Sighting | None) -> Sighting:
    if seen is None:
        raise NotFound(
            f"There is no {wanted.names[0]} {wanted.start_id or wanted.key!r:.100}. Its start has "
            "not committed, or its run ended longer ago than the retention."
        )
    return seen


def send(runtime: Runtime, wanted: RunRef, message: Message, options: SendOptions) -> str:
    check_message(message)
    saga, name = registered_saga(runtime.registry, wanted.names[0]), type(message)
    if saga.handler_for(name) is None:
        raise InvalidArgument(f"{saga.name} takes no {name.__name__}. Add it to its receives=.")
    key, saga_id = wanted.key, None
    # A keyless workflow's key has only ever this run.
    if key is None or (wanted.start_id and not saga.cls.__is_keyless__):
        key, saga_id = _run_of(runtime, wanted)
    if (own := _key_in(saga, message, options)) not in (None, key):
        raise InvalidArgument(f"This {name.__name__} is for {saga.name} {own!r}, not for {key!r}.")
    address = Address(saga.name, key)
    run = {"saga_id": saga_id, "start_id": None if saga_id else wanted.start_id}
    return callers.post(
        runtime, options.session, lambda s: s.send_to(address, message, options, ask=None, **run)
    )


def abort(runtime: Runtime, wanted: RunRef, cause: Cause, session: Any) -> None:
    """Abort the run that a start has led to, and never another run of the same key."""

    def work(draft: Draft, store: Store) -> None:
        seen = found(wanted, sight(store, [wanted])[wanted])
        key = seen.key
        draft.lock(addresses := [Address(name, key) for name in wanted.names])
        address = stored_at(draft, addresses)
        start = next(iter(store.answers.locked([str(wanted.start_id)])), None)
        saga = draft.sagas[address]
        if start and start.status in ENDED:
            raise ChangeRejected("SagaNotLive", f"{address.saga_type} {key!r} is {start.status}.")
        if start is None and seen.saga_id != saga.id:
            raise ChangeRejected("SagaNotLive", f"That run of {address.saga_type} {key!r} ended.")
        if start is None or start.saga_id == saga.id:
            change = SagaChange("abort")
            LockedSaga(runtime, (draft, store)).make(change, saga, cause.actor, cause.reason)
        else:
            asks.withdraw_start(draft, start, RunOutcome(reason=cause.reason))
            _drop_unplaced(draft, store, address, start.token)
            journal.note(draft, address, "withdrawn", cause._replace(message_id=start.message_id))

    if runtime.attempt():
        raise InvalidArgument("A handler cannot abort a run. Send that workflow a message.")
    callers.in_draft(runtime, session, work)


def _drop_unplaced(draft: Draft, store: Store, address: Address, token: str) -> None:
    """Have a withdrawn start that waits for its limit dropped now, without a place."""
    for job in TaskRows(store.sql).lock_unplaced_starts(address):
        if job.meta.ask and job.meta.ask["token"] == token:
            draft.extend([EndJob(job.id), Post(as_message(job))])


def _run_of(runtime: Runtime, wanted: RunRef) -> tuple[str, str | None]:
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


def _key_in(saga: SagaDefinition, message: Message, options: SendOptions) -> str | None:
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
