"""``sagas.instances``: seeing what happened to a saga, and pausing, repairing or ending it."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

from celery_sagas.api.errors import (
    ChangeRejected,
    InvalidArgument,
    NotFound,
    NotIndexed,
    suggestion,
)
from celery_sagas.api.events import Event
from celery_sagas.api.limits import escape
from celery_sagas.api.lookups import lock_name, text_of, why_not_declared
from celery_sagas.api.outcomes import ERASED
from celery_sagas.api.saga import Saga
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.engine import asks, journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Amend, Open
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.events.statements import EventRows
from celery_sagas.instances import erasing, repair
from celery_sagas.instances.editing import LockedChange, edit_state
from celery_sagas.instances.exports import Export
from celery_sagas.instances.models import (
    RUNNABLE,
    UNFINISHED,
    Instance,
    InstanceFilter,
    InstanceStatus,
    WantedStatus,
    instance_of,
)
from celery_sagas.instances.search import InstanceSearch, has_key, holding
from celery_sagas.lookups import indexing
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.messages import format_2_mail
from celery_sagas.operations import callers, paging
from celery_sagas.operations.base import Listing
from celery_sagas.operations.names import (
    check_choice,
    check_limit,
    key_text,
    key_texts,
    saga_names,
    type_and_lookup,
)
from celery_sagas.operations.paging import Condition, Page
from celery_sagas.sagas import starts
from celery_sagas.sagas.endings import SagaEnding
from celery_sagas.steps.models import RewindPreview, Step
from celery_sagas.store.store import Store
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.timeouts.changes import SagaTimeouts

_LAST, _NO_LIMIT = 2**63 - 1, 2**31 - 1
_PRECEDENCE = ("live", "aborting", "completed")


class InstanceList(Listing):
    """Lists and repairs the instances of sagas and workflows. You get it as ``sagas.instances``.

    As ``saga``, pass a saga class, a workflow, or the name that either is stored under.
    """

    _lists_state = True

    def list(
        self,
        *,
        saga: object = None,
        status: WantedStatus | None = None,
        limit: int | None = None,
        after: Instance | None = None,
    ) -> builtins.list[Instance]:
        """Return the instances that match, in the order of their keys."""
        check_limit(limit)
        check_choice("status", status, get_args(WantedStatus))
        where = InstanceFilter(saga=saga, status=status)
        place = after.address[::-1] if after else None
        return self._instances(where, place, limit, only_started=status is None)

    def page(
        self, where: InstanceFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[Instance]:
        """Return a page of the instances that match, by key, including those yet to start."""
        start = paging.position(after, paging.TWO_NAMES)
        found = self._instances(where, start, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda saga: saga, lambda saga: saga.address[::-1])

    def count(self, where: InstanceFilter, *, up_to: int | None = None) -> int:
        """Count the instances that match and have started. Counting stops at ``up_to``."""
        with self._runtime.connect() as store:
            return self._search(store, where).count(store.sql, up_to)

    def get(self, saga: object, key: object) -> Instance | None:
        """Return the instance that has this key.

        It is None if the instance has not started, or ended longer ago than its retention.
        """
        with self._runtime.connect() as store:
            row = self._find(store, saga, key)
        return self._view(row) if row else None

    def journal(
        self,
        saga: object,
        key: object,
        *,
        limit: int | None = None,
        after: Event | int | None = None,
        before: Event | int | None = None,
    ) -> builtins.list[Event]:
        """Return what has happened to the instances with this key, oldest first.

        With ``before``, it returns the last ``limit`` entries before that one.
        """
        check_limit(limit)
        registry, mark = self._runtime.registry, before if after is None else after
        place = mark.seq if isinstance(mark, Event) else min(mark or 0, _LAST)
        backwards = after is None and before is not None
        most = _NO_LIMIT if limit is None else limit
        names = saga_names(registry, saga)
        with self._runtime.connect() as store:
            found = [
                entry
                for text in key_texts(registry, saga, key)
                for entry in EventRows(store.sql).journal(
                    names, text, place, most, backwards=backwards
                )
            ]
        found.sort(key=lambda entry: entry.seq)
        return found[-most:] if backwards else found[:most]

    def steps(self, workflow: object, key: object) -> builtins.list[Step]:
        """Return a ``Step`` for each await of a workflow's present run, oldest first.

        After the workflow has ended, the last 1,000 are kept for its retention. They then have
        their arguments and results only if the workflow's journal is ``"full"``.
        """
        with self._runtime.connect() as store:
            return repair.Steps(self._runtime, store, self._existing(store, workflow, key)).all

    def preview_rewind(self, workflow: object, key: object, *, to: int | str) -> RewindPreview:
        """Return what ``rewind`` would forget and what it could undo, and change nothing."""
        with self._runtime.connect() as store:
            row = self._existing(store, workflow, key)
            return repair.Steps(self._runtime, store, row).preview(to)

    def rewind(
        self,
        workflow: object,
        key: object,
        *,
        to: int | str,
        undo: bool | None = None,
        expected_version: int | None = None,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """Forget a step and all the steps after it, and run the workflow again from there.

        ``to`` is the step's number, or a name, which means the first step of that name. Messages
        that the forgotten steps received can be received again. If any forgotten step has an undo,
        ``undo`` must say whether to run those undos or to drop them. A failed or paused workflow
        becomes live. A workflow that is aborting or has ended is refused.
        """

        def rewind(change: LockedChange) -> None:
            change.needs_version(expected_version)
            steps = repair.Steps(self._runtime, change.store, change.before)
            steps.rewind(change.draft, to, undo, change.cause)

        return self._change(workflow, key, actor, reason, session, rewind)

    def export(self, saga: object, key: object) -> bytes:
        """Return a copy of an instance, with its timeouts, calls and waiting messages.

        Pass the copy to ``Harness.load`` to reproduce a problem in a test. Nothing in the copy is
        masked, and ``erase`` cannot reach it.
        """

        def read(draft: Draft, store: Store) -> bytes:
            row = self._existing(store, saga, key)
            draft.lock([address := Address(row.saga_type, row.key)])
            return Export.of(draft, store, address).dump()

        return callers.in_draft(self._runtime, None, read)

    def pause(
        self,
        saga: object,
        key: object,
        *,
        actor: str | None = None,
        reason: str | None = None,
        session: Any = None,
    ) -> Instance:
        """Pause an instance, so that its messages, timeouts and tasks' outcomes wait.

        Tasks that are already running go on.
        """

        def pause(change: LockedChange) -> None:
            if change.needs(*RUNNABLE) != "paused":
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
        """Resume a paused instance, which then handles what has waited, in order.

        With ``shift_timeouts=True``, its timeouts are put off by the length of the pause.
        """

        def resume(change: LockedChange) -> None:
            change.needs(*RUNNABLE)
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
        """Abort an instance: cancel its calls, run its undos newest first, and end it.

        A workflow's ``finally`` blocks run before the undos. If no worker has reached the
        instance's start yet, none of its code runs.
        """

        def abort(change: LockedChange) -> None:
            if change.needs(*UNFINISHED) != "aborting":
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
        """End an instance at once, and run no undo. The child sagas that it called go on."""

        def terminate(change: LockedChange) -> None:
            if change.needs(*UNFINISHED) != "aborting" or change.before.meta.clean_up:
                format_2_mail.move_to_mailbox(change.draft, change.address)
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
        """Change a saga's state by hand.

        A saga object, or its JSON, replaces the whole state. A dict sets only the fields in it.
        """

        def edit(change: LockedChange) -> None:
            change.needs(*RUNNABLE)
            change.needs_version(expected_version)
            edit_state(change, state)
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
        """Terminate an instance, and delete its stored bodies, payloads, state and arguments."""

        def erase(change: LockedChange) -> None:
            draft, address = change.draft, change.address
            left = erasing.erase(draft, change.store, address)
            if change.before.status in ("live", "aborting"):
                SagaEnding(draft, address, change.cause).terminate(is_stored=False)
            draft.add(Amend(address, {"outcome": ERASED.dump()}))
            asks.end_starts(draft, address)
            journal.note(draft, address, "erased", change.cause, effects=left)

        return self._change(saga, key, actor, reason, session, erase, may_be_absent=True)

    def _change(
        self,
        saga: object,
        key: object,
        actor: str | None,
        reason: str | None,
        session: Any,
        act: Callable[[LockedChange], None],
        *,
        may_be_absent: bool = False,
        ends: str | None = None,
    ) -> Instance:
        """An act that ``ends`` the saga also stops a start that is still waiting."""
        cause, registry = self._cause(actor, reason), self._runtime.registry
        if self._runtime.attempt():
            raise InvalidArgument("A handler cannot operate on a saga. Send that saga a message.")

        def work(draft: Draft, store: Store) -> Instance:
            names = saga_names(registry, saga)
            row, found, waiting = self._find(store, saga, key), registry.saga(names[0]), []
            awaits_place = False
            if ends and found and (row is None or row.status in ("completed", "new")):
                with suppress(InvalidArgument):
                    text = row.key if row else key_text(found.cls, key)
                    waiting = starts.lock_waiting(draft, store, found, text)
                    awaits_place = TaskRows(store.sql).has_unplaced_start(Address(found.name, text))
            is_pending = bool(waiting) or awaits_place
            if row and not is_pending:
                address = Address(row.saga_type, row.key)
            elif found and is_pending:
                address = Address(found.name, text)
            elif found and may_be_absent:
                # Its messages may have failed, or be held, though it never started.
                address = Address(found.name, key_text(found.cls, key))
            else:
                raise self._not_found(saga, key)
            draft.lock([address])
            if is_pending and draft.sagas[address].status in ("completed", "new"):
                unplaced = TaskRows(store.sql).lock_unplaced_starts(address)
                if not (waiting or unplaced):
                    raise ChangeRejected("VersionMismatch", "Its limit has just let it start.")
                starts.forestall(draft, address, waiting, unplaced, str(ends))
            act(LockedChange(draft, store, address, cause))
            return self._view(draft.sagas[address])

        return self._transact(session, work)

    def _existing(self, store: Store, saga: object, key: object) -> SagaRow:
        if (row := self._find(store, saga, key)) is None:
            raise self._not_found(saga, key)
        return row

    def _not_found(self, saga: object, key: object) -> NotFound:
        registry = self._runtime.registry
        name = saga_names(registry, saga)[0]
        guess = "" if registry.saga(name) else suggestion(name, [e.name for e in registry.sagas])
        return NotFound(f"There is no {name} {key!r:.100}.{guess}")

    def _find(self, store: Store, saga: object, key: object) -> SagaRow | None:
        if saga is None:
            raise InvalidArgument("Say which saga: give its class, its workflow or its name.")
        # A key of None is a value that no saga has, where a filter would take it for any.
        named = has_key(key_texts(self._runtime.registry, saga, key))
        search = InstanceSearch(self._names, InstanceFilter(saga=saga), named)
        rows = search.page(store.sql, None, None, with_state=True)
        rows.sort(key=lambda row: row.id, reverse=True)  # The newest, if it has had several names.
        return min(rows, key=lambda row: _PRECEDENCE.index(row.status), default=None)

    def _view(self, row: SagaRow) -> Instance:
        state, definition = None, self._runtime.registry.saga(row.saga_type)
        if definition and row.state:
            with suppress(Exception):
                state = definition.load(row.state, row.state_version)
        return instance_of(row, state)

    def _instances(
        self,
        where: InstanceFilter,
        after: Sequence[Any] | None,
        limit: int | None,
        *,
        only_started: bool = False,
    ) -> builtins.list[Instance]:
        # A saga that has not started has no lookups, but messages may wait under one's value.
        typed = _conditions(where)
        status = where.status
        absent = not only_started and (not typed or (len(typed) == 1 and where.key is None))
        found: dict[Address, Instance] = {}
        with self._runtime.connect() as store:
            search, sql = self._search(store, where), store.sql
            if absent and typed:
                values = self._values(store, where.saga, typed[0])
                search.await_only([Address(lock_name(n, field), text) for n, field, text in values])
            if absent and status is None:
                found |= _absent(search.unstarted(sql, after, limit), "unstarted")
            if absent and status in (None, "pending"):
                types = set[str]().union(*map(starts.start_types, self._runtime.registry.sagas))
                found |= _absent(search.pending(sql, types, after, limit), "pending")
            for row in search.page(sql, after, limit, with_state=self._lists_state):
                found[Address(row.saga_type, row.key)] = self._view(row)
            if absent and where.key is not None and not (found or after or status):
                found = _absent(search.in_journal(sql), "unstarted")
        # In the order of the stored text, which is the database's.
        return [found[ref] for ref in sorted(found, key=lambda r: (escape(r.key), r[0]))][:limit]

    def _search(self, store: Store, where: InstanceFilter, *more: Condition) -> InstanceSearch:
        values = (self._values(store, where.saga, each) for each in _conditions(where))
        held = [holding([LookupRows(store.sql).entry(*e) for e in each]) for each in values]
        return InstanceSearch(self._names, where, *held, *more)

    def _values(
        self, store: Store, saga: object, condition: str
    ) -> builtins.list[tuple[str, str, str]]:
        """Return each saga type, field and value that a condition such as invoice=A-1 means."""
        field, equals, value = (part.strip() for part in condition.partition("="))
        wanted = self._names.sagas(saga)
        among = [e for e in self._runtime.registry.sagas if wanted is None or e.name in wanted]
        known = ", ".join(sorted({name for each in among for name in each.lookups})) or "none"
        if not (equals and field and value):
            raise InvalidArgument(
                f'Write "{condition:.100}" as field=value. The lookups are: {known}.'
            )
        if not (declaring := [each for each in among if field in each.lookups]):
            named = why_not_declared(among[0].cls, field) if wanted and among else None
            raise InvalidArgument(
                named or f'No saga has the lookup "{field:.100}". There are: {known}.'
            )
        entries, refusals = [], []
        for each in declaring:
            if not indexing.is_indexed(self._runtime, store, each, field):
                raise NotIndexed(indexing.not_indexed(each, field))
            try:
                text = text_of(each.cls, field, value)
                entries += [(name, field, text) for name in each.names]
            except InvalidArgument as refusal:
                refusals.append(refusal)
        if not entries:
            raise refusals[0]
        return entries


def _conditions(where: InstanceFilter) -> Sequence[str]:
    return [where.where] if isinstance(where.where, str) else where.where or ()


def _absent(refs: Sequence[Address], status: InstanceStatus) -> dict[Address, Instance]:
    named = ((ref, *type_and_lookup(ref.saga_type)) for ref in refs)
    return {ref: Instance(name, ref.key, None, status, lookup=by) for ref, name, by in named}
