"""Finding timeouts, and changing one."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from celery_sagas.admin.operations import names, paging
from celery_sagas.admin.operations.base import SAMPLE, Group, bound, event_of
from celery_sagas.admin.operations.bulk import Order, Target
from celery_sagas.admin.operations.errors import AlreadyMade, BadInput, NotFound
from celery_sagas.admin.operations.filters import TimeoutFilter
from celery_sagas.admin.operations.moves import BulkChange
from celery_sagas.admin.operations.payloads import typed_message
from celery_sagas.admin.operations.results import (
    DueBucket,
    Event,
    Page,
    TimeoutDetail,
    TimeoutsPreview,
)
from celery_sagas.admin.operations.times import Shift, format_time
from celery_sagas.api import times
from celery_sagas.api.errors import ChangeRejected
from celery_sagas.api.message import Message
from celery_sagas.api.timeouts import OVERDUE_AFTER, ChangeRequest, Timeout, timeout_id
from celery_sagas.features.timeout_list import TimeoutList, views
from celery_sagas.store.search.history import HistoryQuery, HistorySearch
from celery_sagas.store.search.timeouts import FAILED, PENDING, TimeoutQuery, TimeoutSearch
from celery_sagas.store.store import Store

_STATUSES = {None: (*PENDING, *FAILED), "pending": PENDING, "overdue": PENDING, "failed": FAILED}
_ENDINGS = {"triggered": "fired", "cancelled": "was cancelled", "ended": "ended with its saga"}
_SELECTED_AT_ONCE = 1000
_MOST_READS = 3


def timeout_query(known: names.Names, where: TimeoutFilter, now: datetime) -> TimeoutQuery:
    late = now - OVERDUE_AFTER + timedelta.resolution
    return TimeoutQuery(
        statuses=_STATUSES[where.status],
        saga_types=known.sagas(where.saga),
        keys=known.keys(where.saga, where.key),
        saga_ids=names.ids(where.saga_id),
        types=known.types(where.type),
        names=names.exact("A timeout's name", where.name),
        due_from=bound(where.due_after, "due_after"),
        due_before=bound(where.due_before, "due_before"),
        overdue_before=late if where.status == "overdue" else None,
    )


class TimeoutOperations(Group):
    def list(
        self, where: TimeoutFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[Timeout]:
        """Soonest first."""
        start = paging.position(after, paging.TIME_AND_ID)
        with self._runtime.connect() as store:
            now = store.now()
            query = timeout_query(self._names, where, now)
            rows = TimeoutSearch(store.sql).page(
                replace(query, after=start), paging.with_one_more(limit)
            )
            found = views(self._runtime, store, rows, now)
        return paging.page_of(found, limit, lambda each: each, lambda each: (each.due_at, each.id))

    def count(self, where: TimeoutFilter, *, up_to: int | None = None) -> int:
        """Stops counting at `up_to`, so that a page can say "1,000+" at a fixed cost."""
        with self._runtime.connect() as store:
            return TimeoutSearch(store.sql).count(
                timeout_query(self._names, where, store.now()), up_to
            )

    def due_chart(
        self, where: TimeoutFilter, edges: Sequence[datetime]
    ) -> builtins.list[DueBucket]:
        """How many fall due between each two edges."""
        spans = builtins.list(pairwise(edges))
        with self._runtime.connect() as store:
            query = timeout_query(self._names, where, store.now())
            counts = TimeoutSearch(store.sql).count_between(query, spans)
        return [DueBucket(*span, count) for span, count in zip(spans, counts, strict=True)]

    def history(
        self, where: TimeoutFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[Event]:
        """Changes to timeouts, newest first. Uses the filter's saga, key, saga_id and type."""
        start = paging.position(after, paging.TIME_AND_SERIAL)
        query = HistoryQuery(
            timeouts_only=True,
            saga_types=self._names.sagas(where.saga),
            keys=self._names.keys(where.saga, where.key),
            saga_ids=names.ids(where.saga_id),
            types=self._names.types(where.type),
        )
        with self._runtime.connect() as store:
            # The history is indexed by key.
            if query.saga_ids and not query.keys and (ref := store.sagas.locate(query.saga_ids[0])):
                query = replace(query, keys=[ref.key])
            rows = HistorySearch(store.sql).page(query, start, paging.with_one_more(limit))
        return paging.page_of(rows, limit, lambda r: event_of(r[1]), lambda r: (r[1].at, r[0]))

    def get(self, id: str) -> TimeoutDetail:
        id = timeout_id(id)
        with self._runtime.connect() as store:
            row = next(iter(store.timeouts.get([id])), None)
            # A change between two statements would give a row that its history contradicts.
            for _ in range(_MOST_READS):
                history = [event_of(change) for change in store.history.of_timeout(id)]
                before, row = row, next(iter(store.timeouts.get([id])), None)
                if row == before:
                    break
            timeout = views(self._runtime, store, [row], store.now())[0] if row else None
        if row is None and not any(event.kind != "rejected" for event in history):
            raise NotFound(f'No timeout has the id "{id}", now or within the history that is kept.')
        return TimeoutDetail(
            id, timeout, history, row.trigger_id if row and row.status == "failed" else None
        )

    def reschedule(
        self,
        id: str,
        *,
        at: datetime | None = None,
        by: timedelta | None = None,
        payload: str | None = None,
        expected_version: int | None = None,
        reason: str | None = None,
    ) -> Timeout:
        """`by` counts from the due time. `payload` is JSON; given alone, it keeps the time."""
        if at is not None and by is not None:
            raise BadInput("Give a new time or a duration to move by, not both.")
        if at is None and by is None and payload is None:
            raise BadInput("There is nothing to change. Give a time, a duration or a payload.")
        timeout = self._pending(id)
        if by is not None:
            at = Shift(by).applied_to(timeout.due_at)
            # The new time rests on what was just read.
            expected_version = timeout.version if expected_version is None else expected_version
        message = None if payload is None else self._message(timeout, payload)
        signature = self._signature(expected_version, reason)
        return self._changes().reschedule(timeout, at=at, message=message, **signature)

    def trigger(
        self,
        id: str,
        *,
        payload: str | None = None,
        expected_version: int | None = None,
        reason: str | None = None,
    ) -> Timeout:
        timeout = self._pending(id)
        message = None if payload is None else self._message(timeout, payload)
        signature = self._signature(expected_version, reason)
        return self._changes().trigger(timeout, message=message, **signature)

    def cancel(
        self, id: str, *, expected_version: int | None = None, reason: str | None = None
    ) -> None:
        signature = self._signature(expected_version, reason)
        self._changes().cancel(self._pending(id), **signature)

    def preview(self, where: TimeoutFilter, change: BulkChange, as_of: datetime) -> TimeoutsPreview:
        """What `order` would select. `as_of` is a moment ago, by the database's clock."""
        query = self._selection(where, change, as_of)
        other = self._selection(where, replace(change, again=not change.again), as_of)
        with self._runtime.connect() as store:
            search = TimeoutSearch(store.sql)
            count = search.count(query)
            done = search.count(other) - count
            sample = views(self._runtime, store, search.page(query, SAMPLE), as_of)
            in_past = count if change.at and change.at <= as_of else 0
            if change.by:
                edge = max(change.by.reversed().applied_to(as_of), times.EARLIEST)
                in_past = search.count(
                    replace(query, due_before=min(edge, query.due_before or edge))
                )
        done = max(-done if change.again else done, 0)
        new_times = [
            change.due(each.due_at) or as_of for each in sample if change.action != "cancel"
        ]
        return TimeoutsPreview(count, sample, as_of, done, new_times, in_past)

    def order(self, where: TimeoutFilter, change: BulkChange, as_of: datetime) -> Order:
        as_of = times.instant(as_of, "as_of")
        targets = self._targets(self._selection(where, change, as_of), change)
        adds_up = change.again and change.by is not None
        asked = where, change.again
        return Order("timeouts", change.action, asked, as_of, targets, change.details(), adds_up)

    def _selection(self, where: TimeoutFilter, change: BulkChange, as_of: datetime) -> TimeoutQuery:
        return replace(
            timeout_query(self._names, where, as_of),
            spared_by=None if change.again else change.operation_id,
            unchanged_since=as_of,
            # One that was triggered and failed may be triggered again once the bug is fixed.
            unless_failed=change.action == "trigger",
        )

    def _targets(self, query: TimeoutQuery, change: BulkChange) -> Iterator[Target]:
        while True:
            with self._runtime.connect() as store:
                rows = TimeoutSearch(store.sql).page(query, _SELECTED_AT_ONCE)
            if not rows:
                return
            for row in rows:
                change.due(row.due_at)  # One that cannot move refuses the change before it starts.
                yield row.id, row.version
            query = replace(query, after=(rows[-1].due_at, rows[-1].id))

    def _changes(self) -> TimeoutList:
        return (_TimeoutsChangedOnce if self._submission else TimeoutList)(self._runtime)

    def _signature(self, expected_version: int | None, reason: str | None) -> dict[str, Any]:
        who = {"actor": self._actor, "reason": reason, "operation_id": self._submission}
        return {"expected_version": expected_version, **who}

    def _pending(self, id: str) -> Timeout:
        """The timeout, or a rejection that says what became of it."""
        try:
            detail = self.get(id)
        except NotFound as error:
            raise ChangeRejected("TimeoutNotFound", str(error)) from None
        _check_not_made(self._submission, detail.history)
        if detail.timeout is not None:
            return detail.timeout
        end = next((e for e in reversed(detail.history) if e.kind in _ENDINGS), None)
        fate = f"{_ENDINGS[end.kind]} at {format_time(end.at)}" if end else "is not pending"
        who = f" by {end.actor}" if end and end.actor else ""
        raise ChangeRejected("TimeoutNotFound", f"timeout {detail.id} {fate}{who}.")

    def _message(self, timeout: Timeout, payload: str) -> Message:
        definition = self._runtime.registry.saga(timeout.saga_type)
        cls = definition.timeout_class(timeout.type) if definition else None
        if cls is None:
            raise BadInput(
                f"This code has no {timeout.type} timeout of {timeout.saga_type} to check the "
                "payload against. Register it, or give its new class an alias."
            )
        return typed_message(cls, payload, self._runtime.settings.max_bytes)


class _TimeoutsChangedOnce(TimeoutList):
    """The two requests of a double click can both pass `_pending`. Here they take turns."""

    def _check_locked(self, store: Store, request: ChangeRequest) -> None:
        history = store.history.of_timeout(str(request.timeout_id))
        _check_not_made(request.operation_id, [event_of(change) for change in history])


def _check_not_made(submission: str | None, history: Sequence[Event]) -> None:
    if submission and any(e.operation_id == submission and not e.rejection for e in history):
        raise AlreadyMade
