"""Finding calls, and settling one by hand."""

from __future__ import annotations

import builtins
from datetime import timedelta

from celery_sagas.admin.operations.base import Group, Once
from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.admin.operations.filters import CallFilter
from celery_sagas.admin.operations.results import CallEntry
from celery_sagas.api.calls import Call
from celery_sagas.api.limits import check_size
from celery_sagas.features.call_list import CallList
from celery_sagas.operations import paging
from celery_sagas.operations.paging import Page
from celery_sagas.operations.payloads import parse_json
from celery_sagas.operations.times import Shift
from celery_sagas.store.search.calls import CallQuery
from celery_sagas.store.store import Store

UNDER_WAY = ("scheduled", "waiting", "queued", "lost", "running", "undoing")


class _Calls(Once, CallList):
    def find(self, store: Store, query: CallQuery, limit: int) -> list[Call]:
        return self._find(store, query, limit)


class CallOperations(Group):
    def list(
        self, where: CallFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[CallEntry]:
        """Oldest first."""
        start = paging.position(after, paging.ONE_ID)
        query = CallQuery(
            saga_types=self._names.sagas(where.saga) or (),
            keys=self._names.keys(where.saga, where.key) or (),
            statuses=[where.status] if where.status else (),
            after=start[0] if start else None,
        )
        with self._runtime.connect() as store:
            if where.older_than is not None:
                query.before = Shift(-abs(where.older_than)).applied_to(store.now())
            return self.page(store, query, limit)

    def page(self, store: Store, query: CallQuery, limit: int = 50) -> Page[CallEntry]:
        found = _entries(store, self._calls().find(store, query, paging.with_one_more(limit)))
        return paging.page_of(found, limit, lambda call: call, lambda call: (call.id,))

    def get(self, id: str) -> CallEntry:
        """By its own id, or its task's."""
        if (call := self._calls().get(id) or self._calls().get(id.lower())) is None:
            raise NotFound(
                f'No call has the id "{id:.100}". It may have ended: its saga\'s journal says how.'
            )
        with self._runtime.connect() as store:
            return _entries(store, [call])[0]

    def retry(self, id: str, *, reason: str | None = None) -> None:
        self._calls().retry(self.get(id), actor=self._actor, reason=reason)

    def resolve(self, id: str, *, result: str | None = None, reason: str | None = None) -> None:
        """`result` is JSON."""
        check_size("The result", len(result or ""), self._runtime.settings.max_bytes)
        try:
            value = parse_json(result or "null")
        except ValueError as error:
            raise BadInput(f"The result is {error}. Put text in double quotes.") from None
        self._calls().resolve(self.get(id), result=value, actor=self._actor, reason=reason)

    def fail(self, id: str, *, error: str | None = None, reason: str | None = None) -> None:
        given = {"error": error} if error else {}
        self._calls().fail(self.get(id), **given, actor=self._actor, reason=reason)

    def _calls(self) -> _Calls:
        return _Calls(self._runtime, self._submission)


def _entries(store: Store, calls: builtins.list[Call]) -> builtins.list[CallEntry]:
    rows = {row.id: row for row in store.calls.read([call.id for call in calls])}
    # An outcome has its task's id, and a deadline one made of the call's and its attempt.
    ids = [
        each
        for row in rows.values()
        if row.status in ("parked", "undo_parked")
        for each in (row.task_id or row.id, f"{row.id}.{row.attempt}")
    ]
    failed = store.failed.with_ids(ids) if ids else []
    failures = {row.call_id: row.message_id for row in failed}
    entries = []
    for call in calls:
        seconds = call.id in rows and call.status in UNDER_WAY and rows[call.id].meta.timeout
        deadline = call.since + timedelta(seconds=seconds) if seconds else None
        entries.append(CallEntry(**vars(call), deadline=deadline, failure_id=failures.get(call.id)))
    return entries


def awaited_by_abort(call: Call) -> str | None:
    """How the call keeps its saga's abort from ending, if it does."""
    if call.status == "undo_failed":
        return f"a decision on the undo {call.task}, which failed"
    if call.status == "undoing":
        return f"the undo {call.task} to report"
    if call.status not in UNDER_WAY:
        return None
    if call.child:
        return f"its child {call.child['saga_type']} {call.child['key']} to end"
    return f"the task {call.task} to report, which is {call.status}"
