"""Starting a workflow for a Celery task, and keeping what follows that task until the run ends.

A continuation is a row of ``tasks`` in the state "deferred". It holds the task's id and request,
such as its chain and its callbacks. The transaction that ends or fails the run makes it due.
"""

from collections.abc import Callable
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

from celery_sagas.api.addresses import holder_for
from celery_sagas.api.handle import ENDED, RunRef, SendOptions, Sighting
from celery_sagas.api.limits import check_name, check_size
from celery_sagas.api.message import Message
from celery_sagas.api.outcomes import Conclusion
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Defer, Effect
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.route import registered_saga
from celery_sagas.engine.rows import Address, AnswerRow, TaskRow
from celery_sagas.engine.sender import Sender
from celery_sagas.operations import callers
from celery_sagas.runs import operations
from celery_sagas.runs.sightings import sight
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks.jobs import Job
from celery_sagas.tasks.runs import Run
from celery_sagas.tasks.statements import TaskRows


class Continuation(NamedTuple):
    """A workflow's Celery task, to be published again when its run has ended."""

    task_id: str
    task: str
    body: bytes
    # What tells it from others with its id, as in two publications of one chord.
    place: str = ""
    # The job that follows the task already, if it was enqueued or called.
    job: str | None = None

    def row(self, runtime: Runtime, saga: Address) -> TaskRow:
        check_size("What follows the workflow", len(self.body), runtime.settings.max_bytes)
        name = repr((runtime.settings.endpoint, self.task_id, self.place, self.job))
        id = blake2b(name.encode(), digest_size=16).hexdigest()
        meta = TaskMeta(is_continuation=True, resumes=self.job)
        row = TaskRow(self.task_id, "task", self.task, None, self.body, {}, meta, id=id)
        return row.caused_by(saga)


def start(
    runtime: Runtime, name: str, message: Message, options: SendOptions, then: Continuation
) -> RunRef:
    """Store a start and its continuation in the caller's transaction, unless the id is known."""
    saga = registered_saga(runtime.registry, name)
    new = operations.NewStart(saga, message, options, is_awaited=True, made_id=then.task_id)
    row = then.row(runtime, new.address)

    def defer(draft: Draft, store: Store) -> None:
        if options.id is not None:
            _make_way(store, row)
        draft.add(Defer(row))

    new.send_once(runtime, defer)
    return new.wanted(runtime)


def join(
    runtime: Runtime,
    name: str,
    then: Continuation,
    begin: Callable[[], tuple[Message, SendOptions]] | None,
    run: Run | None = None,
) -> Conclusion | None:
    """Take one delivery of a workflow's task. Returns None if the task is to go no further now.

    ``begin`` gives the start, and is None if that is known to be stored. ``run`` is the task's
    lease, which is given up here unless there is a conclusion.
    """
    saga = registered_saga(runtime.registry, name)
    id = check_name("task_id", then.task_id)

    def work(draft: Draft, store: Store) -> Conclusion | None:
        stored, effects = next(iter(store.answers.get([id])), None), list[Effect]()
        if stored is None and begin:
            message, options = begin()
            new = operations.NewStart(saga, message, replace(options, id=id), is_awaited=True)
            new.send(Sender(runtime, effects.append), holder_for(run.address) if run else None)
            _make_way(store, row := then.row(runtime, new.address))
        else:
            seen = _lock(draft, store, saga.names, id, stored)
            row = then.row(runtime, Address(saga.name, seen.key))
            others = {each.id: each for each in TaskRows(store.sql).with_id(seen.key, id)}
            if begin and not (others or seen.update.ready):
                raise operations.taken(id)
            if row.id in others and then.job is None:
                return None
            if seen.update.ready:
                return _conclusion(seen)
            if row.id in others and others[row.id].state != "deferred":
                # The run failed and was retried, and the task that reported the failure was lost.
                return Conclusion("failed", seen.key)
        if run is None or _defer(draft, store, run):
            draft.extend([*effects, Defer(row)])
        return None

    return callers.in_draft(runtime, None, work)


def follow_to_the_end(runtime: Runtime, name: str, then: Continuation) -> None:
    """Keep a continuation for a run that has failed, since it may yet be retried or aborted."""
    saga, id = registered_saga(runtime.registry, name), then.task_id

    def work(draft: Draft, store: Store) -> None:
        for stored in store.answers.get([id]):
            seen = _lock(draft, store, saga.names, id, stored)
            row = then.row(runtime, Address(saga.name, seen.key))
            if seen.update.status in ENDED:
                row.result = _conclusion(seen).dump()
            elif seen.update.ready and not (seen.saga_id or store.failed.with_ids({id})):
                return  # The start is gone for good.
            draft.add(Defer(row))

    callers.in_draft(runtime, None, work)


def _make_way(store: Store, row: TaskRow) -> None:
    """Delete the spent continuation of an earlier start with this id, which is forgotten."""
    rows = TaskRows(store.sql)
    rows.delete([each.id for each in rows.get([row.id]) if each.has_ended])


def _lock(
    draft: Draft, store: Store, names: tuple[str, ...], id: str, stored: AnswerRow | None
) -> Sighting:
    """Return how a start stands. It cannot end or fail before this transaction does."""
    if stored and stored.saga_type not in names:
        raise operations.taken(id)
    if stored:
        draft.lock([Address(name, str(stored.saga_key)) for name in names])
        store.answers.locked([id])
    wanted = RunRef(names, None, id)
    return operations.found(wanted, sight(store, [wanted])[wanted])


def _defer(draft: Draft, store: Store, run: Run) -> bool:
    """Give up the lease. Returns False if the task has been cancelled or taken over."""
    job = Job.lock(draft, store, run.job_id)
    row = job.row_of(run.task_id) if job and not job.root.has_ended else None
    if job is None or row is None or row.token != run.token:
        return False
    job.defer(row)
    return not job.root.is_cancelled


def _conclusion(seen: Sighting) -> Conclusion:
    return Conclusion.of(seen.update.status, seen.key, seen.outcome, seen.update.error)
