"""Tasks that share a unique key, of which only one is under way at a time.

A key has a row of its own, which lists its latest tasks and which its senders lock. So they do not
lock a task that is running, and the end of a task has nothing to release.

A task with one saga's arguments may also stand for the calls of other senders. The latest call of
each is kept as a spare, which ends with the task, or takes its place if that saga is erased.
"""

from collections.abc import Container
from dataclasses import replace
from datetime import datetime

from celery_sagas.api.ids import new_id
from celery_sagas.api.times import When
from celery_sagas.api.unique import Unique
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import EndJob, Publish, SetUnique
from celery_sagas.engine.rows import UNPLACED, TaskRow, but, member_id


def enqueue(row: TaskRow, due: When | None, unique: Unique, draft: Draft) -> str:
    """Store the task unless another stands for it. Returns the id of the one that will run."""
    row = but(row, unique_key=unique.key)
    if unique.debounce is not None:
        return _debounce(draft, row, unique)
    ahead = unfinished(draft, unique.key)
    if wanted := [each for each in ahead if not each.is_cancelled]:
        _keep_spare(draft, but(row, due_at=draft.due_at(row.type, due)), wanted[-1])
        return wanted[-1].message_id
    return add_behind(draft, row, ahead, draft.due_at(row.type, due))


def unfinished(draft: Draft, key: str, *, may_be_stale: bool = False) -> list[TaskRow]:
    """Lock a key, and return its unfinished tasks in the order in which they run.

    If the answer ``may_be_stale``, it may also have a published task that has just ended.
    """
    ids = draft.unique_keys[key] if key in draft.unique_keys else draft.reader.lock_unique(key)
    unknown = [id for id in ids if id not in draft.unique_tasks]
    stored = {row.id: row for row in draft.reader.read_jobs(unknown, may_be_stale=may_be_stale)}
    rows = (draft.unique_tasks.get(id) or stored.get(id) for id in ids)
    return [row for row in rows if row and not row.has_ended]


def add_behind(
    draft: Draft, row: TaskRow, ahead: list[TaskRow], at: datetime, since: datetime | None = None
) -> str:
    """Store a task of a locked key, to go out at that time once those ahead of it have ended."""
    assert row.unique_key is not None
    ids = tuple(each.id for each in ahead)
    row = but(row, meta=replace(row.meta, behind=ids), due_at=at, since=since or draft.now)
    draft.add(SetUnique(str(row.unique_key), (*ids, row.id)))
    draft.add(Publish(row))
    return row.message_id


def withdraw(draft: Draft, key: str, unwanted: Container[str], spares: list[TaskRow]) -> None:
    """End the locked tasks of a key that have those ids, and see to the spares that they had.

    A later task stands for the spares, if there is one. Otherwise the latest spare becomes a task.
    """
    tasks = unfinished(draft, key)
    old = [each for each in tasks if each.id in unwanted]
    spares = sorted(spares, key=lambda each: (each.since, each.version))
    if spares and old:
        last = tasks[-1]
        if last.id in unwanted or last.is_cancelled:
            heir = but(spares.pop(), kind="task", job_id=None)
            if last.id in unwanted and _is_waiting(last):
                place = old.pop()
            else:
                place = but(last, id=(id := new_id()), message_id=id, since=draft.now)
            last = _in_place_of(draft, place, heir)
            ahead = [each for each in tasks if each.id not in unwanted]
            add_behind(draft, last, ahead, max(heir.due_at, draft.now), place.since)
        draft.extend(Publish(_as_spare(each, last)) for each in spares)
    draft.extend(EndJob(each.id) for each in old)


def _keep_spare(draft: Draft, call: TaskRow, job: TaskRow) -> None:
    if job.owner not in (None, call.owner):
        draft.add(Publish(but(_as_spare(call, job), since=draft.now, version=job.version)))


def _as_spare(call: TaskRow, job: TaskRow) -> TaskRow:
    """As in any row, the two ids are the same unless the signature has an id of its own."""
    id = member_id(job.id, f"spare of {call.owner}")
    message_id = id if call.message_id == call.id else call.message_id
    content = call.type, None, call.body, call.headers, replace(call.meta, behind=())
    spare = TaskRow(message_id, "spare", *content, id=id, job_id=job.id, unique_key=job.unique_key)
    kept = "saga_type", "saga_key", "limit_name", "share", "due_at", "since", "version"
    return but(spare, **{name: getattr(call, name) for name in kept})


def _debounce(draft: Draft, row: TaskRow, unique: Unique) -> str:
    ahead = unfinished(draft, unique.key, may_be_stale=True)
    waiting = _lock_waiting(draft, ahead, unique)
    since, at = waiting.since if waiting else draft.now, draft.due_at(row.type, unique.debounce)
    if unique.max_wait is not None:
        at = min(at, since + unique.max_wait)
    if waiting:
        ahead.pop()
        row = _in_place_of(draft, waiting, row)
        _keep_spare(draft, waiting, row)
    return add_behind(draft, row, ahead, at, since)


def _lock_waiting(draft: Draft, tasks: list[TaskRow], unique: Unique) -> TaskRow | None:
    """Lock the last task if it can still be replaced. It is then not published before we commit."""
    if not tasks:
        return None
    if (last := tasks[-1]).id in draft.unique_tasks:
        return last
    if not _is_waiting(last):
        return None
    is_overdue = unique.max_wait is not None and last.since + unique.max_wait <= draft.now
    if is_overdue and len(tasks) == 1 and last.state != "waiting":
        # A stream of senders would keep it locked, and so keep it from its publisher.
        return None
    locked = draft.reader.lock_jobs([last.id])
    return next(filter(_is_waiting, locked), None)


def _is_waiting(task: TaskRow) -> bool:
    """Whether it has been neither published nor given a place, which a limit would not get back."""
    is_unplaced = task.state in UNPLACED or (task.state == "publishing" and not task.limit_name)
    return is_unplaced and task.first_published_at is None


def _in_place_of(draft: Draft, old: TaskRow, new: TaskRow) -> TaskRow:
    """Keep the id that earlier callers were given, unless the new signature has one of its own."""
    row = but(new, id=old.id, version=old.version + 1)
    if new.message_id == new.id:
        codec = draft.setup.tasks
        row.body = codec.prepare(codec.template(new.body), new.headers, old.message_id).body
        row.message_id = old.message_id
    return row
