"""``sagas.instances``: seeing what happened to a saga, and pausing, repairing or ending it."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast, get_args

from pydantic_core import PydanticSerializationError, to_jsonable_python

from celery_sagas.api import codec, keys
from celery_sagas.api import state as saga_state
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound, suggestion
from celery_sagas.api.instances import Instance, InstanceStatus, JournalEntry
from celery_sagas.api.saga import Saga
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.core import journal
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Amend, Open, Save
from celery_sagas.core.route import known
from celery_sagas.core.rows import Address, Cause, SagaRow
from celery_sagas.features import callers, early_mail, erasing, lookups, naming, starts
from celery_sagas.features.endings import SagaEnding
from celery_sagas.features.timeouts import SagaTimeouts
from celery_sagas.runtime import Runtime
from celery_sagas.store.search.instances import InstanceSearch
from celery_sagas.store.store import Store

_T = TypeVar("_T")
_LAST, _NO_LIMIT = 2**63 - 1, 2**31 - 1
_LIVE = ("live", "failed", "paused")
_PRECEDENCE = ("live", "aborting", "completed")


class InstanceList:
    """``saga`` is a saga class, a workflow, or the name that either is stored under."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def list(
        self,
        *,
        saga: object = None,
        status: InstanceStatus | None = None,
        limit: int | None = None,
        after: Instance | None = None,
    ) -> builtins.list[Instance]:
        """In the order of their keys. For the next page, pass the last one as ``after``."""
        naming.check_limit(limit)
        naming.check_choice("status", status, get_args(InstanceStatus))
        names = naming.saga_names(self._runtime.registry, saga)
        with self._runtime.connect() as store:
            place = Address(after.saga_type, after.key) if after else None
            return list(
                map(self._view, InstanceSearch(store.sql).page(names, status, place, limit))
            )

    def get(self, saga: object, key: object) -> Instance | None:
        """None if it has not started, or ended longer ago than its retention."""
        with self._runtime.connect() as store:
            row = self._find(store, saga, key)
        return self._view(row) if row else None

    def journal(
        self,
        saga: object,
        key: object,
        *,
        limit: int | None = None,
        after: JournalEntry | int | None = None,
        before: JournalEntry | int | None = None,
    ) -> builtins.list[JournalEntry]:
        """The key's entries, oldest first. With ``before``, the last ``limit`` before that one."""
        naming.check_limit(limit)
        registry, mark = self._runtime.registry, before if after is None else after
        place = mark.seq if isinstance(mark, JournalEntry) else min(mark or 0, _LAST)
        backwards = after is None and before is not None
        most = _NO_LIMIT if limit is None else limit
        names = naming.saga_names(registry, saga)
        with self._runtime.connect() as store:
            found = sorted(
                (
                    pair
                    for text in naming.key_texts(registry, saga, key)
                    for pair in store.journal.page(names, text, place, most, backwards=backwards)
                ),
                key=lambda pair: pair[0],
            )
        return [
            JournalEntry(seq, *(getattr(row, name) for name in _COLUMNS), **row.details)
            for seq, row in (found[-most:] if backwards else found[:most])
        ]

    def pause(
        self,
        saga: object,
        key: object,
        *,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """Keep its messages, timeouts and outcomes waiting. Its running tasks go on."""

        def pause(change: _Change) -> None:
            if change.needs(*_LIVE) != "paused":
                change.draft.add(Amend(change.address, {"paused_at": change.draft.now}))
                change.note("paused")

        return self._change(saga, key, actor, reason, session, pause)

    def resume(
        self,
        saga: object,
        key: object,
        *,
        shift_timeouts: bool = False,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """Handle what was kept, in order. Its timeouts can be put off by the pause's length."""

        def resume(change: _Change) -> None:
            change.needs(*_LIVE)
            draft, address, paused_at = change.draft, change.address, change.before.paused_at
            if paused_at is None:
                return
            timeouts = SagaTimeouts(draft, address)
            for row in draft.timeouts_of(change.before, None) if shift_timeouts else ():
                timeouts.apply(
                    ChangeRequest("Reschedule", row.id, row.due_at + (draft.now - paused_at))
                )
            draft.extend([Amend(address, {"paused_at": None}), Open(address)])
            change.note("resumed")

        return self._change(saga, key, actor, reason, session, resume)

    def abort(
        self,
        saga: object,
        key: object,
        *,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """Cancel its calls, let a workflow clean up, undo the calls newest first, and end it.

        One whose start no worker has reached yet runs no code.
        """

        def abort(change: _Change) -> None:
            if change.needs(*_LIVE, "aborting") != "aborting":
                SagaEnding(change.draft, change.address, change.cause).abort(from_outside=True)
                change.note("aborting")

        return self._change(saga, key, actor, reason, session, abort, ends="aborted")

    def terminate(
        self,
        saga: object,
        key: object,
        *,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """End it at once, undoing nothing. Its children go on."""

        def terminate(change: _Change) -> None:
            if change.needs(*_LIVE, "aborting") != "aborting" or change.before.meta.clean_up:
                early_mail.move_to_mailbox(change.draft, change.address)
            SagaEnding(change.draft, change.address, change.cause).terminate()
            change.note("terminated")

        return self._change(saga, key, actor, reason, session, terminate, ends="terminated")

    def edit(
        self,
        saga: object,
        key: object,
        *,
        state: Saga | Mapping[str, Any] | bytes,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """Replace its state with an object or its JSON; or, given a dict, set those fields."""

        def edit(change: _Change) -> None:
            change.needs(*_LIVE)
            if expected_version not in (None, version := change.before.version):
                detail = f"{change.name} is at version {version}, not {expected_version}."
                raise ChangeRejected("VersionMismatch", detail)
            _edit(change, state)
            change.note("edited")

        return self._change(saga, key, actor, reason, session, edit)

    def erase(
        self,
        saga: object,
        key: object,
        *,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """Terminate it, and remove every body, payload, state and argument stored for its key."""

        def erase(change: _Change) -> None:
            draft, address = change.draft, change.address
            left = erasing.erase(draft, change.store, address)
            if change.before.status in ("live", "aborting"):
                SagaEnding(draft, address, change.cause).terminate()
            journal.note(draft, address, "erased", change.cause, effects=left)

        return self._change(saga, key, actor, reason, session, erase, may_be_absent=True)

    def _change(
        self,
        saga: object,
        key: object,
        actor: str | None,
        reason: str | None,
        session: Any,
        act: Callable[[_Change], None],
        *,
        may_be_absent: bool = False,
        ends: str | None = None,
    ) -> Instance:
        """An act that ``ends`` the saga also stops a start that is still waiting."""
        cause, registry = naming.operator(actor, reason), self._runtime.registry
        if self._runtime.attempt():
            raise InvalidArgument("A handler cannot operate on a saga. Send that saga a message.")

        def work(draft: Draft, store: Store) -> Instance:
            names = naming.saga_names(registry, saga)
            row, found, waiting = self._find(store, saga, key), registry.saga(names[0]), []
            if ends and found and (row is None or row.status in ("completed", "new")):
                with suppress(InvalidArgument):
                    text = row.key if row else naming.key_text(found.cls, key)
                    waiting = starts.lock_waiting(draft, store, found, text)
            if row and not waiting:
                address = Address(row.saga_type, row.key)
            elif found and waiting:
                address = Address(found.name, text)
            elif found and may_be_absent:
                # Its messages may have failed, or be held, though it never started.
                address = Address(found.name, naming.key_text(found.cls, key))
            else:
                guess = suggestion(names[0], [e.name for e in registry.sagas if e.name != names[0]])
                raise NotFound(
                    f"There is no {names[0]} {key!r:.100}.{guess * (not registry.saga(names[0]))}"
                )
            draft.lock([address])
            if waiting and draft.sagas[address].status in ("completed", "new"):
                starts.forestall(draft, address, waiting, str(ends))
            act(_Change(draft, store, address, cause))
            return self._view(draft.sagas[address])

        return self._transact(session, work)

    def _transact(self, session: Any, work: Callable[[Draft, Store], _T]) -> _T:
        return callers.in_draft(self._runtime, session, work)

    def _find(self, store: Store, saga: object, key: object) -> SagaRow | None:
        registry = self._runtime.registry
        if saga is None:
            raise InvalidArgument("Say which saga: give its class, its workflow or its name.")
        names, texts = naming.saga_names(registry, saga), naming.key_texts(registry, saga, key)
        rows = InstanceSearch(store.sql).under(names, texts)
        rows.sort(key=lambda row: row.id, reverse=True)  # The newest, if it has had several names.
        return min(rows, key=lambda row: _PRECEDENCE.index(row.status), default=None)

    def _view(self, row: SagaRow) -> Instance:
        state, definition = None, self._runtime.registry.saga(row.saga_type)
        if definition and row.state:
            with suppress(Exception):
                state = definition.load(row.state, row.state_version)
        parent: Mapping[str, Any] | None = row.meta.parent
        names = "endpoint", "saga_type", "key", "saga_id", "call"
        times = row.started_at, row.updated_at, row.paused_at, row.completed_at
        called_by = {name: parent[name] for name in names} if parent else None
        return Instance(
            row.saga_type, row.key, row.id, status_of(row), row.version, *times, state, called_by
        )


_COLUMNS = "event", "at", "saga_type", "key", "saga_id", "type", "message_id", "body"


class _Change:
    """An operator's change to one locked saga."""

    def __init__(self, draft: Draft, store: Store, address: Address, cause: Cause) -> None:
        self.draft, self.store, self.address, self.cause = draft, store, address, cause
        self.before, self._since = draft.sagas[address], len(draft.effects)
        self.name = f"{address.saga_type} {address.key!r}"

    def needs(self, *statuses: str) -> str:
        if (status := status_of(self.before)) not in statuses:
            raise ChangeRejected("SagaNotLive", f"{self.name} is {status}.")
        return status

    def note(self, event: str) -> None:
        journal.note_step(self.draft, self.address, self.before, self._since, self.cause, event)


def status_of(row: SagaRow) -> InstanceStatus:
    if row.status == "live":
        return "paused" if row.paused_at else "failed" if row.failed_at else "live"
    if row.status == "new":
        return "terminated"  # Its key was erased, though it never started.
    return (
        "aborting" if row.status == "aborting" else cast(InstanceStatus, row.ending or "completed")
    )


def _edit(change: _Change, given: Saga | Mapping[str, Any] | bytes) -> None:
    draft, address, row = change.draft, change.address, change.before
    definition = known(draft.setup.registry.saga(address.saga_type), address.saga_type)
    cls, most = definition.cls, draft.setup.settings.max_bytes
    if cls.__unjournaled__:
        raise InvalidArgument(f"{change.name} is a workflow, whose record cannot be edited.")
    # It may be edited just because it no longer loads.
    old: Saga | None = None
    with suppress(InvalidArgument):
        old = definition.load(row.state or b"", row.state_version)
    if isinstance(given, Saga):
        if type(given) is not cls:
            raise InvalidArgument(f"The state of {change.name} cannot be a {type(given).__name__}.")
        body = definition.dump(given, most)
    elif isinstance(given, Mapping):
        current = row.state or b"{}"
        with suppress(InvalidArgument):
            current = current if old is None else definition.dump(old, most)
        stored = codec.parse("The state", current)
        try:
            body = codec.plain_json(stored | to_jsonable_python(dict(given), bytes_mode="base64"))
        except PydanticSerializationError as error:
            raise InvalidArgument(
                f"The state of {change.name} cannot be stored: {error}."
            ) from None
    else:
        body = given.encode() if isinstance(given, str) else given
    saga = definition.load(body, definition.version)
    # A field that the class has dropped may stay. A misspelt one must not look like a change.
    before = () if old is None else saga_state.unknown_fields(old)
    if unknown := [each for each in saga_state.unknown_fields(saga) if each not in before]:
        raise InvalidArgument(
            f'{cls.__name__} has no field "{unknown[0]}".{suggestion(unknown[0], cls.model_fields)}'
        )
    if keys.key_of(saga) != address.key:
        raise InvalidArgument(f"The key of {change.name} cannot be edited.")
    draft.add(Save(address, definition.dump(saga, most), definition.version))
    lookups.index(draft, address, saga)
