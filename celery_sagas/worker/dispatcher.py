"""Finding the work that no wake-up announced. Every saga worker runs one, with no leader."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from celery_sagas.api.times import EARLIEST
from celery_sagas.engine import crash
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Post, WakeAt
from celery_sagas.engine.rows import TimeoutRow
from celery_sagas.events.pruning import EventPruner
from celery_sagas.instances.erasure_notices import ErasureNotices
from celery_sagas.runtime import Runtime
from celery_sagas.schedules import scheduling
from celery_sagas.store.store import Store
from celery_sagas.tasks import admission, losses
from celery_sagas.tasks.isolation import reporting
from celery_sagas.tasks.publishing import publish_due
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.tasks.unique_keys import UniqueKeys
from celery_sagas.timeouts.statements import TimeoutRows
from celery_sagas.worker.pace import MARGIN, Floor
from celery_sagas.worker.upkeep import Survey, Upkeep

# Rows to a transaction: enough to outpace handlers, few enough to hold locks only briefly.
_BATCH = 1000
_PRUNE_SECONDS = 30.0
_SHORTEST_PAUSE = 0.01
# Work that has waited this long is a backlog.
_BEHIND = timedelta(seconds=1)
# Searches from below the floor are a second apart, and take no more than this share of the time.
_SWEEP_SECONDS, _SWEEP_SHARE = 1.0, 0.005


class Dispatcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._horizon = timedelta(seconds=runtime.settings.eta_horizon)
        self._floor = Floor(runtime.stopwatch)
        self._next_prune = self._next_sweep = 0.0
        # How long to wait before the next tick. A limit's rate may need it sooner than usual.
        self.pause = runtime.settings.poll_interval

    def tick(self) -> bool:
        """Do a bounded amount of each job; when idle, one query. Returns whether more remains."""
        runtime, survey = self._runtime, self._survey()
        soon = survey.now + self._horizon
        more = False
        if survey.message and survey.message <= survey.now:
            # wake(outbox=True) also makes the worker drop its floor, and so find this old row.
            runtime.publisher.wake(self._floor.needed and survey.message < survey.now - MARGIN)
        if survey.inline_call:
            runtime.publisher.wake(outbox=True)
        if survey.waiting_timeout and survey.waiting_timeout <= soon:
            more |= self._isolated("stage timeouts", self.stage)
        if survey.delayed_message and survey.delayed_message <= soon:
            more |= self._isolated("announce delayed messages", self._announce)
        is_due = survey.scheduled is not None and survey.scheduled <= survey.now
        if is_due:
            more |= self._isolated(
                "release scheduled tasks", partial(scheduling.release_due, runtime)
            )
        if self._admit(survey) or is_due or (survey.outbox and survey.outbox <= survey.now):
            more |= self._isolated("publish", partial(publish_due, runtime))
        if time.monotonic() >= self._next_prune:
            more |= self._isolated("prune", self.prune)
        if survey.oldest < survey.now - _BEHIND:
            runtime.transact_in_worker(lambda store: store.sql.refresh_statistics())
        return more

    def _isolated(self, what: str, job: Callable[[], bool]) -> bool:
        """Do one job, so that its failure does not keep the others from being done."""
        with reporting(self._runtime, f"The dispatcher cannot {what}."):
            return job()
        return False

    def stage(self) -> bool:
        """Give timeouts within the horizon their message rows and wake-ups."""

        def stage(draft: Draft, store: Store) -> list[TimeoutRow]:
            timeouts = TimeoutRows(store.sql).stage(draft.now + self._horizon, _BATCH)
            draft.extend(Post(timeout.trigger()) for timeout in timeouts)
            crash.reach("before_staging_commit", timeouts)
            return timeouts

        timeouts, written = self._runtime.transact_in_worker(partial(self._runtime.drafting, stage))
        crash.reach("staged", timeouts)
        self._runtime.announce(written)
        return len(timeouts) == _BATCH

    def prune(self) -> bool:
        """Delete the events, markers and receipts that are past the retention."""
        retention = self._runtime.settings.retention

        def prune(store: Store) -> bool:
            now = store.now()
            before = now - timedelta(seconds=retention)
            own = {
                name: now - timedelta(seconds=each.retention)
                for each in self._runtime.registry.sagas
                for name in each.names
                if each.retention
            }
            store.workers.prune(before)
            ErasureNotices(store.sql).prune(now)
            more = Upkeep(store.sql).prune(before, _BATCH, own) | TaskRows(store.sql).prune(
                before, _BATCH
            )
            more |= UniqueKeys(store.sql).prune(now, before, _BATCH)
            return more | EventPruner(store.sql).prune(now, before, _BATCH)

        more = self._runtime.transact_in_worker(prune) | losses.list_long_lost(self._runtime)
        self._next_prune = 0.0 if more else time.monotonic() + min(_PRUNE_SECONDS, retention / 2)
        return more

    def _admit(self, survey: Survey) -> bool:
        (count, again), usual = admission.admit(self._runtime), self._runtime.settings.poll_interval
        wait = (again - survey.now).total_seconds() if again else usual
        self.pause = min(max(wait, _SHORTEST_PAUSE), usual)
        return count > 0

    def _survey(self) -> Survey:
        floor, began = self._floor, time.monotonic()
        start = EARLIEST if began >= self._next_sweep else floor.at
        with self._runtime.connect() as store:
            answer = floor.look(store.sql)
            survey = Upkeep(store.sql).survey(start)
        floor.found(survey.oldest, answer)
        if start == EARLIEST:
            self._next_sweep = began + max(
                _SWEEP_SECONDS, (time.monotonic() - began) / _SWEEP_SHARE
            )
        return survey

    def _announce(self) -> bool:
        def announce(draft: Draft, store: Store) -> int:
            times = Upkeep(store.sql).announce(draft.now, draft.now + self._horizon, _BATCH)
            draft.extend(map(WakeAt, times))
            return len(times)

        return self._runtime.commit(announce) == _BATCH
