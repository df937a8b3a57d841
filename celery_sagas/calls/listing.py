"""``sagas.calls``: seeing the tasks that are followed, and settling them by hand."""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast, get_args

from celery_sagas.api import codec, progress, times
from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.api.limits import check_name
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import Workflow
from celery_sagas.calls.calling import SagaCalls, captured_of
from celery_sagas.calls.models import UNDER_WAY, Call, CallFilter, CallStatus
from celery_sagas.calls.search import CallSearch, plain_id
from celery_sagas.calls.statements import CallRows
from celery_sagas.engine import journal, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import CancelJob, Finish, Post
from celery_sagas.engine.rows import UNPLACED, Address, CallRow, Cause, StoredMessage, TaskRow
from celery_sagas.engine.sender import is_child
from celery_sagas.messages import failures
from celery_sagas.operations import paging
from celery_sagas.operations.base import ForOperator, Listing
from celery_sagas.operations.names import (
    check_choice,
    check_limit,
    check_text,
)
from celery_sagas.operations.paging import Page
from celery_sagas.store.store import Store
from celery_sagas.tasks.jobs import Job
from celery_sagas.tasks.statements import TaskRows

DEFAULT_ERROR = "An operator failed the call."


class CallList(Listing):
    """``sagas.calls``. A change that cannot be made raises ``InvalidArgument``, with the cause."""

    def list(
        self,
        *,
        saga: type[Saga] | Workflow[..., Any] | str | None = None,
        key: object = None,
        status: CallStatus | None = None,
        older_than: times.Delay | None = None,
        limit: int | None = None,
        after: Call | str | None = None,
    ) -> builtins.list[Call]:
        """Oldest first. With no ``status``, all but those that succeeded or were given up."""
        check_limit(limit)
        check_choice("status", status, get_args(CallStatus))
        where = CallFilter(saga=saga, key=key, status=status, older_than=older_than)
        return self._find(where, None if after is None else _id(after), limit)

    def page(self, where: CallFilter, *, limit: int = 50, after: str | None = None) -> Page[Call]:
        """Return a page of the calls that match, oldest first."""
        start = paging.position(after, paging.ONE_ID)
        found = self._find(where, start[0] if start else None, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda call: call, lambda call: (call.id,))

    def get(self, id: Call | str) -> Call | None:
        """Find a call by its own id, or by that of its task."""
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
        """Publish a queued call again, run a failed one anew, or end the wait between attempts."""
        self._change(id, self._cause(actor, reason), _Settler.retry)

    def resolve(
        self,
        id: Call | str,
        *,
        result: object = None,
        actor: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Tell the saga that the call succeeded. Its task will not start any more."""
        given = reports.result_of(result, self._runtime.settings.max_bytes)
        self._change(id, self._cause(actor, reason), lambda each: each.resolve(**given))

    def fail(
        self,
        id: Call | str,
        *,
        error: str = DEFAULT_ERROR,
        actor: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Tell the saga that the call failed. Its task will not start any more."""
        text = check_text("The error", error)
        self._change(id, self._cause(actor, reason), lambda each: each.fail(text))

    def _change(self, id: Call | str, cause: Cause, act: Callable[[_Settler], None]) -> None:
        missing = _missing(id)
        if (seen := self.get(id)) is None:
            raise missing

        def work(draft: Draft, store: Store) -> None:
            call = None
            if seen.saga_id is not None:
                if seen.saga_type is None or seen.key is None:
                    raise missing
                draft.lock([Address(seen.saga_type, seen.key)])
                if (call := draft.find_call(seen.saga_id, seen.id)) is None:
                    raise missing
            act(_Settler(draft, store, seen, call, cause))

        self._transact(None, work)

    def _find(
        self, where: CallFilter, after: str | None, limit: int | None, id: str | None = None
    ) -> builtins.list[Call]:
        with self._runtime.connect() as store:
            search = CallSearch(self._names, where, store.now(), id)
            calls, plain = (
                search.calls(store.sql, after, limit),
                search.plain(store.sql, after, limit),
            )
            jobs = TaskRows(store.sql).get([call.job_id for call, _ in calls if call.job_id])
            jobs += [job for job, _ in plain]
            members = TaskRows(store.sql).members([job.id for job in jobs if job.path != ""])
            entries = _failed_entries(store, [call for call, _ in calls])
        rows: defaultdict[str | None, builtins.list[TaskRow]] = defaultdict(builtins.list)
        for row in (*jobs, *members):
            rows[row.job_id or row.id].append(row)
        found = [_of_call(call, status, rows[call.job_id], entries) for call, status in calls]
        found += [_of_task(job, status, rows[job.id]) for job, status in plain]
        return sorted(found, key=lambda each: each.id)[:limit]


class CallOperations(ForOperator, CallList):
    def detail(self, id: str) -> Call:
        """Return the call whose id was typed, or raise ``NotFound``."""
        if (call := self.get(id)) is None:
            raise _missing(id)
        return call


def _failed_entries(store: Store, calls: list[CallRow]) -> dict[str | None, str]:
    """Return the ids of the calls' entries in the failed list, by the calls' ids."""
    # An outcome has its task's id, and a deadline one made of the call's and its attempt.
    ids = [
        each
        for call in calls
        if call.status in ("parked", "undo_parked")
        for each in (call.task_id or call.id, f"{call.id}.{call.attempt}")
    ]
    return {row.call_id: row.message_id for row in store.failed.with_ids(ids)} if ids else {}


def _of_call(
    call: CallRow, status: Any, rows: list[TaskRow], entries: dict[str | None, str]
) -> Call:
    seconds = call.meta.timeout if status in UNDER_WAY else None
    names = call.id, call.task, call.saga_type, call.key
    place = call.meta.limit, call.meta.share or None
    ids = call.task_id or call.id, call.saga_id
    return Call(
        *names,
        status,
        call.since,
        *ids,
        *place,
        child=cast(dict[str, str] | None, call.child),
        deadline=call.since + timedelta(seconds=seconds) if seconds else None,
        failure_id=entries.get(call.id),
        **_runs(rows),
    )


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
        "queue": job.queue or None,
        "due_at": job.due_at if job.state == "scheduled" else None,
    }


class _Settler:
    """An operator's change to one call, whose saga is locked. A plain task has no ``call``."""

    def __init__(
        self, draft: Draft, store: Store, seen: Call, call: CallRow | None, cause: Cause
    ) -> None:
        self._draft, self._store, self._seen, self._call = draft, store, seen, call
        self._cause = cause._replace(type=seen.task, message_id=seen.id)
        self._address = Address(str(seen.saga_type), str(seen.key))
        self._calls = SagaCalls(draft, self._address)
        job_id = call.job_id if call else seen.id
        self._job = next(iter(TaskRows(store.sql).lock([job_id] if job_id else [])), None)
        # Its outcomes that are in the failed list.
        self._failed: builtins.list[StoredMessage] = [
            row
            for row in (store.failed.of_saga(self._address) if call else ())
            if call and row.call_id == call.id
        ]

    def retry(self) -> None:
        call, job = self._call, self._job
        self._refuse_if("succeeded", "given_up")
        if job and job.state == "waiting":
            raise self._refusal("still waits for a place in its limit")
        if job and job.state in UNPLACED and job.first_published_at is None:
            raise self._refusal("still waits for its time")
        if job and self._store.is_running(job.id):
            raise self._refusal("is running. If its worker dies, it runs again by itself")
        has_failed = any(
            row.meta.outcome and not row.meta.outcome.is_deadline for row in self._failed
        )
        if (
            call
            and call.status in ("running", "undoing")
            and is_child(captured_of(call))
            and not has_failed
        ):
            self._retry_child(call)
        elif job and job.state == "scheduled" and not self._failed:
            Job(self._draft, self._store, job).retry_now()
        elif job and not job.has_ended and job.kind == "task" and not self._failed:
            Job(self._draft, self._store, job).publish_again()
        elif call is None:
            raise self._refusal("has ended")
        else:
            self._close()
            self._calls.drop_deadline(call)
            (self._calls.undo if call.status.startswith("undo") else self._calls.run)(call)
        self._note("call retried")

    def _retry_child(self, call: CallRow) -> None:
        """Not as a new attempt: the first may yet start a child, whose outcome must count."""
        if call.child:
            raise self._refusal("has a live child saga. Look at what that waits for")
        endpoint = codec.parse("The call", captured_of(call))["endpoint"]
        if endpoint == self._draft.setup.settings.endpoint:
            raise self._refusal(
                "has yet to start its child saga. Its message waits here, or is in the failed list"
            )
        if self._job is None:
            self._calls.resend(call)
        else:
            Job(self._draft, self._store, self._job).publish_again()

    def resolve(self, data: Any, shapes: Any) -> None:
        self._refuse_if("succeeded")
        self._tell(lambda address: reports.given_result(address, data, shapes))
        self._note("call resolved")

    def fail(self, error: str) -> None:
        self._refuse_if("succeeded")
        if self._call and self._call.status in ("parked", "undo_parked"):
            raise self._refusal("has failed already. Retry or discard it in the failed list")
        self._tell(lambda address: reports.failure(address, error))
        self._note("call failed")

    def _tell(self, outcome: Callable[[ReportTo], Post]) -> None:
        self._close()
        if self._call is not None:
            self._draft.add(outcome(self._calls.address_of(self._call)))

    def _close(self) -> None:
        call, job = self._call, self._job
        awaited = call is not None and call.status in ("running", "undoing")
        if awaited and job and job.state in ("done", "failed") and not self._failed:
            raise self._refusal("has just ended, and its saga is about to be told")
        if any(row.type == "TaskSucceeded" for row in self._failed):
            raise self._refusal("has succeeded. Retry its outcome in the failed list")
        self._draft.extend(map(Finish, self._failed))
        failures.forget(self._draft, self._address, {row.message_id for row in self._failed})
        if job is not None:
            self._draft.add(CancelJob(job.id))

    def _refuse_if(self, *statuses: str) -> None:
        if self._call and self._call.status in statuses:
            succeeded = self._call.status == "succeeded"
            raise self._refusal("has succeeded" if succeeded else "was given up by its saga")

    def _refusal(self, why: str) -> InvalidArgument:
        return InvalidArgument(f"The call of {self._seen.task}, {self._seen.id}, {why}.")

    def _note(self, event: str) -> None:
        if self._call is not None:
            journal.note(self._draft, self._address, event, self._cause, saga_id=self._call.saga_id)


def _id(call: Call | str) -> str:
    return call.id if isinstance(call, Call) else check_name("A call's id", call).strip()


def _missing(id: Call | str) -> NotFound:
    return NotFound(
        f"There is no call {_id(id)!r}. It may have ended: its saga's journal says how."
    )
