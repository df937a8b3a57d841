"""Following a published task: who may run it, and what is done when it is lost."""

from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, NamedTuple

from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import EndJob, sending
from celery_sagas.core.recovery import MOST_DEATHS, logger
from celery_sagas.core.reports import failure
from celery_sagas.core.rows import JobRow, LeaseRow, lease_id
from celery_sagas.features import outbox
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_BATCH = 200
_LONGEST_PAUSE = timedelta(hours=1)


class Run(NamedTuple):
    """One worker's try at one task of a job."""

    job_id: str
    task_id: str
    token: str
    worker: str
    retries: int = 0

    @property
    def lease(self) -> str:
        return lease_id(self.job_id, self.task_id)


class Permit(NamedTuple):
    # "unleased": this database does not know the task. "busy": another copy has it for now.
    # "done": it is a finished part of a canvas. "barred": it must never start.
    verdict: Literal["leased", "unleased", "busy", "done", "barred"]
    retries: int = 0
    result: bytes | None = None


def take(runtime: Runtime, run: Run, length: timedelta) -> Permit:
    with runtime.at_once() as store:
        retries = store.jobs.take(run.lease, run.token, run.worker, run.retries, length)
        if retries is not None:
            return Permit("leased", retries)
        lease = next((e for e in store.jobs.leases([run.job_id]) if e.id == run.lease), None)
        if lease is not None and lease.status == "failed":
            return Permit("barred")
        if lease is not None:
            return Permit("done", 0, lease.result) if lease.status == "done" else Permit("busy")
        over = any(job.is_closed for job in store.jobs.get([run.job_id]))
        return Permit("barred" if over else "unleased")


def leave(
    runtime: Runtime, run: Run, *, loose: bool = False, pause: timedelta | None = None, **lease: Any
) -> None:
    """The run has ended, but its job has not.

    A ``loose`` job can be followed no further. For a ``pause``, only the task's retry may start.
    """

    def work(draft: Draft, store: Store) -> None:
        for job in store.jobs.lock([run.job_id]):
            leases = store.jobs.leases([job.id], lock=True)
            ours = [each.id for each in leases if each.token == run.token]
            store.jobs.release(ours, not_before=pause and draft.now + pause, **lease)
            if job.barred:
                _close_barred(draft, store, job, [e for e in leases if e.id not in ours])
            elif loose and ours:
                store.jobs.update(job.id, status="loose", due_at=draft.now)

    runtime.commit(work)


def record_death(runtime: Runtime, job_id: str, task_id: str) -> bool:
    """Its process was seen to die, so no lease need run out. False if the task is not known."""

    def work(draft: Draft, store: Store) -> bool:
        for job in store.jobs.lock([job_id]):
            leases = store.jobs.leases([job_id], lock=True)
            dead = [e for e in leases if e.id == lease_id(job_id, task_id) and e.status != "done"]
            if dead:
                _Recovery(draft, store, [job]).after_loss(job, leases, dead, died=True)
            return bool(dead) or job.is_closed
        return False

    return runtime.commit(work)


def has_begun(store: Store, job_id: str, task_id: str) -> bool:
    """Whether a copy of the task is running or has run, so that the fate of another is moot."""
    leases = [e for e in store.jobs.leases([job_id]) if e.id == lease_id(job_id, task_id)]
    if leases:
        return leases[0].status != "free"
    return any(job.is_closed for job in store.jobs.get([job_id]))


def recover(runtime: Runtime) -> bool:
    """See to expired leases, and to jobs that nobody has started. Returns whether more remain."""
    with runtime.connect_for_queue() as store:
        ids = store.jobs.needing_attention(store.now(), _BATCH)

    def work(draft: Draft, store: Store) -> int:
        jobs = store.jobs.lock(ids, wait=False)
        leases = store.jobs.leases([job.id for job in jobs], lock=True)
        recovery = _Recovery(draft, store, jobs)
        for job in jobs:
            recovery.check(job, [each for each in leases if each.job_id == job.id])
        return len(jobs)

    return bool(ids) and runtime.commit(work) >= _BATCH


class _Recovery:
    def __init__(self, draft: Draft, store: Store, jobs: list[JobRow]) -> None:
        self._draft = draft
        self._store = store
        self._settings = draft.setup.settings
        calls = store.calls.read([job.call_id for job in jobs if job.call_id])
        self._awaited = {
            (call.id, call.attempt) for call in calls if call.status in ("running", "undoing")
        }

    def check(self, job: JobRow, leases: list[LeaseRow]) -> None:
        now = self._draft.now
        if expired := [each for each in leases if each.held_until and each.held_until <= now]:
            died = any(each.status == "running" for each in expired)
            self.after_loss(job, leases, expired, died=died)
        elif job.status != "placed" or job.due_at > now:
            return
        elif job.kind != "task" or any(e.held_until or (e.not_before or now) > now for e in leases):
            self._check_later(job, job.checks)
        elif not self._is_awaited(job):
            self._let_go(job)
        elif not self._settings.are_leased(job.meta["queues"]):
            self._check_later(job, job.checks + 1)
        elif self._is_consumed(job):
            self._draft.add(sending(job.row()))
            self._check_later(job, job.checks + 1)
        else:
            self._check_later(job, job.checks)

    def after_loss(
        self, job: JobRow, leases: list[LeaseRow], lost: list[LeaseRow], *, died: bool
    ) -> None:
        draft, store, deaths = self._draft, self._store, job.deaths + died
        store.jobs.release([each.id for each in lost])
        if job.barred:
            _close_barred(draft, store, job, [each for each in leases if each not in lost])
        elif not self._is_awaited(job):
            self._let_go(job)
        elif deaths >= MOST_DEATHS:
            problem = (
                f"The worker died {deaths} times while running {job.type}. Look for a crash or "
                "exhausted memory."
            )
            outbox.fail_job(draft, store, job, problem, unknown=True)
        else:
            names, fields = (
                (job.type, job.message_id, lost[0].worker),
                {"message_id": job.message_id},
            )
            logger.warning("%s %s was lost with %s, and is published again.", *names, extra=fields)
            # A retry that was waiting in that worker keeps its pause.
            due = max((each.not_before for each in lost if each.not_before), default=None)
            draft.add(sending(job.row(), due))
            self._check_later(job, 0, deaths=deaths, status="placed")

    def _is_awaited(self, job: JobRow) -> bool:
        call = job.meta["row"].get("report_to")
        return call is None or (call["call"], call["attempt"]) in self._awaited

    def _is_consumed(self, job: JobRow) -> bool:
        """A copy is no use while nobody reads its queue."""
        return all(not queue or queue in self._consumed for queue in job.meta["queues"])

    @cached_property
    def _consumed(self) -> set[str]:
        workers = self._store.jobs.workers(anywhere=True)
        alive = (each for each in workers if each.alive_until > self._draft.now)
        return {queue for each in alive for queue in each.meta["queues"]}

    def _let_go(self, job: JobRow) -> None:
        """It is not published again. It may still start, unless it would then have no place."""
        if job.limit_name is None:
            self._store.jobs.update(job.id, status="loose", due_at=self._draft.now)
        else:
            self._store.jobs.bar([job.id])

    def _check_later(self, job: JobRow, checks: int, **values: Any) -> None:
        lease = timedelta(seconds=self._settings.call_lease)
        pause = max(lease, min(lease * 2 ** min(checks, 20), _LONGEST_PAUSE))
        self._store.jobs.update(job.id, checks=checks, due_at=self._draft.now + pause, **values)


def _close_barred(draft: Draft, store: Store, job: JobRow, others: list[LeaseRow]) -> None:
    """An abort may be waiting for this job to stop, and would otherwise never hear of it."""
    if any(each.status == "running" for each in others):
        store.jobs.bar([job.id])
    elif address := job.meta["row"].get("report_to"):
        draft.add(failure(address, "The task stopped with no outcome.", unknown=True))
    else:
        draft.add(EndJob(job.id))
