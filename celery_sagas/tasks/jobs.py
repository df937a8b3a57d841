"""What the end or the loss of one task does to its job."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.calls import wait_after
from celery_sagas.api.times import NEVER
from celery_sagas.engine import canvas, reports
from celery_sagas.engine.canvas import CanvasTask, Line
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import EndJob, WakeOutbox
from celery_sagas.engine.meta import MessageMeta, OutgoingMeta, TaskMeta
from celery_sagas.engine.recovery import MOST_DEATHS, logger, park_new
from celery_sagas.engine.reports import Failure
from celery_sagas.engine.rows import STARTABLE, UNPLACED, MessageRow, TaskRow, TaskState, member_id
from celery_sagas.store.store import Store
from celery_sagas.tasks.statements import NOT_HELD, TaskRows

_FREE: dict[str, Any] = {"state": "queued", **NOT_HELD}
_REPEATS = " A retry also repeats those tasks of its chain, group or chord that finished."


def address_of(job: TaskRow, endpoint: str) -> ReportTo:
    """Return what a job's tasks carry, so that their workers can find it and report to it."""
    address: ReportTo = {"endpoint": endpoint, "task": job.type, "task_id": job.message_id}
    if job.meta.retry:
        address["retry"] = job.meta.retry
    if job.limit_name:
        address["limit"] = job.limit_name
    return {**address, **(job.meta.report_to or {}), "job": job.id}


def park(
    draft: Draft, row: TaskRow, error: str, attempts: int, cause: Exception | None = None
) -> None:
    """Put in the failed list what no saga waits for."""
    outgoing = OutgoingMeta(
        row.kind,
        row.destination,
        row.meta,
        {"limit": row.limit_name, "share": row.share} if row.limit_name else None,
        {"saga_type": row.saga_type, "key": row.saga_key or ""} if row.saga_type else None,
        unique_key=row.unique_key,
    )
    meta = MessageMeta(outgoing=outgoing)
    parked = MessageRow(row.message_id, "outgoing", row.type, row.body, row.headers, meta)
    park_new(draft, parked, error, attempts, cause)


class Job:
    """A locked row of ``tasks``, with its members. Its rows are kept up to date as they change."""

    def __init__(self, draft: Draft, store: Store, root: TaskRow) -> None:
        self.root = root
        self.now = draft.now
        self._draft = draft
        self._store = store
        self._members: dict[str, TaskRow] = {}
        self._has_read_all = root.path == ""

    @classmethod
    def lock(cls, draft: Draft, store: Store, job_id: str) -> "Job | None":
        return next((cls(draft, store, row) for row in TaskRows(store.sql).lock([job_id])), None)

    @property
    def rows(self) -> list[TaskRow]:
        """The rows that stand for tasks."""
        if not self._has_read_all:
            stored = TaskRows(self._store.sql).lock_members([self.root.id])
            self._members = {row.id: row for row in stored} | self._members
            self._has_read_all = True
        return [*self._members.values(), *([] if self.root.path is None else [self.root])]

    @cached_property
    def is_awaited(self) -> bool:
        """False once its call has been given up, or has gone on to another attempt."""
        if self.root.call_id is None or self.root.meta.report_to is None:
            return True
        attempt = self.root.meta.report_to["attempt"]
        calls = self._store.read_calls([self.root.call_id])
        return any(e.attempt == attempt and e.status in ("running", "undoing") for e in calls)

    @property
    def has_unknown_run(self) -> bool:
        """Whether a task that has not succeeded since may have had its effect in an earlier run."""
        unfinished = (row for row in (self.root, *self.rows) if row.state != "done")
        return any(row.deaths or row.meta.has_unknown_run for row in unfinished)

    def row_of(self, task_id: str) -> TaskRow | None:
        if task_id == self.root.message_id:
            return self.root
        if (id := member_id(self.root.id, task_id)) not in self._members:
            self._members |= {row.id: row for row in TaskRows(self._store.sql).lock([id])}
        return self._members.get(id)

    def line_of(self, row: TaskRow) -> Line:
        if row.own_queue is None:
            return Line(self.root.queue or "", self.root.priority)
        return Line(row.own_queue, row.own_priority)

    def set(self, *rows: TaskRow, **values: Any) -> None:
        TaskRows(self._store.sql).update([row.id for row in rows], **values)
        for row in rows:
            vars(row).update(values)

    # Going on

    def spread(self, row: TaskRow, steps: Sequence[CanvasTask]) -> None:
        """Put the tasks of a canvas in the row's place. The row stays as the one with its id."""
        outer, now, members = row.path or "", self.now, []
        own: dict[str, Any] = {"path": None}
        for step in steps:
            # Only the path of a task that stands alone is empty.
            path = outer + step.path if len(steps) > 1 or step.id != row.message_id else outer
            place = {"path": path, "own_queue": step.line.queue, "own_priority": step.line.priority}
            if step.id == row.message_id:
                own = place
                continue
            member = TaskRow(
                step.id, "member", step.name, None, b"", {}, TaskMeta(), state="queued"
            )
            member.id, member.job_id = member_id(self.root.id, step.id), self.root.id
            vars(member).update(place, since=now, due_at=now, is_cancelled=self.root.is_cancelled)
            members.append(member)
        TaskRows(self._store.sql).add_missing(members)
        self._has_read_all &= not members
        self.set(row, **own)

    def requeue(
        self, row: TaskRow, line: Line | None = None, wait: timedelta = timedelta(), **values: Any
    ) -> None:
        """Note that the row's run is over, and that the broker has a message that follows it."""
        self.set(row, **_FREE, **values)
        self._moved_on(self.now + wait, **line._asdict() if line else {})

    def defer(self, row: TaskRow) -> None:
        """Note that a task has started its workflow, and has no message until that ends."""
        if not self.root.is_cancelled:
            self.set(self.root, is_in_doubt=True)
        self.requeue(row, meta=replace(row.meta, is_deferred=True))

    def resume(self, row: TaskRow, line: Line) -> None:
        """Note that a deferred task's continuation is about to join that line."""
        self.set(row, meta=replace(row.meta, is_deferred=False))
        if row.own_queue is not None:
            self.set(row, own_queue=line.queue, own_priority=line.priority)
        self._moved_on(self.now, **line._asdict())

    def succeed(self, member: TaskRow, result: bytes | None) -> None:
        """Note the success of a task that is not the job's last."""
        self.set(member, state="done", result=result, **NOT_HELD)
        self._moved_on(self.now, is_in_doubt=True)

    def catch_up(self, started: Sequence[TaskRow]) -> list[TaskRow]:
        """Mark as done, and return, the members that ran unseen before the given ones started."""
        unseen = [row for row in self.rows if row.state in STARTABLE and row is not self.root]
        passed = canvas.before(_paths(unseen), _paths(started))
        self.set(*(done := [row for row in unseen if row.path in passed]), state="done", **NOT_HELD)
        return done

    def publish_again(self, at: datetime | None = None) -> None:
        """Publish the whole signature. Members that are done only pass their results on."""
        if self.root.state not in STARTABLE:
            return
        if self.root.state == "lost":
            self._note_unknown_run(self.root)
        open_paths = _paths([row for row in self.rows if not row.has_ended])
        forgotten = [row for row in self.rows if row.state == "done" and row.result is None]
        needed = canvas.before(_paths(forgotten), open_paths)
        TaskRows(self._store.sql).reopen([row.id for row in forgotten if row.path in needed])
        at = max(at or self.now, self.now)
        self.set(self.root, state="publishing", available_at=at, due_at=at, error=None)
        self._draft.add(WakeOutbox())

    def wait_for_place(self, row: TaskRow, at: datetime) -> None:
        """Give up the job's place. From that time it waits for one, to run the row's task."""
        root = self.root
        self.set(row, **_FREE, not_before=None)
        if root.is_cancelled:
            self.settle()
        elif root.state in STARTABLE:
            self.publish_again()
            self.set(root, **root.timing(at, self.now), **NOT_HELD)

    def give_back(self, *, to_broker: bool) -> None:
        """End the lease on an inline call that has not been started."""
        self.set(self.root, state="ready", started_at=None, **NOT_HELD)
        if self.root.is_cancelled:
            self.settle()
        elif to_broker:
            self.publish_again()
        else:
            self._draft.add(WakeOutbox())

    def retry_now(self) -> None:
        """End the wait for the next attempt of its ``RetryPolicy``."""
        self.set(*self.rows, not_before=None)
        self.set(self.root, **self.root.timing(self.now, self.now))
        self._draft.add(WakeOutbox())

    # Going wrong

    def fail(self, row: TaskRow | None, failure: Failure) -> None:
        """Run the task again if its policy says so. Otherwise, report it and stop what follows it.

        With no row, the task is one that took another's place on a worker that takes no leases.
        """
        root = self.root
        if failure.is_unknown and row and not row.has_ended:
            self._note_unknown_run(row)
        if failure.is_revoked and row is root:
            self.set(root, not_before=NEVER)
        if row is None:
            if root.call_id or root.path == "":
                self.report(failure)
                self.end("failed")
        elif not (row.has_ended or row.path is None or self._try_again(row, failure)):
            state: TaskState = "cancelled" if failure.is_cancelled else "failed"
            is_first = root.path is not None
            if failure.is_unstarted and state == "failed" and not root.is_cancelled:
                self.park_unless_called(failure.error, row.failures + 1)
            self._stop_after(row, state)
            if root.is_cancelled and self._is_running():
                self.set(root, is_in_doubt=True)
                return
            if is_first or root.is_cancelled:
                self.report(failure)
            if root.is_cancelled or all(each.has_ended for each in self.rows):
                self.end("cancelled" if root.is_cancelled else state)

    def recover(self, lost: Sequence[TaskRow]) -> None:
        """See to tasks whose worker has died, while it ran them or had them reserved."""
        root, worker = self.root, lost[0].worker
        died = [row for row in lost if row.state == "running"]
        self.set(*lost, **NOT_HELD)
        if died and root.was_published:
            for row in died:
                self.set(row, state="queued", deaths=row.deaths + 1)
            self.set(root, is_in_doubt=True)
        elif died:
            # Any task of its inline group may have been the killer. Its next run is alone.
            self.set(*died, state="queued")
            self._note_unknown_run(root)
        if not (root.is_cancelled or self.is_awaited):
            self.cancel_unawaited()
        elif root.is_cancelled:
            self.settle()
        else:
            for row in died:
                if row.deaths >= MOST_DEATHS and not root.has_ended:
                    self._give_up(row)
            if again := [e for e in lost if not (root.has_ended or e.has_ended or e.path is None)]:
                names, fields = (
                    (root.type, root.message_id, worker),
                    {"message_id": root.message_id},
                )
                logger.warning(
                    "%s %s was lost with %s, and is published again.", *names, extra=fields
                )
                # A retry that was waiting in that worker keeps its pause.
                self.publish_again(min(row.not_before or self.now for row in again))

    def cancel_unawaited(self) -> None:
        """Cancel a job that was lost, and that nothing waits for."""
        self.set(self.root, *self.rows, is_cancelled=True)
        if self.root.is_in_doubt:
            self.settle()
        elif not self._is_running():
            # It may have run where we could not see it, so its call's doubt must stay.
            self.end("cancelled")

    def settle(self) -> None:
        """End the job if none of its tasks can run any more."""
        root = self.root
        if root.is_cancelled:
            if not self._is_running():
                # An abort may be waiting for it to stop, and would otherwise never hear of that.
                self.report(Failure(reports.STOPPED, is_unknown=root.is_in_doubt))
                self.end("cancelled")
        elif root.path is None and not TaskRows(self._store.sql).has_unfinished_member(root.id):
            self.end("done" if all(row.state == "done" for row in self.rows) else "failed")

    def report(self, failure: Failure) -> None:
        if address := self.root.meta.report_to:
            unknown = failure.is_unknown or self.has_unknown_run
            unknown |= failure.is_unstarted and self.root.is_in_doubt
            address, details = reports.without_job(address), failure.details
            self._draft.add(
                reports.failure(address, failure.error, unknown=unknown, details=details)
            )

    def park_unless_called(self, problem: str, attempts: int) -> None:
        """Put the whole job in the failed list, unless a saga is to be told of its failure."""
        root = self.root
        if not (root.call_id or root.meta.is_listed):
            park(self._draft, root, problem + _REPEATS * (root.path != ""), attempts)
            self.set(root, meta=replace(root.meta, is_listed=True))

    def end(self, state: TaskState) -> None:
        self._draft.add(EndJob(self.root.id, state))
        self.root.state = state

    def _note_unknown_run(self, row: TaskRow) -> None:
        self.set(row, meta=replace(row.meta, has_unknown_run=True))
        self.set(self.root, is_in_doubt=True)

    def _moved_on(self, at: datetime, **values: Any) -> None:
        """The job's next task joins its queue at that time."""
        root = self.root
        found = {"state": "queued"} if root.state == "lost" else {}
        pause = {} if root.state in UNPLACED else {"check_at": None, "copies": 0}
        self.set(root, published_at=max(at, root.published_at or at), **found, **pause, **values)
        self.settle()

    def _try_again(self, row: TaskRow, failure: Failure) -> bool:
        root, now = self.root, self.now
        wait = wait_after(row.failures + 1, address_of(root, "").get("retry"))
        if wait is None or failure.is_final or root.is_cancelled or not self.is_awaited:
            return False
        at = min(now + wait, root.due_at) if root.state in UNPLACED else now + wait
        self.set(row, **_FREE, failures=row.failures + 1, not_before=now + wait)
        self.publish_again()
        is_in_doubt = self.has_unknown_run or (root.is_in_doubt and root.path != "")
        self.set(root, **root.timing(at, now), is_in_doubt=is_in_doubt)
        return True

    def _stop_after(self, row: TaskRow, state: TaskState) -> None:
        """As in Celery, the tasks that do not depend on the one that failed still run."""
        root, others = self.root, [each for each in self.rows if each is not row]
        blocked = canvas.after(_paths(others), _paths([row]))
        self.catch_up([row])
        self.set(*(e for e in others if e.path in blocked and e is not root), state="cancelled")
        if row is root:
            self.set(root, path=None, **_FREE)
        else:
            self.set(row, state=state, **NOT_HELD)
            # Every other task of a job precedes its last.
            self.set(root, path=None, **NOT_HELD)

    def _give_up(self, row: TaskRow) -> None:
        problem = (
            f"The worker died {row.deaths} times while running {row.type}. Look for a crash or "
            "exhausted memory."
        )
        self.park_unless_called(problem, row.deaths)
        self.fail(row, Failure(problem, is_unknown=True, is_final=True))

    def _is_running(self) -> bool:
        return any(row.state == "running" for row in self.rows)


def _paths(rows: Sequence[TaskRow]) -> list[str]:
    return [row.path for row in rows if row.path is not None]
