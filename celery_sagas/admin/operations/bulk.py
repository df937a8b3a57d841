"""One change to every timeout that matches a filter.

A change has an operation id that depends only on what it does, and each timeout's history records
that id in the transaction that changes it. So a second run finds its work done, with no job to
store, resume or clean up.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Literal

from celery_sagas.admin.operations.base import SAMPLE, Group
from celery_sagas.admin.operations.errors import BadInput
from celery_sagas.admin.operations.filters import TimeoutFilter
from celery_sagas.admin.operations.results import Preview, Progress
from celery_sagas.admin.operations.timeouts import moved, timeout_query
from celery_sagas.api import times
from celery_sagas.api.timeouts import ChangeRequest, Timeout
from celery_sagas.core.draft import Draft
from celery_sagas.core.rows import Address, TimeoutRow
from celery_sagas.features import callers, timeout_list
from celery_sagas.store.search.timeouts import TimeoutQuery, TimeoutSearch
from celery_sagas.store.store import Store

# This many sagas are locked at once, which their messages have to wait for.
_BATCH = 100
_NAMESPACE = uuid.UUID("6f0c1c52-8f4e-4b57-9a55-2f5d6c1b7e30")


@dataclass(frozen=True)
class BulkChange:
    """The same change is made to a timeout only once, so running it again is safe."""

    action: Literal["reschedule", "trigger", "cancel"]
    at: datetime | None = None
    by: timedelta | None = None
    run: str = ""
    """A new name here makes it a new change, for timeouts that are meant to move again."""

    def __post_init__(self) -> None:
        given = (self.at is not None) + (self.by is not None)
        if self.action == "reschedule" and given != 1:
            raise BadInput("Give either a new time or a duration to move by.")
        if self.action != "reschedule" and given:
            raise BadInput(f"A {self.action} takes no time or duration.")

    @property
    def operation_id(self) -> str:
        # The filter is left out: "due before +7d" means another instant on each run.
        at = self.at and times.instant(self.at).isoformat()
        by = self.by and self.by.total_seconds()
        return str(uuid.uuid5(_NAMESPACE, ascii((self.action, at, by, self.run))))

    def due(self, row: TimeoutRow) -> times.When | None:
        if self.by is not None:
            return times.instant(moved(row.due_at, self.by))
        return timedelta(0) if self.action == "trigger" else self.at and times.instant(self.at)


class BulkOperations(Group):
    def preview(self, where: TimeoutFilter, change: BulkChange) -> Preview[Timeout]:
        with self._runtime.connect() as store:
            now, search = store.now(), TimeoutSearch(store.sql)
            query = self._remaining(where, change, now)
            count = search.count(query)
            done = search.count(replace(query, spared_by=None)) - count
            sample = [self._timeout(row, now) for row in search.page(query, SAMPLE)]
        return Preview(count, sample, now, max(done, 0))

    def apply(
        self,
        where: TimeoutFilter,
        change: BulkChange,
        *,
        as_of: datetime,
        reason: str | None = None,
    ) -> Iterator[Progress]:
        """Commits a batch, then yields the totals so far. Stop anywhere; call again to go on."""
        blank = ChangeRequest("Cancel" if change.action == "cancel" else "Reschedule", None)
        request = timeout_list.signed(blank, None, self._actor, reason, change.operation_id)
        query = self._remaining(where, change, times.instant(as_of, "as_of"))
        done = Progress()
        while True:
            with self._runtime.connect() as store:
                rows = TimeoutSearch(store.sql).page(query, _BATCH)
            changed = callers.in_draft(self._runtime, None, partial(_apply, rows, change, request))
            done = Progress(done.changed + changed, done.skipped + len(rows) - changed)
            yield done
            if not rows:
                return
            query = replace(query, after=(rows[-1].due_at, rows[-1].id))

    def _remaining(self, where: TimeoutFilter, change: BulkChange, as_of: datetime) -> TimeoutQuery:
        return replace(
            timeout_query(self._names, where, as_of),
            spared_by=change.operation_id,
            unchanged_since=as_of,
            # One that was triggered and failed may be triggered again once the bug is fixed.
            unless_failed=change.action == "trigger",
        )


def _apply(
    rows: list[TimeoutRow], change: BulkChange, request: ChangeRequest, draft: Draft, _: Store
) -> int:
    draft.lock(Address(row.saga_type, row.key) for row in rows)
    draft.read_timeouts(row.id for row in rows)
    changed = 0
    for row in rows:
        now = draft.timeout(draft.sagas[Address(row.saga_type, row.key)], row.id)
        # The rows were read without a lock: a handler, or a second run, may have come first.
        if now and now.version == row.version:
            timeout_list.apply(draft, row, replace(request, timeout_id=row.id, due=change.due(row)))
            changed += 1
    return changed
