"""What the command line and the console need of timeouts, beyond ``sagas.timeouts``."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import pairwise

from celery_sagas.api import times
from celery_sagas.api.errors import NotFound
from celery_sagas.api.timeouts import timeout_id
from celery_sagas.events.models import EventView, event_of
from celery_sagas.events.search import EventQuery, EventSearch
from celery_sagas.events.statements import EventRows
from celery_sagas.operations import names, paging
from celery_sagas.operations.base import ForOperator
from celery_sagas.operations.bulk import SAMPLE, SELECTED_AT_ONCE, Order, Target
from celery_sagas.operations.paging import Condition, Page
from celery_sagas.timeouts.bulk import BulkChange
from celery_sagas.timeouts.listing import TimeoutList
from celery_sagas.timeouts.models import (
    DueBucket,
    TimeoutDetail,
    TimeoutFilter,
    TimeoutHistoryFilter,
    TimeoutsPreview,
)
from celery_sagas.timeouts.search import (
    TimeoutSearch,
    due_before,
    is_sleep,
    repeats,
    unchanged_since,
    untouched_by,
)
from celery_sagas.timeouts.statements import IS_PAUSED, TimeoutRows

_MOST_READS = 3


class TimeoutOperations(ForOperator, TimeoutList):
    def due_chart(self, where: TimeoutFilter, edges: Sequence[datetime]) -> list[DueBucket]:
        """Count how many fall due between each two edges."""
        spans = list(pairwise(edges))
        with self._runtime.connect() as store:
            counts = TimeoutSearch(self._names, where, store.now()).count_between(store.sql, spans)
        return [DueBucket(*span, count) for span, count in zip(spans, counts, strict=True)]

    def recent_changes(
        self, where: TimeoutHistoryFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[EventView]:
        """Return a page of the changes to timeouts, newest first."""
        start = paging.position(after, paging.TIME_AND_SERIAL)
        query = EventQuery(
            timeouts_only=True,
            saga_types=self._names.sagas(where.saga),
            keys=self._names.keys(where.saga, where.key),
            saga_ids=names.ids(where.saga_id),
            types=self._names.types(where.type),
        )
        with self._runtime.connect() as store:
            # Events are indexed by key.
            if query.saga_ids and not query.keys and (ref := store.sagas.locate(query.saga_ids[0])):
                query = replace(query, keys=[ref.key])
            rows = EventSearch(store.sql).page(query, start, paging.with_one_more(limit))
        return paging.page_of(rows, limit, event_of, lambda each: (each.at, each.seq))

    def detail(self, id: str) -> TimeoutDetail:
        """Return a timeout with its history, even after it has ended."""
        id = timeout_id(id)
        with self._runtime.connect() as store:
            row = next(iter(TimeoutRows(store.sql).get([id])), None)
            # A change between two statements would give a row that its history contradicts.
            for _ in range(_MOST_READS):
                history = [event_of(change) for change in EventRows(store.sql).of_timeout(id)]
                before, row = row, next(iter(TimeoutRows(store.sql).get([id])), None)
                if row == before:
                    break
            timeout = self._views(store, [row], store.now())[0] if row else None
        if row is None and not any(event.kind != "rejected" for event in history):
            raise NotFound(f'No timeout has the id "{id}", now or within the history that is kept.')
        return TimeoutDetail(
            id, timeout, history, row.trigger_id if row and row.status == "failed" else None
        )

    def preview(self, where: TimeoutFilter, change: BulkChange, as_of: datetime) -> TimeoutsPreview:
        """Show what `order` would select. `as_of` is a moment ago, by the database's clock."""
        search = self._selection(where, change, as_of)
        other = self._selection(where, replace(change, again=not change.again), as_of)
        with self._runtime.connect() as store:
            count = search.count(store.sql)
            done = other.count(store.sql) - count
            sample = self._views(store, search.page(store.sql, None, SAMPLE), as_of)
            in_past = count if change.at and change.at <= as_of else 0
            if change.by:
                edge = max(change.by.reversed().applied_to(as_of), times.EARLIEST)
                in_past = self._selection(where, change, as_of, due_before(edge)).count(store.sql)
            selection, action = partial(self._selection, where, change, as_of), change.action
            paused = selection(IS_PAUSED).count(store.sql) if action == "trigger" else 0
            sleeps = selection(is_sleep()).count(store.sql) if action == "cancel" else 0
            repeating = selection(repeats()).count(store.sql) if action == "cancel" else 0
        done = max(-done if change.again else done, 0)
        new_times = [
            change.due(each.due_at) or as_of for each in sample if change.action != "cancel"
        ]
        return TimeoutsPreview(
            count, sample, as_of, done, new_times, in_past, paused, sleeps, repeating
        )

    def order(self, where: TimeoutFilter, change: BulkChange, as_of: datetime) -> Order:
        as_of = times.instant(as_of, "as_of")
        targets = self._targets(self._selection(where, change, as_of), change)
        return change.order(where, as_of, targets)

    def _selection(
        self, where: TimeoutFilter, change: BulkChange, as_of: datetime, *conditions: Condition
    ) -> TimeoutSearch:
        if not change.again:
            # One that was triggered and failed may be triggered again once the bug is fixed.
            conditions += (untouched_by(change.operation_id, or_failed=change.action == "trigger"),)
        return TimeoutSearch(self._names, where, as_of, unchanged_since(as_of), *conditions)

    def _targets(self, search: TimeoutSearch, change: BulkChange) -> Iterator[Target]:
        after = None
        while True:
            with self._runtime.connect() as store:
                rows = search.page(store.sql, after, SELECTED_AT_ONCE)
            if not rows:
                return
            for row in rows:
                change.due(row.due_at)  # One that cannot move refuses the change before it starts.
                yield row.id, row.version
            after = rows[-1].due_at, rows[-1].id
