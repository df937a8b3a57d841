"""Tasks that wait in the database: once, or again and again by a cron rule."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import get_args

from celery_sagas.api.cron import Cron, Overlap
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.scopes import Signature
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Publish, Unschedule
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.ports import NothingPublished
from celery_sagas.engine.rows import Cause, TaskRow, but
from celery_sagas.engine.sender import Sender
from celery_sagas.operations import callers, names
from celery_sagas.runtime import Runtime
from celery_sagas.schedules import rules
from celery_sagas.schedules.arguments import calls_in
from celery_sagas.store.store import Store
from celery_sagas.tasks.isolation import process_each
from celery_sagas.tasks.statements import TaskRows

_BATCH = 200
# A task that is behind another looks again after a tenth of its wait so far, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=1), timedelta(seconds=30)


def repeat(
    runtime: Runtime,
    session: object,
    signature: Signature,
    cron: Cron,
    key: object,
    overlap: Overlap,
    limit: str | None,
    share: object,
) -> str:
    """Store a rule, and return the task id of its next occurrence."""
    names.check_choice("overlap", str(overlap), get_args(Overlap))
    if key is None:
        raise InvalidArgument(
            "A task with cron= repeats until it is unscheduled, so it needs key=."
        )
    name, attempt = check_name("A schedule's key", key), runtime.attempt()
    sender = attempt.sender() if attempt else Sender(runtime, lambda _: None)
    captured, headers = sender.capture(signature), sender.headers(None)
    place, probe = sender.place(limit, share), new_id()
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
        meta = TaskMeta(overlap=overlap)
        row = TaskRow(task.id, "cron", task.name, None, template, headers, meta, name)
        row.cron, row.zone, row.occurs_at, row.due_at = *cron, at, at
        row.limit_name, row.share = place.get("limit"), place.get("share", "")
        if old:
            row.id, row.version, row.paused_at = old.id, old.version, old.paused_at
        if old and (old.cron, old.zone) == cron:
            row.message_id, row.occurs_at, row.due_at = old.message_id, old.occurs_at, old.due_at
            row.meta = replace(meta, later_runs=old.meta.later_runs)
        if not old or _declared(old) != _declared(row):
            row.version += bool(old)
            draft.add(journal.of_schedule("requested", row, draft.now, row.due_at))
        draft.add(Publish(sender.owned(row)))
        return row.message_id

    return callers.in_draft(runtime, session, work)


def _declared(rule: TaskRow) -> tuple[object, ...]:
    """Return what a program says of a rule, without what differs at each start-up, as a trace."""
    return rule.cron, rule.zone, rule.meta.overlap, rule.limit_name, rule.share, calls_in(rule.body)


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
    """Start a due rule's run, once however many were missed, or release a due task."""
    if row.state != "scheduled" or row.check_at is None or row.check_at > draft.now:
        return
    now, tasks = draft.now, TaskRows(store.sql)
    if row.kind == "cron":
        following = rules.without_run(row, row.message_id, now)
        if rules.start_run(draft, row, row.message_id, may_skip=True) != row.message_id:
            why = Cause(reason="Its last run was unfinished.")
            draft.add(journal.of_schedule("skipped", row, now, row.due_at, why))
        tasks.save_scheduled(but(following, version=row.version + 1))
    elif not all(each.has_ended for each in tasks.get(row.meta.behind)):
        pause = min(max((now - row.due_at) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        tasks.update([row.id], check_at=now + pause, error=None)
    else:
        free = but(row, meta=replace(row.meta, behind=()))
        # Its wait for the broker begins now, and its place in a limit's line at its due time.
        at = min(row.due_at, now) if row.limit_name else now
        tasks.update([row.id], meta=free.meta, error=None, **free.timing(at, now))
