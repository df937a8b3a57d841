"""Giving the places of a limit to the jobs that wait for them, one share after another."""

import math
from collections import Counter
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from celery_sagas.api.calls import Limit
from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Post
from celery_sagas.engine.rows import TaskRow
from celery_sagas.engine.sender import as_message
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks.isolation import reporting
from celery_sagas.tasks.queues import Queues
from celery_sagas.tasks.statements import TaskRows

_MOST = 200
# Starts are evenly spaced. A worker that looks this late may still make up for it.
_SLACK = timedelta(seconds=0.05)


class Admitted(NamedTuple):
    placed: int
    # When it is worth looking again, though no job has ended.
    again: datetime | None


def admit(runtime: Runtime, only: str | None = None) -> Admitted:
    """Make ready for publishing whatever the limits now allow."""
    names = [name for name in runtime.settings.limits if only in (None, name)]
    if not names:
        return Admitted(0, None)
    if only is None:
        with runtime.connect_for_queue() as store:
            names = TaskRows(store.sql).limits_with_waiting(names)
    results = []
    for name in names:
        with reporting(runtime, f'The limit "{name}" cannot give out its places.'):
            result, written = runtime.transact_in_worker(
                partial(runtime.drafting, partial(_admit, name))
            )
            results.append(result)
            # The caller publishes the tasks. A child saga's message needs a worker.
            runtime.announce(written, wake=written.writes.made_ready)
    times = [each.again for each in results if each.again]
    return Admitted(sum(each.placed for each in results), min(times, default=None))


def _admit(name: str, draft: Draft, store: Store) -> Admitted:
    limit = draft.setup.settings.limits[name]
    store.sql.prefer_indexes()
    state = store.registers.lock("limit", name)
    places = _Places(limit, name, store, draft)
    interval = timedelta(seconds=1 / limit.rate if limit.rate else 0)
    slot = draft.now
    if limit.rate and "last" in state:
        slot = max(datetime.fromisoformat(state["last"]) + interval, slot - _SLACK)
    after, count, wrapped = state.get("share"), 0, False
    while count < _MOST and slot <= draft.now and not places.are_full:
        job = TaskRows(store.sql).next_waiting(name, after)
        if job is None and (wrapped or after is None):
            break
        wrapped, after = wrapped or job is None, job and job.share
        if job and places.take(job):
            _place(job, draft, store, at := _next_turn(state.get("turn"), draft.now))
            state = {"share": job.share, "last": slot.isoformat(), "turn": at.isoformat()}
            count, slot, wrapped = count + 1, slot + interval, False
    if count:
        store.registers.save("limit", name, state)
    return Admitted(count, slot if slot > draft.now else draft.now if count == _MOST else None)


def _next_turn(last: str | None, now: datetime) -> datetime:
    """Return a time that has come, and follows the last one: jobs are published in that order."""
    earliest = now - _MOST * timedelta.resolution
    after = datetime.fromisoformat(last) + timedelta.resolution if last else earliest
    return min(max(after, earliest), now)


def _place(job: TaskRow, draft: Draft, store: Store, at: datetime) -> None:
    if job.kind == "message":
        TaskRows(store.sql).update([job.id], state="queued")
        draft.add(Post(as_message(job)))
    else:
        TaskRows(store.sql).update([job.id], state="publishing", available_at=at, due_at=at)


class _Places:
    def __init__(self, limit: Limit, name: str, store: Store, draft: Draft) -> None:
        counted = limit.concurrency or limit.concurrency_per_share
        placed = TaskRows(store.sql).placed(name) if counted else ()
        self._unstarted = _count_unstarted(name, store, draft) if limit.rate else 0
        self._taken = Counter({row[0]: row[1] for row in placed})
        self._total = self._taken.total()
        self._limit = limit
        self._backed_up = False

    @property
    def are_full(self) -> bool:
        return self._backed_up or self._total >= (self._limit.concurrency or math.inf)

    def take(self, job: TaskRow) -> bool:
        limit = self._limit
        if self._taken[job.share] >= (limit.concurrency_per_share or math.inf):
            return False
        # Tasks that pile up in a busy queue would later start in a burst, above the rate.
        if limit.rate and self._unstarted >= max(limit.rate, 1):
            self._backed_up = True
            return False
        self._taken[job.share] += 1
        self._total += 1
        self._unstarted += job.kind == "task"
        return True


def _count_unstarted(name: str, store: Store, draft: Draft) -> int:
    """Leave out the tasks of a queue whose consumers would not tell us of their start."""
    queues = Queues(draft.setup.settings, store, draft.now, alive_at=EARLIEST)
    found = list(TaskRows(store.sql).unstarted(name))
    return sum(count for queue, count in found if queue is None or queues.is_leased(queue))
