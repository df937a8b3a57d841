"""``sagas.instances``: pausing, repairing and ending one saga."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from celery_sagas.api.errors import (
    ChangeRejected,
    InvalidArgument,
)
from celery_sagas.api.outcomes import ERASED
from celery_sagas.api.saga import Saga
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.engine import asks, journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Amend, Open
from celery_sagas.engine.rows import Address
from celery_sagas.instances import erasing, repair
from celery_sagas.instances.editing import LockedChange, edit_state
from celery_sagas.instances.listing import InstanceList
from celery_sagas.instances.models import (
    RUNNABLE,
    UNFINISHED,
    Instance,
)
from celery_sagas.messages import format_2_mail
from celery_sagas.operations.names import (
    key_text,
    saga_names,
)
from celery_sagas.sagas import starts
from celery_sagas.sagas.endings import SagaEnding
from celery_sagas.store.store import Store
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.timeouts.changes import SagaTimeouts


class InstanceControl(InstanceList):
    """Lists and repairs the instances of sagas and workflows. You get it as ``sagas.instances``.

    As ``saga``, pass a saga class, a workflow, or the name that either is stored under.
    """

    def rewind(
        self,
        workflow: object,
        key: object,
        *,
        to: int | str,
        undo: bool | None = None,
        force: bool = False,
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

        A rewind needs ``force=True`` if it would undo a call and then repeat it with the same
        ``flow.uuid()``, which a service would skip if that is its idempotency key.
        """

        def rewind(change: LockedChange) -> None:
            change.needs_version(expected_version)
            steps = repair.Steps(self._runtime, change.store, change.before)
            steps.rewind(change.draft, to, undo, change.cause, force=force)

        return self._change(workflow, key, actor, reason, session, rewind)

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
        """Lock the saga, call ``act`` on it, and return the saga as it then stands.

        With ``ends``, a start that is still waiting is stopped too, and gets that ending.
        """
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
