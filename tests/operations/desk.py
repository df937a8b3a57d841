"""An operator's view of an endpoint whose workers are down until `work()` is called."""

import json
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

from click.testing import CliRunner

from celery_sagas import cli
from celery_sagas.admin.operations import Operations
from celery_sagas.tasks import runs
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.worker.dispatcher import Dispatcher
from celery_sagas.worker.loop import Loop
from tests.operations.billing import InvoiceIssued
from tests.support.site import deployed

BILLING = "tests.operations.billing"
DUE = datetime(2131, 3, 4, 10, tzinfo=timezone.utc)
DAY = timedelta(days=1)
ALL = TimeoutFilter()


class Desk:
    def __init__(self, site):
        self.site, self.sagas = site, site.sagas
        self.ops = Operations(site.sagas, actor="ana")

    def work(self):
        dispatcher, pump = Dispatcher(self.sagas._parts.runtime), Loop(self.sagas._parts.runtime)
        while dispatcher.stage() | pump.step() or self.ops.status().backlog:
            pass

    def handle(self, *messages):
        self.sagas.send_many(messages)
        self.work()

    def start_task(self, key):
        """Take the lease on the task that a saga last called, as the worker that runs it would."""
        runtime, call = self.sagas._parts.runtime, self.sagas.calls.list(key=key)[-1]
        with runtime.connect() as store:
            [row] = store.calls.find(call.id)
        run = runs.Run({"job": row.job_id, "task_id": call.task_id}, call.task_id, call.id, "w1")
        assert runs.take(runtime, run, DAY).verdict == "leased"

    def issue(self, number="A-1", due=DUE, reminders=0):
        """Start an invoice, and give its first timeout."""
        self.handle(InvoiceIssued(number=number, due=due, reminders=reminders))
        return self.sagas.timeouts.list(key=number)[0]

    def set_clock(self, moment):
        self.sagas._parts.runtime.clock = lambda: moment

    def run(self, *args, code=0, input=None):
        """Run a command in this process."""
        result = CliRunner().invoke(cli.sagas, args, input, obj=self.sagas, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, *args, code=0):
        return json.loads(self.run(*args, "--json", code=code).stdout)


@contextmanager
def open_desk(url, module=BILLING, **settings):
    with deployed(module, url, "memory://", **settings) as site:
        yield Desk(site)
