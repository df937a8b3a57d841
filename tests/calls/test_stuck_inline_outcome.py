"""An inline call's outcome has no row while its handler runs, and that handler may never return."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from celery import signature

from celery_sagas import Message, Saga, TaskSucceeded, starts
from celery_sagas.api.ids import new_id
from celery_sagas.broker import inbox
from celery_sagas.engine import reports
from celery_sagas.worker import watchdog
from celery_sagas.worker.leases import Leases
from tests.support import wait_until
from tests.support.driven import Driven, migrated_database


class Begin(Message):
    key: str


def test_it_goes_to_the_failed_list_and_its_mate_is_handled(tmp_path, monkeypatch):
    class Caller(Saga, key="key"):
        key: str
        told: bool = False

        @starts
        def begin(self, message: Begin, ctx):
            ctx.call(signature("work"), on_success=self.worked, inline=True)

        def worked(self, outcome: TaskSucceeded[int], ctx):
            if self.key == "stuck":
                e.stopwatch.set_running(True)
                gate.wait()
            self.told = True

    def store(token):
        return inbox.accept_outcomes(e.runtime, ended, token)

    gate = threading.Event()
    monkeypatch.setattr(watchdog, "_LEAST_PATIENCE", 0.5)
    with migrated_database("postgresql", tmp_path) as url, ThreadPoolExecutor(1) as thread:
        e = Driven(url, Caller, handler_time_limit=0.5)
        other = Driven(url, Caller, endpoint=e.endpoint)
        e.runtime.clock = other.runtime.clock = None
        e.runtime.runs_inline = True
        e.stopwatch.set_running(False)
        with closing(e.sagas), closing(other.sagas):
            e.batch(Begin(key="stuck"), Begin(key="mate"))
            jobs, _ = Leases(e.runtime).take_inline(new_id(), "worker", 2)
            addresses = [job.meta.report_to for job in jobs]
            ended = [(each, reports.success(each, 1, "1").row) for each in addresses]
            try:
                outcomes = [row for _, row in ended]
                thread.submit(e.sagas._parts.loop.handle_unstored, outcomes, store, None)
                [entry] = wait_until(other.failed.list)
                wait_until(lambda: other.run() or other.state(Caller, "mate").told)
            finally:
                gate.set()
                thread.shutdown()
            assert "could not be interrupted" in entry.error
            assert [row.state for row in other.rows("tasks")] == ["done", "done"]
            assert not other.state(Caller, "stuck").told
