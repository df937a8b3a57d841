"""``sagas.calls``: seeing the tasks that are followed, and retrying, resolving or failing them."""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast, get_args

from celery_sagas.api import progress, times
from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.api.limits import check_name
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import Workflow
from celery_sagas.calls.calling import captured_of
from celery_sagas.calls.models import UNDER_WAY, Call, CallFilter, CallStatus
from celery_sagas.calls.search import CallSearch, outcomes_of, plain_id
from celery_sagas.calls.settling import LockedCalls, Settler
from celery_sagas.calls.statements import CallRows
from celery_sagas.engine import reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.ports import Setup
from celery_sagas.engine.rows import CallRow, Cause, StoredMessage, TaskRow
from celery_sagas.engine.sender import Sender
from celery_sagas.operations import paging
from celery_sagas.operations.base import Listing
from celery_sagas.operations.names import (
    check_choice,
    check_limit,
    check_text,
)
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import masked
from celery_sagas.steps.reading import arguments_of
from celery_sagas.store.store import Store
from celery_sagas.tasks.statements import TaskRows

DEFAULT_ERROR = "An operator failed the call."


class CallList(Listing):
    """Lists and repairs called, enqueued and scheduled tasks. You get it as ``sagas.calls``.

    A change that cannot be made raises ``InvalidArgument``, which gives the cause.
    """

    def list(
        self,
        *,
        saga: type[Saga] | Workflow[..., Any] | str | None = None,
        key: object = None,
        task: str | None = None,
        status: CallStatus | None = None,
        older_than: times.Delay | None = None,
        unique: str | None = None,
        limit: int | None = None,
        after: Call | str | None = None,
    ) -> builtins.list[Call]:
        """Return the calls that match, oldest first.

        With no ``status``, it leaves out calls that succeeded, or that their sagas have gone on
        from.
        """
        check_limit(limit)
        check_choice("status", status, get_args(CallStatus))
        where = CallFilter(
            saga=saga, key=key, task=task, status=status, older_than=older_than, unique=unique
        )
        return self._find(where, None if after is None else _id(after), limit)

    def page(self, where: CallFilter, *, limit: int = 50, after: str | None = None) -> Page[Call]:
        """Return a page of the calls that match, oldest first."""
        start = paging.position(after, paging.ONE_ID)
        found = self._find(where, start[0] if start else None, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda call: call, lambda call: (call.id,))

    def get(self, id: Call | str) -> Call | None:
        """Return the call that has this id, or whose task has it, or else None."""
        exact = _id(id)
        # Ids that we generate may be typed in any letter case. A caller's own id is exact.
        for text in dict.fromkeys((exact, exact.lower())):
            with self._runtime.connect() as store:
                ids = [call.id for call in CallRows(store.sql).find(text)[:1]]
                if not ids:
                    ids = [text] if text.isascii() and text.isprintable() else []
                    ids += filter(None, [plain_id(store.sql, text)])
            for each in ids:
                if found := self._find(CallFilter(), None, 1, each):
                    return found[0]
        return None

    def retry(self, id: Call | str, *, actor: str | None = None, reason: str | None = None) -> None:
        """Run a call's task again.

        A queued call is published again, and a failed one is run anew. A call that is waiting
        between two attempts stops waiting.
        """
        self._change(id, self._cause(actor, reason), Settler.retry)

    def resolve(
        self,
        id: Call | str,
        *,
        result: object = None,
        actor: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Tell the saga that the call succeeded with ``result``. Its task will not start any more.

        It is refused if the call has an outcome already, or if the result does not fit the type
        that the saga expects.
        """
        self._change(id, self._cause(actor, reason), lambda each: each.resolve(result))

    def fail(
        self,
        id: Call | str,
        *,
        error: str = DEFAULT_ERROR,
        actor: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Tell the saga that the call failed. Its task will not start any more.

        A workflow that the task has started is aborted.
        """
        text = check_text("The error", error)
        self._change(id, self._cause(actor, reason), lambda each: each.fail(text))

    def _change(self, id: Call | str, cause: Cause, act: Callable[[Settler], None]) -> None:
        if (seen := self.get(id)) is None:
            raise missing(id)

        def work(draft: Draft, store: Store) -> None:
            locked = LockedCalls(self._runtime, draft, store, [seen], cause)
            if (settler := locked.settler_for(seen)) is None:
                raise missing(id)
            act(settler)

        self._transact(None, work)

    def _find(
        self, where: CallFilter, after: str | None, limit: int | None, id: str | None = None
    ) -> builtins.list[Call]:
        with self._runtime.connect() as store:
            search = CallSearch(self._names, where, store.now(), None if id is None else [id])
            return read(self._runtime, store, search, after, limit, in_full=id is not None)


def read(
    setup: Setup,
    store: Store,
    search: CallSearch,
    after: str | None,
    limit: int | None,
    *,
    in_full: bool = False,
) -> list[Call]:
    """Return the calls that the search finds. Only ``in_full`` do they have their arguments."""
    calls, plain = search.calls(store.sql, after, limit), search.plain(store.sql, after, limit)
    jobs = TaskRows(store.sql).get([call.job_id for call, _ in calls if call.job_id])
    jobs += [job for job, _ in plain]
    members = TaskRows(store.sql).members([job.id for job in jobs if job.path != ""])
    outcomes = outcomes_of(store.sql, [call for call, _ in calls], store.now())
    rows: defaultdict[str | None, list[TaskRow]] = defaultdict(list)
    for row in (*jobs, *members):
        rows[row.job_id or row.id].append(row)
    found = [
        _of_call(setup, call, status, rows[call.job_id], outcomes.get(call.id))
        for call, status in calls
    ]
    found += [_of_task(job, status, rows[job.id]) for job, status in plain]
    if in_full:
        captured = [*(captured_of(call) for call, _ in calls), *(job.body for job, _ in plain)]
        found = [
            replace(e, arguments=_arguments(body)) for e, body in zip(found, captured, strict=True)
        ]
    return sorted(found, key=lambda each: each.id)[:limit]


def _arguments(captured: bytes) -> dict[str, Any] | None:
    try:
        return arguments_of(captured)
    except InvalidArgument:  # A task whose row cannot be read must still be shown, and settled.
        return None


def _of_call(
    setup: Setup, call: CallRow, status: Any, rows: list[TaskRow], outcome: StoredMessage | None
) -> Call:
    seconds = call.meta.timeout if status in UNDER_WAY else None
    names = call.id, call.task, call.saga_type, call.key
    place = call.meta.limit, call.meta.share or None
    ids = call.task_id or call.id, call.saga_id
    is_unwanted = status == "given_up" or (call.status == "running" and call.meta.is_disowned)
    undo = call.undo if is_unwanted else None
    rest = _how_it_ended(call, outcome) | _runs(rows)
    is_inline = call.meta.is_inline and not call.status.startswith("undo")
    return Call(
        *names,
        status,
        call.since,
        *ids,
        *place,
        child=cast(dict[str, str] | None, call.child),
        deadline=call.since + timedelta(seconds=seconds) if seconds else None,
        undo_if_resolved=Sender(setup, lambda _: None).name_of(undo) if undo else None,
        is_inline=is_inline,
        skips_broker=is_inline and bool(rows) and _skips_broker(rows[0]),
        **rest,
    )


def _skips_broker(job: TaskRow) -> bool:
    return job.state == "ready" or (job.state == "running" and not job.was_published)


def _how_it_ended(call: CallRow, row: StoredMessage | None) -> dict[str, Any]:
    """Return the fields of a ``Call`` that its outcome gives."""
    if row is None:
        error = call.meta.error if call.status == "given_up" else None
        return {"error": error and masked(error)}
    failure_id = row.message_id if row.failed_at else None
    if row.type == "TaskSucceeded":
        error = (row.error or "").strip().partition("\n")[0]
        return {"outcome": "succeeded", "failure_id": failure_id, "error": masked(error) or None}
    outcome = None if row.failed_at else "failed"
    return {
        "outcome": outcome,
        "failure_id": failure_id,
        "error": masked(reports.error_in(row.body)),
    }


def _of_task(job: TaskRow, status: Any, rows: list[TaskRow]) -> Call:
    place = job.limit_name, job.share or None
    return Call(
        job.id, job.type, None, None, status, job.since, job.message_id, None, *place, **_runs(rows)
    )


def _runs(rows: list[TaskRow]) -> dict[str, Any]:
    """Return the fields of a ``Call`` that its job and the job's members give."""
    if not rows:
        return {}
    job = rows[0]
    return {
        "worker": next((row.worker for row in rows if row.state == "running"), None),
        "progress": [progress.load(row.progress) for row in rows if row.progress],
        "deaths": sum(row.deaths for row in rows),
        "failures": sum(row.failures for row in rows),
        "queue": job.queue or job.own_queue or None,
        "unique": job.unique_key,
        "is_behind": bool(job.meta.behind),
        "due_at": job.due_at if job.state == "scheduled" else None,
    }


def _id(call: Call | str) -> str:
    return call.id if isinstance(call, Call) else check_name("A call's id", call).strip()


def missing(id: Call | str) -> NotFound:
    return NotFound(
        f"There is no call {_id(id)!r}. It may have ended: its saga's journal says how."
    )
