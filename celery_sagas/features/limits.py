"""Giving the places of a limit to the jobs that wait for them, one share after another."""

import math
from collections import Counter
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from celery_sagas.api.calls import Limit
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import sending
from celery_sagas.core.rows import JobRow
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_MOST = 200
# Starts are evenly spaced. A worker that looks this late may still make up for it.
_SLACK = timedelta(seconds=0.05)


class Admitted(NamedTuple):
    placed: int
    # When it is worth looking again, though no job has ended.
    again: datetime | None


def admit(runtime: Runtime, only: str | None = None) -> Admitted:
    """Put in the outbox whatever the limits now allow."""
    names = [name for name in runtime.settings.limits if only in (None, name)]
    if not names:
        return Admitted(0, None)
    if only is None:
        with runtime.connect_for_queue() as store:
            names = store.jobs.limits_with_waiting(names)
    results = []
    for name in names:
        result, written = runtime.transact_in_worker(
            partial(runtime.drafting, partial(_admit, name))
        )
        results.append(result)
        # The caller sees to the outbox. A child saga's message needs a worker.
        runtime.announce(written, wake=written.writes.made_ready)
    times = [each.again for each in results if each.again]
    return Admitted(sum(each.placed for each in results), min(times, default=None))


def end_countdowns(runtime: Runtime) -> None:
    runtime.transact_in_worker(lambda store: store.jobs.undelay(store.now(), 1000))


def _admit(name: str, draft: Draft, store: Store) -> Admitted:
    settings = draft.setup.settings
    limit = settings.limits[name]
    store.sql.prefer_indexes()
    state = store.registers.lock("limit", name)
    places = _Places(limit, name, store, draft)
    interval = timedelta(seconds=1 / limit.rate if limit.rate else 0)
    slot = draft.now
    if limit.rate and "last" in state:
        slot = max(datetime.fromisoformat(state["last"]) + interval, slot - _SLACK)
    after, count, wrapped = state.get("share"), 0, False
    while count < _MOST and slot <= draft.now and not places.are_full:
        job = store.jobs.next_waiting(name, after)
        if job is None and (wrapped or after is None):
            break
        wrapped, after = wrapped or job is None, job and job.share
        if job and places.take(job):
            first_check = draft.now + timedelta(seconds=settings.call_lease)
            store.jobs.update(job.id, status="placed", due_at=first_check)
            draft.add(sending(job.row()))
            state = {"share": job.share, "last": slot.isoformat()}
            count, slot, wrapped = count + 1, slot + interval, False
    if count:
        store.registers.save("limit", name, state)
    return Admitted(count, slot if slot > draft.now else draft.now if count == _MOST else None)


class _Places:
    def __init__(self, limit: Limit, name: str, store: Store, draft: Draft) -> None:
        counted = limit.concurrency or limit.concurrency_per_share
        placed = store.jobs.placed(name) if counted else ()
        self._unstarted = sum(n for (n,) in store.jobs.unstarted(name)) if limit.rate else 0
        self._taken = Counter({row[0]: row[1] for row in placed})
        self._total = self._taken.total()
        self._limit, self._store, self._settings = limit, store, draft.setup.settings
        self._backed_up = False

    @property
    def are_full(self) -> bool:
        return self._backed_up or self._total >= (self._limit.concurrency or math.inf)

    def take(self, job: JobRow) -> bool:
        limit = self._limit
        if self._taken[job.share] >= (limit.concurrency_per_share or math.inf):
            return False
        # Tasks that pile up in a busy queue would later start in a burst, above the rate.
        if limit.rate and self._unstarted >= max(limit.rate, 1) and self._sees_starts(job):
            self._backed_up = True
            return False
        self._taken[job.share] += 1
        self._total += 1
        self._unstarted += job.kind == "task"
        return True

    def _sees_starts(self, job: JobRow) -> bool:
        queues = job.meta.get("queues", ())
        known = (each.meta["queues"] for each in self._store.jobs.workers(anywhere=True))
        return bool(queues) and (
            self._settings.are_leased(queues) or set(queues) <= set().union(*known)
        )
