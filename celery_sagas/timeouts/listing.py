"""``sagas.timeouts``: seeing and changing pending timeouts from outside their sagas."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from celery_sagas.api import codec, times
from celery_sagas.api.errors import ChangeRejected, InvalidArgument
from celery_sagas.api.events import Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.saga import Saga
from celery_sagas.api.stored import stored_name
from celery_sagas.api.timeouts import (
    ChangeRequest,
    Timeout,
    timeout_id,
)
from celery_sagas.api.workflow import Workflow
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Address, TimeoutRow
from celery_sagas.events.statements import EventRows
from celery_sagas.operations import callers, names, paging
from celery_sagas.operations.base import AlreadyMade, Listing
from celery_sagas.operations.filters import bound
from celery_sagas.operations.paging import Page
from celery_sagas.operations.payloads import typed_message
from celery_sagas.operations.times import Shift, format_time
from celery_sagas.store.store import Store
from celery_sagas.timeouts.changes import apply, view
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.timeouts.search import TimeoutSearch, is_overdue, paused
from celery_sagas.timeouts.statements import TimeoutRows

_ENDINGS = {"triggered": "fired", "cancelled": "was cancelled", "ended": "ended with its saga"}


class TimeoutList(Listing):
    """Lists, moves and cancels the pending timeouts of all sagas. You get it as ``sagas.timeouts``.

    A change runs no handler by itself. A change that is refused raises ``ChangeRejected``. Each
    reschedule adds 1 to the timeout's version, so pass ``expected_version`` to change the timeout
    only if nobody else has. ``actor``, ``reason`` and ``operation_id`` go in the timeout's history.
    """

    def list(
        self,
        *,
        saga: type[Saga] | Workflow[..., Any] | str | None = None,
        key: object = None,
        name: str | None = None,
        overdue: bool | None = None,
        failed: bool | None = None,
        due_before: datetime | None = None,
        due_after: datetime | None = None,
        limit: int | None = None,
        after: Timeout | str | None = None,
    ) -> builtins.list[Timeout]:
        """Return the pending timeouts that match, soonest first."""
        names.check_limit(limit)
        start = bound(due_after, "due_after")
        where = TimeoutFilter(
            saga=saga,
            key=key,
            name=name,
            status=None if failed is None else "failed" if failed else "pending",
            due_after=start and start + timedelta.resolution,
            due_before=due_before,
        )
        with self._runtime.connect() as store:
            now = store.now()
            late = [] if overdue is None else [is_overdue(now) if overdue else ~is_overdue(now)]
            search = TimeoutSearch(self._names, where, now, *late)
            rows = search.page(store.sql, self._position(store, after), limit)
            return self._views(store, rows, now)

    def page(
        self, where: TimeoutFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[Timeout]:
        """Return a page of the timeouts that match, soonest first."""
        start, most = paging.position(after, paging.TIME_AND_ID), paging.with_one_more(limit)
        with self._runtime.connect() as store:
            now = store.now()
            rows = TimeoutSearch(self._names, where, now).page(store.sql, start, most)
            found = self._views(store, rows, now)
        return paging.page_of(found, limit, lambda each: each, lambda each: (each.due_at, each.id))

    def count(self, where: TimeoutFilter, *, up_to: int | None = None) -> int:
        """Count the timeouts that match. It stops at ``up_to``, which bounds the cost."""
        with self._runtime.connect() as store:
            return TimeoutSearch(self._names, where, store.now()).count(store.sql, up_to)

    def get(self, id: Timeout | str) -> Timeout | None:
        """Return the pending timeout that has this id, or None."""
        with self._runtime.connect() as store:
            rows = store.read_timeouts([timeout_id(id)])
            return self._views(store, rows, store.now())[0] if rows else None

    def history(self, id: Timeout | str) -> builtins.list[Event]:
        """Return what happened to a timeout, oldest first.

        All of it is kept while it is pending.
        """
        with self._runtime.connect() as store:
            return EventRows(store.sql).of_timeout(timeout_id(id))

    def reschedule(
        self,
        id: Timeout | str,
        *,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        by: times.Delay | None = None,
        message: Message | str | None = None,
        expected_version: int | None = None,
        session: Any = None,
        actor: str | None = None,
        reason: str | None = None,
        operation_id: str | None = None,
    ) -> Timeout:
        """Move a timeout, replace its message, or both.

        ``delay`` counts from now, and ``by`` from the due time. ``message`` may be JSON text, which
        is checked against the timeout's class.
        """
        due = times.when(at, delay)
        shift = None if by is None else Shift(times.duration(by, "by"))
        if shift and due is not None:
            raise InvalidArgument("Give a new time or a duration to move by, not both.")
        if due is None and shift is None and message is None:
            raise InvalidArgument(
                "There is nothing to change. Give a time, a duration or a payload."
            )
        request = ChangeRequest("Reschedule", timeout_id(id), due)
        request = self._signed(request, expected_version, actor, reason, operation_id)
        moved = self._change(request, session, message, shift)
        assert moved is not None
        return moved

    def trigger(
        self,
        id: Timeout | str,
        *,
        message: Message | str | None = None,
        expected_version: int | None = None,
        session: Any = None,
        actor: str | None = None,
        reason: str | None = None,
        operation_id: str | None = None,
    ) -> Timeout:
        """Make a timeout fire now, by rescheduling it to the present."""
        return self.reschedule(
            id,
            delay=0,
            message=message,
            expected_version=expected_version,
            session=session,
            actor=actor,
            reason=reason,
            operation_id=operation_id,
        )

    def cancel(
        self,
        id: Timeout | str,
        *,
        expected_version: int | None = None,
        session: Any = None,
        actor: str | None = None,
        reason: str | None = None,
        operation_id: str | None = None,
    ) -> None:
        """Cancel a timeout, so that it never fires.

        If it is a workflow's sleep, the sleep raises ``SleepCancelled``. To end a sleep early
        without an error, use ``trigger``.
        """
        request = ChangeRequest("Cancel", timeout_id(id))
        self._change(self._signed(request, expected_version, actor, reason, operation_id), session)

    def _signed(
        self,
        request: ChangeRequest,
        expected_version: int | None,
        actor: str | None,
        reason: str | None,
        operation_id: str | None,
    ) -> ChangeRequest:
        if expected_version is not None and type(expected_version) is not int:
            raise InvalidArgument(f"expected_version={expected_version!r} is not a whole number.")
        return replace(
            request,
            expected_version=expected_version,
            operation_id=check_name("operation_id", operation_id or self._submission or new_id()),
            actor=self._cause(actor, reason).actor,
            reason=reason,
        )

    def _change(
        self,
        request: ChangeRequest,
        session: object,
        message: Message | str | None = None,
        shift: Shift | None = None,
    ) -> Timeout | None:
        id = str(request.timeout_id)

        # A rejection is returned, and not raised, so that its entry in the history is committed.
        def work(draft: Draft, store: Store) -> Timeout | ChangeRejected | None:
            found = store.read_timeouts([id])
            draft.lock(Address(row.saga_type, row.key) for row in found)
            # Under the lock, the two requests of a double click take turns.
            for each in EventRows(store.sql).of_timeout(id) if self._submission else ():
                if each.operation_id == self._submission and not each.rejection:
                    raise AlreadyMade
            if not found:
                return ChangeRejected("TimeoutNotFound", _fate(store, id))
            seen = found[0]
            asked = self._with_payload(request, seen, message)
            if shift:
                # The new time rests on the version that was just read.
                version = seen.version if asked.expected_version is None else asked.expected_version
                due = times.instant(shift.applied_to(seen.due_at))
                asked = replace(asked, due=due, expected_version=version)
            change, row = apply(draft, seen, asked)
            if change.rejection is None:
                definition = self._runtime.registry.saga(seen.saga_type)
                saga = draft.sagas[Address(seen.saga_type, seen.key)]
                after = view(row, draft.now, definition) if row else None
                return _as_paused(after) if after and (saga.paused_at or saga.failed_at) else after
            if row is None:
                return ChangeRejected(change.rejection, _fate(store, id))
            detail = f"timeout {id} is at version {row.version}, not {asked.expected_version}."
            return ChangeRejected(change.rejection, detail)

        result = callers.in_draft(self._runtime, session, work)
        if isinstance(result, ChangeRejected):
            raise result
        return result

    def _with_payload(
        self, request: ChangeRequest, row: TimeoutRow, message: Message | str | None
    ) -> ChangeRequest:
        if message is None:
            return request
        definition = self._runtime.registry.saga(row.saga_type)
        if isinstance(message, str):
            if not (definition and (cls := definition.timeout_class(row.type))):
                raise InvalidArgument(
                    f"This code has no {row.type} timeout of {row.saga_type} to check the "
                    "payload against. Register it, or give its new class an alias."
                )
            message = typed_message(cls, message, self._runtime.settings.max_bytes)
        check_message(message)
        if definition:
            definition.check_timeout(message)
        elif row.type not in message.__stored_names__:
            raise InvalidArgument(
                f"The timeout holds a {row.type}. To change that to {type(message).__name__}, "
                f"register {row.saga_type} in this process, so that the type can be checked."
            )
        payload = codec.dump(message, self._runtime.settings.max_bytes)
        return replace(request, payload=payload, type=stored_name(type(message)))

    def _position(self, store: Store, after: Timeout | str | None) -> tuple[datetime, str] | None:
        if after is None or isinstance(after, Timeout):
            return (after.due_at, after.id) if after else None
        last = timeout_id(after)
        # It may have fired since it ended a page; its history still says where it stood.
        due = [row.due_at for row in TimeoutRows(store.sql).get([last])] or [
            each.due_at
            for each in EventRows(store.sql).of_timeout(last)
            if each.version and each.due_at
        ]
        if not due:
            raise InvalidArgument(f"after={after!r} is not the id of a known timeout.")
        return due[-1], last

    def _views(
        self, store: Store, rows: Sequence[TimeoutRow], now: datetime
    ) -> builtins.list[Timeout]:
        found = [view(row, now, self._runtime.registry.saga(row.saga_type)) for row in rows]
        kept = paused(store.sql, [each.id for each in found])
        return [_as_paused(each) if each.id in kept else each for each in found]


def _as_paused(timeout: Timeout) -> Timeout:
    return replace(timeout, paused=True, overdue=False)


def _fate(store: Store, id: str) -> str:
    """Say what became of a timeout that is not pending."""
    for change in reversed(EventRows(store.sql).of_timeout(id)):
        if ending := _ENDINGS.get(change.event):
            who = f" by {change.actor}" if change.actor else ""
            return f"timeout {id} is not pending. It {ending} at {format_time(change.at)}{who}."
    return f"timeout {id} is not pending. It has fired or been cancelled, or its saga has ended."
