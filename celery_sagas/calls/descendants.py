"""Aborting child sagas, and barring their tasks without waiting for them to handle that."""

from collections.abc import Iterable, Sequence

from celery_sagas.api.addresses import ReplyTo
from celery_sagas.api.outcomes import RunOutcome
from celery_sagas.engine import asks, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import CancelJob, Post, Publish
from celery_sagas.engine.rows import PLACED, UNPLACED, Address, CallRow, TaskRow
from celery_sagas.engine.sender import is_child
from celery_sagas.tasks.queues import may_have_had_effect


def abort_children(
    draft: Draft, parent: Address, calls: Sequence[CallRow], own_jobs: Iterable[str] = ()
) -> None:
    """Ask the calls' children to abort, and cancel the tasks of all descendants at this endpoint.

    No descendant is locked or changed. Each is sent its abort, and then the failure of every task
    that will never start. All the jobs, with the parent's ``own_jobs``, are locked in one statement
    and so in the order of their ids, as they are when a descendant aborts at the same moment.
    """
    here = draft.setup.settings.endpoint
    children = [call.child for call in calls if call.child]
    job_ids, awaited = set[str](), set[str | None]()
    # The list grows as it is walked.
    for child in children:
        if _is_here(child, here):
            its_calls, its_jobs = _unfinished(draft, child)
            job_ids |= its_jobs
            awaited |= {call.job_id for call in its_calls if call.status == "running"}
            children += [e.child for e in its_calls if e.child and _is_here(e.child, here)]
    failures: dict[str, Post] = {}
    for job in draft.lock_jobs([*job_ids, *own_jobs], (*UNPLACED, *PLACED)):
        abort_workflows_in(draft, job)
        if job.id in job_ids and (to := job.meta.report_to):
            if not draft.reader.is_running(job.id):
                address, unknown = reports.without_job(to), may_have_had_effect(draft, job)
                failures[job.id] = reports.failure(address, reports.STOPPED, unknown=unknown)
            draft.add(CancelJob(job.id))
    aborts: list[Post | Publish] = [
        reports.addressed(reports.control(child, reports.ABORT, {}), child, here, parent)
        for child in children
    ]
    # An abort must know that a call which timed out never started. Code must not hear of the rest.
    draft.extend(failure for id, failure in failures.items() if id not in awaited)
    draft.extend(aborts)
    draft.extend(failure for id, failure in failures.items() if id in awaited)


def abort_workflows_in(draft: Draft, job: TaskRow) -> None:
    """Abort the workflows that a cancelled job has started. A run that it only joined goes on."""
    for start in draft.reader.lock_awaited_starts(job) if job.is_in_doubt else ():
        address = Address(str(start.saga_type), str(start.saga_key))
        if start.status in ("waiting", "queued") and start.saga_id is None:
            asks.withdraw_start(draft, start, RunOutcome(reason="Its call was cancelled."))
        elif start.status == "begun" and any(
            saga.meta.handle_id == start.message_id for saga in draft.reader.read_sagas([address])
        ):
            draft.add(reports.control(address.instance(str(start.saga_id)), reports.ABORT, {}))


def _is_here(child: ReplyTo, here: str) -> bool:
    return child.get("endpoint", here) == here


def _unfinished(draft: Draft, child: ReplyTo) -> tuple[list[CallRow], set[str]]:
    """Return the calls and jobs that a saga's abort would cancel, or none if it is not live.

    The saga may be changing meanwhile. Reading the jobs first and its status last keeps an undo, or
    a call of its clean-up, from being taken for one of these.
    """
    address, saga_id = Address(child["saga_type"], child["key"]), child["saga_id"]
    jobs = draft.reader.jobs_of_calls(address)
    undos = {call.id for call in draft.calls_of(saga_id, "undoing", "undo_parked")}
    calls = [
        call
        for call in draft.calls_of(saga_id, "running", "given_up", "parked")
        if call.status == "running" or call.meta.is_unknown
    ]
    sagas = [draft.sagas[address]] if address in draft.sagas else draft.reader.read_sagas([address])
    if not any(saga.is_live(saga_id) for saga in sagas):
        return [], set()
    ids = {
        job.id
        for job in jobs
        if (to := job.meta.report_to) and to["saga_id"] == saga_id and job.call_id not in undos
    }
    return calls, ids | {e.job_id for e in calls if e.job_id and not is_child(e.signature)}
