"""Finding timeouts, and changing one."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from celery_sagas.admin.operations import names, paging
from celery_sagas.admin.operations.base import Group, bound, event_of
from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.admin.operations.filters import TimeoutFilter
from celery_sagas.admin.operations.payloads import typed_message
from celery_sagas.admin.operations.results import DueBucket, Event, Page, TimeoutDetail
from celery_sagas.admin.operations.times import format_time
from celery_sagas.api.errors import ChangeRejected
from celery_sagas.api.message import Message
from celery_sagas.api.timeouts import OVERDUE_AFTER, Timeout, timeout_id
from celery_sagas.features.timeout_list import TimeoutList
from celery_sagas.store.search.history import HistoryQuery, HistorySearch
from celery_sagas.store.search.timeouts import FAILED, PENDING, TimeoutQuery, TimeoutSearch

_STATUSES = {None: (*PENDING, *FAILED), "pending": PENDING, "overdue": PENDING, "failed": FAILED}
_ENDINGS = {"triggered": "fired", "cancelled": "was cancelled", "ended": "ended with its saga"}


def timeout_query(known: names.Names, where: TimeoutFilter, now: datetime) -> TimeoutQuery:
    before = bound(where.due_before, "due_before")
    if where.status == "overdue":
        before = min(before or now, now - OVERDUE_AFTER + timedelta.resolution)
    return TimeoutQuery(
        statuses=_STATUSES[where.status],
        saga_types=known.sagas(where.saga),
        keys=known.keys(where.saga, where.key),
        saga_ids=names.ids(where.saga_id),
        types=known.types(where.type),
        names=names.exact("A timeout's name", where.name),
        due_from=bound(where.due_after, "due_after"),
        due_before=before,
    )


def moved(due_at: datetime, by: timedelta) -> datetime:
    try:
        return due_at + by
    except OverflowError:
        raise BadInput(f"{format_time(due_at)} cannot be moved by {by.days:,} days.") from None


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
        return paging.page_of(
            rows, limit, lambda r: self._timeout(r, now), lambda r: (r.due_at, r.id)
        )

    def count(self, where: TimeoutFilter, *, up_to: int | None = None) -> int:
        """Stops counting at `up_to`, so that a page can say "1,000+" at a fixed cost."""
        with self._runtime.connect() as store:
            return TimeoutSearch(store.sql).count(
                timeout_query(self._names, where, store.now()), up_to
            )

    def due_chart(
        self, where: TimeoutFilter, edges: Sequence[datetime], *, up_to: int | None = None
    ) -> builtins.list[DueBucket]:
        """How many fall due between each two edges, each counted to `up_to`."""
        spans = builtins.list(pairwise(edges))
        with self._runtime.connect() as store:
            query = timeout_query(self._names, where, store.now())
            counts = TimeoutSearch(store.sql).count_between(query, spans, up_to)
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
            history = [event_of(change) for change in store.history.of_timeout(id)]
            timeout = self._timeout(row, store.now()) if row else None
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
            at = moved(timeout.due_at, by)
            # The new time rests on what was just read.
            expected_version = timeout.version if expected_version is None else expected_version
        message = None if payload is None else self._message(timeout, payload)
        signature = self._signature(expected_version, reason)
        return TimeoutList(self._runtime).reschedule(timeout, at=at, message=message, **signature)

    def trigger(
        self, id: str, *, expected_version: int | None = None, reason: str | None = None
    ) -> Timeout:
        signature = self._signature(expected_version, reason)
        return TimeoutList(self._runtime).trigger(self._pending(id), **signature)

    def cancel(
        self, id: str, *, expected_version: int | None = None, reason: str | None = None
    ) -> None:
        signature = self._signature(expected_version, reason)
        TimeoutList(self._runtime).cancel(self._pending(id), **signature)

    def _signature(self, expected_version: int | None, reason: str | None) -> dict[str, Any]:
        return {"expected_version": expected_version, "actor": self._actor, "reason": reason}

    def _pending(self, id: str) -> Timeout:
        """The timeout, or a rejection that says what became of it."""
        try:
            detail = self.get(id)
        except NotFound as error:
            raise ChangeRejected("TimeoutNotFound", str(error)) from None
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
