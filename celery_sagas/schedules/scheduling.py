"""Tasks that wait in the database: once, or again and again by a cron rule."""

from __future__ import annotations

from celery_sagas.api.cron import Cron
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.scopes import Signature
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Publish, Unschedule
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.ports import NothingPublished
from celery_sagas.engine.rows import TaskRow, but
from celery_sagas.engine.sender import Sender
from celery_sagas.operations import callers
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks.isolation import process_each
from celery_sagas.tasks.statements import TaskRows

_BATCH = 200


def repeat(runtime: Runtime, session: object, signature: Signature, cron: Cron, key: object) -> str:
    """Returns the task id of the next occurrence."""
    if key is None:
        raise InvalidArgument(
            "A task with cron= repeats until it is unscheduled, so it needs key=."
        )
    name, attempt = check_name("A schedule's key", key), runtime.attempt()
    sender = attempt.sender() if attempt else Sender(runtime, lambda _: None)
    captured, headers = sender.capture(signature), sender.headers(None)
    probe = new_id()
    try:
        task = runtime.tasks.prepare(captured, headers, probe)
    except NothingPublished as dropped:
        raise InvalidArgument(f"{dropped} So there is no task for cron= to repeat.") from None
    if task.due is not None or task.id != probe:
        raise InvalidArgument(
            f"{task.name} has a countdown, eta or task id of its own, which cannot hold for each "
            "occurrence of cron=. Leave it out."
        )
    template = runtime.tasks.template(task.body)

    def work(draft: Draft, store: Store) -> str:
        old, at = _scheduled(name, draft, store), cron.after(draft.now)
        row = TaskRow(task.id, "cron", task.name, None, template, headers, TaskMeta(), name)
        row.cron, row.zone, row.occurs_at, row.due_at = *cron, at, at
        if old and (old.cron, old.zone) == cron:
            row.message_id, row.occurs_at, row.due_at = old.message_id, old.occurs_at, old.due_at
        else:
            draft.add(journal.of_schedule("requested", row, draft.now, at))
        draft.add(Publish(sender.owned(row)))
        return row.message_id

    return callers.in_draft(runtime, session, work)


def unschedule(key: str, draft: Draft, store: Store) -> bool:
    if waiting := _scheduled(key, draft, store):
        draft.add(journal.of_schedule("cancelled", waiting, draft.now, None))
    draft.add(Unschedule(key))
    return waiting is not None


def _scheduled(key: str, draft: Draft, store: Store) -> TaskRow | None:
    if key in draft.scheduled:
        return draft.scheduled[key]
    return next(iter(TaskRows(store.sql).lock_keyed([key])), None)


def release_due(runtime: Runtime) -> bool:
    """Give each due rule an occurrence, and let due tasks wait for their limits.

    Returns whether more remain.
    """
    with runtime.connect_for_queue() as store:
        ids = TaskRows(store.sql).due(store.now(), _BATCH)
    return process_each(runtime, ids, _release) == _BATCH


def _release(draft: Draft, store: Store, row: TaskRow) -> None:
    """A rule has one occurrence, however many were missed."""
    if row.state != "scheduled" or row.check_at is None or row.check_at > draft.now:
        return
    if row.kind != "cron":
        TaskRows(store.sql).update([row.id], state="waiting", check_at=None, error=None)
        return
    assert row.cron and row.zone and row.occurs_at
    at = Cron(row.cron, row.zone).after(max(draft.now, row.occurs_at))
    try:
        body = draft.setup.tasks.prepare(row.body, row.headers, row.message_id).body
    except NothingPublished:
        # Only a rule that an earlier release stored still meets its hooks here.
        body = None
    except Exception:
        # Publishing meets the same error, and puts this occurrence in the failed list.
        body = row.body
    if body is not None:
        task = TaskRow(row.message_id, "task", row.type, None, body, row.headers, TaskMeta())
        draft.add(Publish(but(task, saga_type=row.saga_type, saga_key=row.saga_key)))
    moved = row.timing(at, draft.now)
    TaskRows(store.sql).update([row.id], message_id=new_id(), occurs_at=at, error=None, **moved)
