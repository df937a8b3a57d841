"""``sagas.timeouts``: seeing and changing pending timeouts from outside their sagas."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from celery_sagas.api import codec, times
from celery_sagas.api.errors import ChangeRejected, InvalidArgument
from celery_sagas.api.history import Change
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.saga import Saga
from celery_sagas.api.stored import stored_name
from celery_sagas.api.timeouts import (
    OVERDUE_AFTER,
    ChangeRequest,
    Timeout,
    timeout_id,
)
from celery_sagas.api.workflow import Workflow
from celery_sagas.core.draft import Draft
from celery_sagas.core.rows import Address, TimeoutRow
from celery_sagas.features import callers, naming
from celery_sagas.features.timeouts import SagaTimeouts, check_reschedule, view
from celery_sagas.runtime import Runtime
from celery_sagas.store.search.timeouts import FAILED, PENDING, TimeoutQuery, TimeoutSearch
from celery_sagas.store.store import Store

_TICK = timedelta(microseconds=1)


class TimeoutList:
    """``sagas.timeouts``. A change runs no handler. A refused one raises ``ChangeRejected``.

    Each reschedule adds 1 to the version, so pass ``expected_version`` to change only what you saw.
    ``actor``, ``reason`` and ``operation_id`` go in the history.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def list(
        self,
        *,
        saga: type[Saga] | Workflow[Any, Any] | str | None = None,
        key: object = None,
        overdue: bool | None = None,
        failed: bool | None = None,
        due_before: datetime | None = None,
        due_after: datetime | None = None,
        limit: int | None = None,
        after: Timeout | str | None = None,
    ) -> builtins.list[Timeout]:
        """Pending timeouts, soonest first. For the next page, pass the last one as ``after``."""
        naming.check_limit(limit)
        registry = self._runtime.registry
        with self._runtime.connect() as store:
            now = store.now()
            query = TimeoutQuery(
                (*PENDING, *FAILED) if failed is None else FAILED if failed else PENDING,
                naming.saga_names(registry, saga),
                () if key is None else naming.key_texts(registry, saga, key),
                None if due_after is None else times.instant(due_after, "due_after") + _TICK,
                None if due_before is None else times.instant(due_before, "due_before"),
                self._position(store, after),
                overdue_before=None if overdue is None else now - OVERDUE_AFTER + _TICK,
                overdue=bool(overdue),
            )
            return views(self._runtime, store, TimeoutSearch(store.sql).page(query, limit), now)

    def get(self, id: Timeout | str) -> Timeout | None:
        with self._runtime.connect() as store:
            rows = store.read_timeouts([timeout_id(id)])
            return views(self._runtime, store, rows, store.now())[0] if rows else None

    def history(self, id: Timeout | str) -> builtins.list[Change]:
        """What happened to a timeout within the retention, oldest first."""
        with self._runtime.connect() as store:
            return store.history.of_timeout(timeout_id(id))

    def reschedule(
        self,
        id: Timeout | str,
        *,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        message: Message | None = None,
        expected_version: int | None = None,
        session: Any = None,
        actor: str | None = None,
        reason: str | None = None,
        operation_id: str | None = None,
    ) -> Timeout:
        """Move a timeout, replace its payload, or both. ``delay`` counts from now."""
        due = times.when(at, delay)
        check_reschedule(due, message)
        request = ChangeRequest("Reschedule", timeout_id(id), due)
        request = signed(request, expected_version, actor, reason, operation_id)
        moved = self._change(request, message, session)
        assert moved is not None
        return moved

    def trigger(
        self,
        id: Timeout | str,
        *,
        message: Message | None = None,
        expected_version: int | None = None,
        session: Any = None,
        actor: str | None = None,
        reason: str | None = None,
        operation_id: str | None = None,
    ) -> Timeout:
        """Reschedule a timeout to the present."""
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
        request = ChangeRequest("Cancel", timeout_id(id))
        self._change(signed(request, expected_version, actor, reason, operation_id), None, session)

    def _change(
        self, request: ChangeRequest, message: Message | None, session: object
    ) -> Timeout | None:
        def work(draft: Draft, store: Store) -> tuple[str | None, Timeout | None]:
            found = store.read_timeouts([str(request.timeout_id)])
            draft.lock(Address(row.saga_type, row.key) for row in found)
            self._check_locked(store, request)
            if not found:
                return "TimeoutNotFound", None
            change, row = apply(draft, found[0], self._with_payload(request, found[0], message))
            return change.rejection, self._view(row, draft.now) if row else None

        reason, timeout = callers.in_draft(self._runtime, session, work)
        if reason is None:
            return timeout
        if timeout is None:
            detail = "is not pending. It has fired or been cancelled, or its saga has ended"
        else:
            detail = f"is at version {timeout.version}, not {request.expected_version}"
        raise ChangeRejected(reason, f"timeout {request.timeout_id} {detail}.")

    def _check_locked(self, store: Store, request: ChangeRequest) -> None:
        """A subclass may refuse a change here, while nothing else can change the timeout."""

    def _with_payload(
        self, request: ChangeRequest, row: TimeoutRow, message: Message | None
    ) -> ChangeRequest:
        if message is None:
            return request
        check_message(message)
        if definition := self._runtime.registry.saga(row.saga_type):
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
        due = [row.due_at for row in store.timeouts.get([last])] or [
            each.due_at for each in store.history.of_timeout(last) if each.version and each.due_at
        ]
        if not due:
            raise InvalidArgument(f"after={after!r} is not the id of a known timeout.")
        return due[-1], last

    def _view(self, row: TimeoutRow, now: datetime) -> Timeout:
        return view(row, now, self._runtime.registry.saga(row.saga_type))


def views(
    runtime: Runtime, store: Store, rows: Sequence[TimeoutRow], now: datetime
) -> builtins.list[Timeout]:
    found = [view(row, now, runtime.registry.saga(row.saga_type)) for row in rows]
    paused = TimeoutSearch(store.sql).paused([each.id for each in found if each.overdue])
    return [replace(each, overdue=False) if each.id in paused else each for each in found]


def apply(
    draft: Draft, seen: TimeoutRow, request: ChangeRequest
) -> tuple[Change, TimeoutRow | None]:
    """Lock the saga of a timeout that was read without a lock, and apply an operator's change."""
    address = Address(seen.saga_type, seen.key)
    draft.lock([address])
    return SagaTimeouts(draft, address).apply(request)


def signed(
    request: ChangeRequest,
    expected_version: int | None,
    actor: str | None,
    reason: str | None,
    operation_id: str | None,
) -> ChangeRequest:
    if expected_version is not None and type(expected_version) is not int:
        raise InvalidArgument(f"expected_version={expected_version!r} is not a whole number.")
    who = naming.operator(actor, reason)
    return replace(
        request,
        expected_version=expected_version,
        operation_id=check_name("operation_id", operation_id or new_id()),
        actor=who.actor,
        reason=reason,
    )
