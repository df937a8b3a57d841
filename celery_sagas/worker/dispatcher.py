"""Finding the work that no wake-up announced. Every saga worker runs one, with no leader."""

import time
from contextlib import AbstractContextManager
from datetime import timedelta

from celery_sagas.core import crash
from celery_sagas.engine import relay
from celery_sagas.engine.mail import Mail, Moment
from celery_sagas.engine.runtime import Runtime
from celery_sagas.engine.unit import message_row
from celery_sagas.store import statistics
from celery_sagas.store.store import Store

# Rows to a transaction: enough to outpace handlers, few enough to hold locks only briefly.
_BATCH = 1000
_PRUNE_SECONDS = 30.0
_LOCK_WAIT = 2.0
# Work that has waited this long is a backlog.
_BEHIND = timedelta(seconds=1)


class Dispatcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._horizon = timedelta(seconds=runtime.settings.eta_horizon)
        self._next_prune = 0.0

    def tick(self) -> bool:
        """Do a bounded amount of each job; when idle, one query. Returns whether more remains."""
        runtime = self._runtime
        with runtime.brief() as store:
            survey = store.upkeep.survey()
        soon = survey.now + self._horizon
        more = False
        if survey.message and survey.message <= survey.now:
            runtime.publisher.wake()
        if survey.waiting_timeout and survey.waiting_timeout <= soon:
            more |= self.stage()
        if survey.delayed_message and survey.delayed_message <= soon:
            more |= self._announce()
        if survey.outbox and survey.outbox <= survey.now:
            more |= relay.publish_due(runtime)
        if time.monotonic() >= self._next_prune:
            more |= self.prune()
        due = (survey.message, survey.waiting_timeout, survey.outbox)
        if any(at and at < survey.now - _BEHIND for at in due):
            statistics.refresh(runtime.database, runtime.settings.idle_timeout)
        return more

    def stage(self) -> bool:
        """Give timeouts within the horizon their message rows and wake-ups."""
        mail = Mail(self._runtime)
        with self._runtime.transaction() as store, self._bounded(store):
            moment = Moment.read(store)
            timeouts = store.timeouts.stage(moment.now + self._horizon, _BATCH)
            for timeout in timeouts:
                mail.add(message_row(timeout))
            mail.write(store, moment)
            crash.reach("before_staging_commit", timeouts)
        crash.reach("staged", timeouts)
        mail.committed()
        return len(timeouts) == _BATCH

    def prune(self) -> bool:
        """Delete history, markers and deduplication records that are past the retention."""
        retention = self._runtime.settings.retention
        with self._runtime.transaction() as store, self._bounded(store):
            more = store.upkeep.prune(store.now() - timedelta(seconds=retention), _BATCH)
        self._next_prune = 0.0 if more else time.monotonic() + min(_PRUNE_SECONDS, retention / 2)
        return more

    def _announce(self) -> bool:
        mail = Mail(self._runtime)
        with self._runtime.transaction() as store, self._bounded(store):
            moment = Moment.read(store)
            times = store.upkeep.announce(moment.now, moment.now + self._horizon, _BATCH)
        for at in times:
            mail.expect(at, moment)
        mail.committed()
        return len(times) == _BATCH

    def _bounded(self, store: Store) -> AbstractContextManager[None]:
        return store.bounded(_LOCK_WAIT, self._runtime.settings.idle_timeout)
