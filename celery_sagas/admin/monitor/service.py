"""The running monitor: a thread each to read reports, send operations, prune and show its state."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial

import sqlalchemy as sa
from celery import Celery

from celery_sagas.admin.console.web import passwords
from celery_sagas.admin.monitor.consumer import ReportConsumer
from celery_sagas.admin.monitor.fleet import Fleet
from celery_sagas.admin.monitor.health import BEAT_SECONDS, Pulse
from celery_sagas.admin.monitor.outbox import Outbox
from celery_sagas.admin.monitor.pruning import prune
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.settings import Settings
from celery_sagas.broker.threads import Supervised

logger = logging.getLogger("celery_sagas.monitor")

_PAUSE_SECONDS = 1.0
_PRUNE_EVERY_SECONDS = 3600
# Between batches, so that reports get their turn at the lock.
_PRUNE_PAUSE_SECONDS = 0.05
# Longer than any turn whose database and broker answer.
_STUCK_SECONDS = 30


class Monitor:
    """Collects the timeouts of many endpoints in one database, from their reports on the broker.

    ``app`` gives only the broker and its options. Use ``with``, or ``start()`` and ``stop()``.
    """

    def __init__(
        self,
        app: Celery,
        database_url: str,
        *,
        queue: str | None = None,
        retention: timedelta = timedelta(days=30),
    ) -> None:
        if not timedelta(hours=1) <= retention <= timedelta(days=36500):
            raise ConfigurationError("The monitor's retention must be from an hour to 100 years.")
        self.store = MonitorStore(database_url)
        self._app, self._retention = app, retention
        default = Settings.model_fields["report_queue"].default
        self._queue = queue or app.conf.get("sagas_report_queue") or default
        self._pulse = Pulse(self.store)
        self._wanted = threading.Event()
        self._failures: dict[str, str] = {}
        self._busy_since: dict[str, float] = {}
        self._threads: list[Supervised] = []

    def fleet(self, actor: str, *, submission: str | None = None) -> Fleet:
        # Mounted pages may be deployed before the monitor that would bring the tables up to date.
        if not self.store.is_migrated:
            self.store.migrate()
        health = partial(self._pulse.health, own_problems=self.problems())
        return Fleet(self.store, actor, self._wanted.set, health, submission)

    def problems(self) -> list[str]:
        """Return what this process cannot do at the moment, and why."""
        return list(self._problems().values())

    def start(self) -> None:
        """Create or upgrade the tables, and begin work. Outages are waited out."""
        if self._threads:
            return
        self.store.migrate()
        self._pulse.beat({}, 0)
        consumer = ReportConsumer(self._app, self.store, self._queue, self._wanted.set)
        outbox = Outbox(self._app, self.store, self._queue)
        self._run("read reports", consumer.turn, consumer.close)
        self._run("send operations", partial(self._send, outbox), outbox.close)
        self._run("prune old history", self._prune)
        self._run("record its state", partial(self._beat, consumer))

    def stop(self) -> None:
        """Stop the monitor's threads in this process."""
        if self._threads:
            while self._threads:
                self._wanted.set()
                self._threads.pop().stop()
            self._failures.clear()
            # Without this, the pages take a little longer to notice.
            with suppress(sa.exc.SQLAlchemyError):
                self._pulse.beat({}, 0, running=False)
        self.store.database.close()

    def __enter__(self) -> "Monitor":
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _send(self, outbox: Outbox) -> float:
        self._wanted.clear()
        if not outbox.turn():
            self._wanted.wait(_PAUSE_SECONDS)
        return 0

    def _prune(self) -> float:
        before = self.store.now() - self._retention
        with self.store.writing() as connection:
            return _PRUNE_PAUSE_SECONDS if prune(connection, before) else _PRUNE_EVERY_SECONDS

    def _beat(self, consumer: ReportConsumer) -> float:
        self._pulse.beat(self._problems(), consumer.waiting)
        return BEAT_SECONDS

    def _problems(self) -> dict[str, str]:
        stuck = {
            job: f"The monitor has waited over {_STUCK_SECONDS} seconds to {job}."
            for job, since in self._busy_since.copy().items()
            if time.monotonic() - since > _STUCK_SECONDS
        }
        return stuck | self._failures

    def _run(
        self, job: str, turn: Callable[[], float], finish: Callable[[], None] = lambda: None
    ) -> None:
        thread = Supervised("monitor", partial(self._attempt, job, turn), finish)
        self._threads.append(thread)
        thread.start()

    def _attempt(self, job: str, turn: Callable[[], float]) -> float:
        """A job that fails is tried again for ever. It is logged once, and shown until it works."""
        self._busy_since[job] = time.monotonic()
        try:
            pause = turn()
        except Exception as error:
            if job not in self._failures:
                passwords.log_failure(logger, f"The monitor cannot {job}, and keeps trying.", error)
            self._failures[job] = f"The monitor cannot {job}: {passwords.cause(error)}"
            return _PAUSE_SECONDS
        finally:
            self._busy_since.pop(job, None)
        if self._failures.pop(job, None):
            logger.warning("The monitor can %s again.", job)
        return pause
