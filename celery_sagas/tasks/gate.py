"""A limit's last word, as a task that has its place comes to start.

Time passes in the broker, and a retry or a lost task's copy gets no new place. So rates, pauses and
back-offs are checked again here.
"""

from datetime import datetime

from celery_sagas.api.calls import BackOff
from celery_sagas.api.times import NEVER
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import TaskRow
from celery_sagas.limits.state import Leeway, Rate
from celery_sagas.limits.statements import LimitRows
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks.jobs import Job


def checks_starts(runtime: Runtime, limit: str | None) -> bool:
    """Return whether a task of that limit has to pass its ``Gate``."""
    if limit is None:
        return False
    with runtime.connect() as store:
        store.sql.reuse_plans()
        state, now = LimitRows(store.sql).read_with_time(limit)
    return state.checks_starts(now)


class Gate:
    """Decides whether a limit's task may start. Make it before locking the job: it locks too."""

    def __init__(self, draft: Draft, store: Store, limit: str) -> None:
        store.sql.prefer_indexes()
        self._name, self._rows = limit, LimitRows(store.sql)
        self._state = self._rows.lock(limit)
        self._now = draft.now
        self.leeway = Leeway.of(store.sql.clock)

    def enter(self, job: Job, row: TaskRow) -> datetime | None:
        """Count the task's start. If it may not start yet, return the time until which."""
        state, now = self._state, self._now
        share = self._rows.share(self._name, job.root.share, now)
        if state.paused or share.paused:
            return NEVER
        rate = share_rate = None
        if self._counts(job, row):
            rate = Rate.of(state.ceilings.rate, self.leeway)
            share_rate = Rate.of(state.ceilings.rate_per_share, self.leeway)
        if (at := max(state.next_start(rate), share.next_start(share_rate))) > now:
            return at
        if rate:
            state.count_start(rate, now)
            self._rows.save(self._name, state)
        if share_rate:
            share.count_start(share_rate, now)
            self._rows.save_shares(self._name, [share])
        return None

    def back_off(self, job: Job, asked: BackOff) -> None:
        state, until = self._state, self._now + asked.delay
        if asked.everyone:
            state.back_off(until)
        else:
            share = self._rows.share(self._name, job.root.share, self._now)
            share.back_off(until)
            self._rows.save_shares(self._name, [share])
            state.shares_backed_off_until = max(until, state.shares_backed_off_until or until)
        self._rows.save(self._name, state)

    def send_back(self, job: Job, row: TaskRow) -> None:
        """Have the job wait for a place again, at the front of its share."""
        ahead = self._rows.next_waiting(self._name, job.root.share).values()
        job.wait_for_place(row, min([job.root.due_at, self._now, *ahead]))

    def _counts(self, job: Job, row: TaskRow) -> bool:
        """A canvas is one start, and each further run of one of its tasks is another."""
        if job.root.path == "" or row.started_at:
            return True
        return not (job.root.started_at or self._rows.has_started_member(job.root.id))
