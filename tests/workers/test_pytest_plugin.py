"""The plugin as a user's suite meets it, and the workers as pytest-celery's own fixtures do."""

import subprocess
import sys
from datetime import timedelta

import pytest

from celery_sagas.testing.waiting import WaitTimeout, wait_until
from celery_sagas.testing.workers import LocalWorker, WorkerExited
from tests.workers.billing import Broken, Invoice, Issued, noted
from tests.workers.sites import from_now


def test_loading_the_plugin_imports_nothing_that_pytest_has_not():
    script = (
        "import pytest, sys; before = set(sys.modules)\n"
        "import celery_sagas.testing.pytest_plugin\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "celery_sagas",
        "celery_sagas.contrib",
        "celery_sagas.contrib._autogenerate",
        "celery_sagas.testing",
        "celery_sagas.testing.pytest_plugin",
    ]


def test_the_harness_fixture_runs_a_saga(saga_harness):
    harness = saga_harness(Invoice)

    harness.send(Issued(number="A-1", due=harness.now + timedelta(days=30)))

    assert harness.state(Invoice, "A-1").number == "A-1"


def test_a_failed_test_shows_its_workers_log_and_ends_the_worker(pytester, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "no-such-transport://")
    pytester.makepyfile(
        proj="""
        from celery import Celery
        app = Celery("proj")
        app.config_from_object({"CELERY_TASK_DEFAULT_QUEUE": "own"}, namespace="CELERY")
        """,
        test_user="""
        workers = []

        def test_waits_in_vain(saga_worker, saga_wait):
            settings = {"broker_url": "memory://", "task_default_queue": "overridden"}
            workers.append(saga_worker("proj", settings=settings, pool="solo"))
            saga_wait(lambda: 1 > 2, timeout=0.1)

        def test_afterwards():
            assert not workers[0].running
        """,
    )

    result = pytester.runpytest_subprocess("-p", "no:celery")

    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        [
            "*Waited 0.1 s for saga_wait(lambda: 1 > 2*",
            "*It last returned False.",
            "*The log of <worker-*, running> ends:",
            "*- Log of <worker-*",
            "*.> overridden*",
        ]
    )


def test_a_worker_that_cannot_start_says_why_at_once():
    with pytest.raises(WorkerExited, match="no_such_app was not found"), LocalWorker("no_such_app"):
        pass


def test_a_wait_outlasts_failed_assertions_and_returns_the_value():
    answers = iter([1, 2, 3])

    def third():
        answer = next(answers)
        assert answer == 3
        return answer

    assert wait_until(third, interval=0) == 3


class TestUnderPytestCelery:
    @pytest.fixture
    def site(self, billing):
        return billing("redis", "sqlite", sagas_shorten={"Check": 0.1})

    @pytest.fixture
    def celery_broker(self, site):
        from celery_sagas.testing.nodes import BrokerNode

        return BrokerNode(site.broker_url)

    @pytest.fixture
    def celery_backend_cluster(self):
        return None

    @pytest.fixture
    def celery_worker(self, site):
        return site.worker(wait=False)

    def test_its_setup_runs_kills_and_restarts_a_local_worker(self, celery_setup, site, saga_wait):
        worker = celery_setup.worker
        assert celery_setup.ready()
        assert celery_setup.app.conf.broker_url == site.broker_url
        worker.assert_log_exists("sagas_shorten")
        worker.assert_log_does_not_exist("Traceback", timeout=0)

        worker.kill()
        site.sagas.send(Issued(number="A-1", due=from_now(days=30)))
        site.sagas.send(Broken(text="purpose", hopeless=True))
        worker.restart()

        saga_wait(lambda: noted(site, "overdue", "A-1") and site.sagas.failed.list())
        with pytest.raises(WaitTimeout, match=r"(?s)broke on purpose.*No timeout.*The log of"):
            saga_wait(lambda: None, timeout=0, sagas=site.sagas)
