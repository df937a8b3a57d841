"""A running worker in a temporary folder, and the means to watch it."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from celery_sagas import Sagas
from celery_sagas.demo.app import app, outcomes, sagas, settings_for
from celery_sagas.demo.checkout import STALL_VARIABLE
from celery_sagas.demo.operator_client import Operator, Report
from celery_sagas.testing.waiting import wait_until
from celery_sagas.testing.workers import LocalWorker

T = TypeVar("T")


@dataclass
class Stage:
    sagas: Sagas
    operator: Operator
    worker: LocalWorker
    database: sa.Engine
    opened: float = field(default_factory=time.monotonic)

    def heading(self, text: str) -> None:
        print(f"\n{text}", flush=True)

    def say(self, who: str, text: str) -> None:
        print(f"{time.monotonic() - self.opened:6.1f} s  {who:<9} {text}", flush=True)

    def tell_outcome(self, subject: str) -> None:
        """Wait for what the worker commits about ``subject``, and say it."""
        query = sa.select(outcomes.c.text).where(outcomes.c.subject == subject)
        with self.database.connect() as connection:
            self.say("worker", self.wait(lambda: connection.scalar(query), f"news of {subject}"))

    def tell_task(self, name: str, order: str, run: int = 1) -> None:
        """Wait for the worker to log that run of a task, and say it."""
        line = re.compile(rf"Task {name}\({order}\) runs.*")
        runs = self.wait(lambda: line.findall(self.worker.logs())[run - 1 :], f"the task {name}")
        self.say("worker", runs[0])

    def replace_worker(self) -> None:
        self.worker.kill()
        del self.worker.env[STALL_VARIABLE]
        self.worker.start()

    def report(self, **fields: object) -> Report:
        return self.wait(lambda: self.operator.find(**fields), f"a report with {fields}")

    def wait(self, condition: Callable[[], T | None], what: str) -> T:
        return wait_until(condition, what, sagas=self.sagas, workers=[self.worker])


@contextmanager
def open_stage() -> Iterator[Stage]:
    # Celery's variables outrank its settings, and the demo must not reach the user's own broker.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="celery-sagas-")))
        settings = settings_for(folder)
        app.conf.update(settings)
        sagas.migrate()
        database = sa.create_engine(settings["sagas_database_url"], poolclass=sa.NullPool)
        outcomes.create(database)
        # Connecting creates the broker's tables, which two processes must not do at once.
        connection = stack.enter_context(app.connection_for_write())
        operator = Operator(connection, settings["sagas_report_queue"])
        worker = LocalWorker("celery_sagas.demo.app", settings=settings, pool="solo", cwd=folder)
        worker.env[STALL_VARIABLE] = "1"
        yield Stage(sagas, operator, stack.enter_context(worker), database)
