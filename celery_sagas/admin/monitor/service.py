"""The running monitor: a thread each to read reports, send operations and prune."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta

from celery import Celery

from celery_sagas.admin.console.web import passwords
from celery_sagas.admin.monitor.consumer import ReportConsumer
from celery_sagas.admin.monitor.fleet import Fleet
from celery_sagas.admin.monitor.outbox import Outbox
from celery_sagas.admin.monitor.pruning import prune
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.settings import Settings

logger = logging.getLogger("celery_sagas.monitor")

_PAUSE_SECONDS = 1.0
_PRUNE_EVERY_SECONDS = 3600
# Between batches, so that reports get their turn at the lock.
_PRUNE_PAUSE_SECONDS = 0.05
_STOP_SECONDS = 10


class Monitor:
    """`app` gives only the broker and its options. Use `with`, or `start()` and `stop()`."""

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
        self._stopping, self._wanted = threading.Event(), threading.Event()
        self._problems: dict[str, str] = {}
        self._threads: list[threading.Thread] = []

    def fleet(self, actor: str) -> Fleet:
        return Fleet(self.store, actor, self._wanted.set, self.problems())

    def problems(self) -> list[str]:
        """What this process cannot do at the moment, and why."""
        return list(self._problems.values())

    def start(self) -> None:
        """Create or upgrade the tables, and begin work. Outages are waited out."""
        self.store.migrate()
        self._stopping.clear()
        for job in (self._read, self._send, self._prune):
            thread = threading.Thread(target=job, name=f"monitor{job.__name__}", daemon=True)
            self._threads.append(thread)
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wanted.set()
        while self._threads:
            self._threads.pop().join(_STOP_SECONDS)
        self.store.database.close()

    def __enter__(self) -> "Monitor":
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _read(self) -> None:
        with closing(ReportConsumer(self._app, self.store, self._queue)) as consumer:
            while not self._stopping.is_set():
                self._attempt("read reports", consumer.turn)

    def _send(self) -> None:
        with closing(Outbox(self._app, self.store)) as outbox:
            while not self._stopping.is_set():
                self._attempt("send operations", outbox.turn)
                self._wanted.wait(_PAUSE_SECONDS)
                self._wanted.clear()

    def _prune(self) -> None:
        def batch() -> bool:
            with self.store.writing() as connection:
                return prune(connection, self.store.now() - self._retention)

        pause = 0.0
        while not self._stopping.wait(pause):
            finished = self._attempt("prune old history", batch) is False
            pause = _PRUNE_EVERY_SECONDS if finished else _PRUNE_PAUSE_SECONDS

    def _attempt(self, job: str, work: Callable[[], object]) -> object:
        """A job that fails is tried again for ever. It is logged once, and shown until it works."""
        try:
            result = work()
        except Exception as error:
            if job not in self._problems:
                passwords.log_failure(logger, f"The monitor cannot {job}, and keeps trying.", error)
            self._problems[job] = f"The monitor cannot {job}: {passwords.cause(error)}"
            self._stopping.wait(_PAUSE_SECONDS)
            return None
        if self._problems.pop(job, None):
            logger.warning("The monitor can %s again.", job)
        return result
