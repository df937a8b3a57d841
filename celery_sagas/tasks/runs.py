"""One run of one task: taking its lease, and storing how the run ended."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.calls import BackOff
from celery_sagas.engine import crash, reports
from celery_sagas.engine.canvas import CanvasTask, Line
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.reports import Failure
from celery_sagas.engine.rows import STARTABLE, TaskRow, member_id
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks.gate import Gate, checks_starts
from celery_sagas.tasks.jobs import Job
from celery_sagas.tasks.leases import LeaseRows
from celery_sagas.tasks.queues import note_unleased
from celery_sagas.tasks.statements import TaskRows


class Run(NamedTuple):
    """One worker's try at one task of a job."""

    address: ReportTo
    task_id: str
    token: str
    worker: str
    retries: int = 0

    @property
    def job_id(self) -> str:
        return self.address["job"]

    @property
    def is_last(self) -> bool:
        """Whether its success is that of the job."""
        return self.task_id == self.address["task_id"]

    @property
    def row_id(self) -> str:
        return self.job_id if self.is_last else member_id(self.job_id, self.task_id)

    @property
    def generation(self) -> int:
        return self.address.get("generation", 0)


class Permit(NamedTuple):
    verdict: Literal[
        "leased",
        "unleased",  # this database does not know the task
        "busy",  # another copy has it for now, or its time has not come
        "done",  # it is a finished member, and only passes its result on
        "replaced",  # it has replaced itself, and only publishes that replacement again
        "failed",  # it has run, and raised
        "early",  # its limit's rate will allow it after a short wait
        "barred",  # this copy must never start
    ]
    retries: int = 0
    failures: int = 0
    # The arguments of its newest retry, its result or its replacement.
    stored: bytes | None = None
    generation: int = 0
    wait: timedelta = timedelta()


class NextRun(NamedTuple):
    """A message that a task has published for itself, as ``self.retry`` does."""

    retries: int
    wait: timedelta = timedelta()
    arguments: bytes | None = None
    line: Line | None = None
    # False if the broker has no such message, as after requeueing one that was acknowledged.
    is_published: bool = True
    # What ``self.retry`` was given, such as a time limit.
    options: Mapping[str, Any] | None = None


def take(runtime: Runtime, run: Run, length: timedelta, *, may_wait: bool = False) -> Permit:
    """Ask for the run's lease. Only a caller that ``may_wait`` is ever told that it is early."""
    if checks_starts(runtime, run.address.get("limit")):
        return runtime.commit(partial(_take_at_gate, run, length, may_wait))
    with runtime.at_once() as store:
        return _take(store, run, length)


def _take_at_gate(
    run: Run, length: timedelta, may_wait: bool, draft: Draft, store: Store
) -> Permit:
    gate, job = Gate(draft, store, run.address["limit"]), Job.lock(draft, store, run.job_id)
    row = job.row_of(run.task_id) if job else None
    is_next = LeaseRows(store.sql).is_next(run.row_id, run.token, run.retries, run.generation)
    # A spare copy is not counted, and nor is a run that asks again for the lease that it has.
    is_new = job and row and is_next and row.token != run.token and not job.root.is_cancelled
    if not (job and row and is_new) or (at := gate.enter(job, row)) is None:
        return _take(store, run, length)
    # A retry may come before the run that asked for it has stored its arguments.
    is_ahead, patience = row.state == "running", gate.leeway.patience
    if may_wait and (is_ahead or at - draft.now <= patience):
        return Permit("early", wait=min(at - draft.now, patience))
    if not is_ahead:
        gate.send_back(job, row)
    return Permit("barred")


def _take(store: Store, run: Run, length: timedelta) -> Permit:
    holder = run.row_id, run.token, run.worker
    if taken := LeaseRows(store.sql).take(*holder, run.retries, run.generation, length):
        return Permit("leased", *taken)
    rows = {row.id: row for row in TaskRows(store.sql).get({run.job_id, run.row_id})}
    job, row = rows.get(run.job_id), rows.get(run.row_id)
    if job and (job.has_ended or job.is_cancelled):
        return Permit("failed" if job.state == "failed" else "barred")
    if row is None or row.generation < run.generation:
        return Permit("unleased")
    if row.state == "done" and row.result is not None:
        return Permit("done", stored=row.result)
    if row.has_ended or row.path is None:
        return Permit("failed" if row.state == "failed" else "barred")
    if row.generation > run.generation and row.state in STARTABLE:
        return Permit("replaced", stored=row.replacement, generation=row.generation)
    return Permit("busy")


def is_cancelled(runtime: Runtime, job_id: str) -> bool:
    with runtime.connect() as store:
        return LeaseRows(store.sql).is_cancelled(job_id)


def succeed(runtime: Runtime, run: Run, result: bytes | None) -> None:
    """Store the success of a task that is not its job's last."""
    _change(runtime, run, lambda job, row: job.succeed(row, result))


def requeue(runtime: Runtime, run: Run, following: NextRun) -> None:
    """Give up the lease. Until the next run is overdue, no older copy may start."""
    lease = timedelta(seconds=runtime.settings.call_lease)

    def change(job: Job, row: TaskRow) -> None:
        is_newest = row.retries <= following.retries
        if following.arguments and is_newest:
            job.set(row, arguments=following.arguments)
        has_options = is_newest and _keep_options(runtime, job, row, following.options)
        if row.token != run.token:
            return
        gives_up_place = _can_wait_in_database(job, following, runtime.settings.poll_interval)
        if job.root.path == "":
            job.set(row, is_in_doubt=row.generation > 0 or job.has_unknown_run)
        if following.line and row.own_queue is not None:
            job.set(row, own_queue=following.line.queue, own_priority=following.line.priority)
        is_awaited = following.retries and following.is_published
        overdue = job.now + following.wait + lease if is_awaited else None
        job.requeue(
            row, following.line, following.wait, retries=following.retries, not_before=overdue
        )
        if not (following.is_published or job.root.is_cancelled):
            job.publish_again()
        elif gives_up_place and has_options and not job.root.has_ended:
            job.wait_for_place(row, job.now + following.wait)
            job.set(row, not_before=job.now + following.wait)

    _change(runtime, run, change)


def _keep_options(
    runtime: Runtime, job: Job, row: TaskRow, options: Mapping[str, Any] | None
) -> bool:
    """Write a retry's options wherever its task is stored. Returns False if they cannot be."""
    if not options:
        return True
    if row.generation:
        # What it has replaced had the same id.
        places = [(row, "replacement")]
    else:
        places = [(job.root, "body"), *((e, "replacement") for e in (job.root, *job.rows))]
    for owner, column in places:
        if stored := getattr(owner, column):
            changed = runtime.tasks.with_options(stored, row.message_id, options)
            if changed is None:
                return False
            if changed != stored:
                job.set(owner, **{column: changed})
    return True


def _can_wait_in_database(job: Job, following: NextRun, poll_interval: float) -> bool:
    """Return whether a limited task's retry is far off, and could be made from the stored task."""
    root = job.root
    is_far_off = root.limit_name and following.wait.total_seconds() > poll_interval
    is_alone = root.path == "" and root.generation == 0
    stays = following.line is None or following.line.queue == job.line_of(root).queue
    is_same = following.arguments and stays
    return bool(is_far_off and is_alone and is_same and following.retries > root.retries)


def back_off(runtime: Runtime, run: Run, asked: BackOff) -> None:
    """Hold back the task's share or limit, and have the task wait for a place again."""

    def work(draft: Draft, store: Store) -> None:
        gate, job = Gate(draft, store, run.address["limit"]), Job.lock(draft, store, run.job_id)
        if job is None or job.root.has_ended:
            return
        gate.back_off(job, asked)
        if (row := job.row_of(run.task_id)) and row.token == run.token:
            gate.send_back(job, row)

    runtime.commit(work)


def replace_task(
    runtime: Runtime, run: Run, steps: Sequence[CanvasTask], stored: bytes | None
) -> None:
    """Give up the lease to a replacement that is about to be published.

    If the replacement could not be ``stored``, losing it makes the task itself run again.
    """

    def change(job: Job, row: TaskRow) -> None:
        if row.token != run.token:
            return
        job.spread(row, steps)
        job.set(job.root, is_in_doubt=True)
        if stored:
            job.set(row, generation=run.generation + 1, replacement=stored)
        job.requeue(row, steps[0].line, retries=0, arguments=None, not_before=None)

    _change(runtime, run, change)


def fail(runtime: Runtime, run: Run, failure: Failure) -> bool:
    """Store a run's failure, unless another has taken its place. False if the job is unknown."""

    def change(job: Job, row: TaskRow) -> None:
        if row.token in (None, run.token):
            job.fail(row, failure)

    return _change(runtime, run, change)


def record_death(runtime: Runtime, run: Run) -> bool:
    """Recover a run whose process was seen to die, without waiting for its lease to run out."""

    def change(job: Job, row: TaskRow) -> None:
        if row.token in (None, run.token):
            job.recover([row])

    return _change(runtime, run, change)


def fail_unstarted(runtime: Runtime, failures: Mapping[str, Failure]) -> None:
    """Fail the followed tasks that have these ids, and that wait to start."""

    def work(job_id: str, task_id: str, draft: Draft, store: Store) -> None:
        if (job := Job.lock(draft, store, job_id)) and not job.root.has_ended:
            _fail_unleased(store, job, task_id, failures[task_id], is_eager=False)

    with runtime.connect_for_queue() as store:
        found = LeaseRows(store.sql).startable(list(failures))
    for job_id, task_id in found:
        runtime.commit(partial(work, job_id, task_id))


def _change(runtime: Runtime, run: Run, change: Callable[[Job, TaskRow], None]) -> bool:
    def work(draft: Draft, store: Store) -> bool:
        job = Job.lock(draft, store, run.job_id)
        if job is None or job.root.has_ended:
            return job is not None
        row = job.row_of(run.task_id)
        if row and not (row.has_ended or row.path is None):
            change(job, row)
        return row is not None

    return runtime.commit(work)


# What a worker reports through the broker


def accept_success(runtime: Runtime, address: ReportTo, task_id: str, *, is_eager: bool) -> None:
    """Learn what a success shows of its queues. If it is a member's, store it too."""

    def work(draft: Draft, store: Store) -> None:
        job = Job.lock(draft, store, address["job"])
        if job is None or job.root.has_ended or (row := job.row_of(task_id)) is None:
            return
        unseen = [row, *job.catch_up([row])]
        if not is_eager:
            _note_unleased(store, job, unseen)
        if row is not job.root and not row.has_ended:
            job.succeed(row, None)

    if "job" in address:
        runtime.commit(work)


def accept_failure(
    runtime: Runtime, address: ReportTo, task_id: str, failure: Failure, *, is_eager: bool = False
) -> None:
    def work(draft: Draft, store: Store) -> None:
        job = Job.lock(draft, store, address["job"]) if "job" in address else None
        if job and not job.root.has_ended:
            _fail_unleased(store, job, task_id, failure, is_eager=is_eager)
        # A cancelled job may have been running unseen, and its call may be in doubt until now.
        elif "call" in address and (job is None or _ran_unseen(job.root, failure)):
            how = {"unknown": failure.is_unknown, "details": failure.details}
            draft.add(reports.failure(reports.without_job(address), failure.error, **how))  # type: ignore[arg-type]

    crash.reach("received", [])
    runtime.commit(work)
    crash.reach("stored", [])
    crash.reach("before_acknowledge", [])


def _ran_unseen(job: TaskRow, failure: Failure) -> bool:
    is_unseen = job.started_at is None and not job.is_in_doubt
    return job.state == "cancelled" and is_unseen and not failure.is_unstarted


def _fail_unleased(
    store: Store, job: Job, task_id: str, failure: Failure, *, is_eager: bool
) -> None:
    row = job.row_of(task_id)
    if row and row.state not in STARTABLE:
        # Either the holder of the lease could not reach the database, or this was a spare copy.
        if failure.is_unstarted or row.state != "running":
            return
        failure = replace(failure, is_final=True)
    elif row and not failure.is_unstarted:
        unseen = job.catch_up([row])
        # Its canvas cannot be published again without repeating what has succeeded.
        failure = replace(failure, is_final=failure.is_final or bool(unseen))
        if not (is_eager or failure.is_final):
            _note_unleased(store, job, [row])
    job.fail(row, failure)


def _note_unleased(store: Store, job: Job, rows: Sequence[TaskRow]) -> None:
    queues = {job.line_of(row).queue for row in rows if row.started_at is None}
    note_unleased(store, queues - {""}, job.now)
