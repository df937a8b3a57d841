"""Leases on real workers, brokers and databases."""

import os
import subprocess
import sys
import uuid
from contextlib import contextmanager

import pytest
from celery import chain, chord

from tests.calls.app import Run, Runner, runs
from tests.support.servers import fresh_database, server_url
from tests.support.site import ROOT, deployed

pytestmark = pytest.mark.slow

LEASE = 2
EMBEDDED = """
from celery.contrib.testing.worker import start_worker
from tests.support.app import app

with start_worker(app, pool="threads", concurrency=3, perform_ping_check=False):
    input()
"""


@contextmanager
def site_on(stack_name, folder, **settings):
    database, broker = stack_name.split("-")
    settings |= {
        "folder": str(folder),
        "sagas_call_lease": LEASE,
        "worker_enable_remote_control": True,
    }
    with (
        fresh_database(database, folder) as url,
        deployed("tests.calls.app", url, server_url(broker), **settings) as site,
    ):
        site.folder = folder
        yield site


@pytest.fixture(scope="module", params=["postgresql-redis", "mysql-rabbitmq"])
def site(request, tmp_path_factory):
    settings = {"result_backend": server_url("redis")}
    settings["sagas_limits"] = {"two": {"concurrency": 2}, "one": {"concurrency": 1, "rate": 2}}
    settings["sagas_limits"]["slow"] = {"rate": "30/m"}
    with site_on(request.param, tmp_path_factory.mktemp("runs"), **settings) as site:
        site.worker(pool="prefork", concurrency=4)
        yield site


class Job:
    def __init__(self, site):
        self.site, self.key = site, uuid.uuid4().hex

    def work(self, label, **options):
        return self.site.app.signature("work", kwargs={"label": f"{self.key}-{label}", **options})

    def start(self, *tasks, **options):
        self.count = len(tasks)
        self.site.sagas.send(Run(key=self.key, tasks=list(tasks), options=options))
        return self

    def told(self):
        def all_told():
            state = self.site.sagas.state(Runner, self.key)
            return state and len(state.told) >= self.count and state.told

        return self.site.wait_until(all_told, "the outcomes")

    def runs(self, *labels):
        return [len(runs(self.site.folder, f"{self.key}-{each}")) for each in labels]


@pytest.fixture
def job(site):
    return Job(site)


def test_a_task_whose_process_is_killed_runs_again_under_its_id_up_to_three_times(job):
    told = job.start(job.work("once", dies=1), job.work("always", dies=9)).told()
    assert ["once"] in told and any("died 3 times" in each for each in told)
    assert job.runs("once", "always") == [2, 3]
    assert len({each["id"] for each in runs(job.site.folder, f"{job.key}-once")}) == 1


def test_of_a_chain_or_chord_only_the_lost_task_runs_again(job):
    steps = chain(job.work("a"), job.work("b", dies=1), job.work("c"))
    joined = chord([job.work("d", seconds=1), job.work("e", dies=1)], job.work("f"))
    told = job.start(steps, joined).told()
    assert {str(each) for each in told} == {"[[['a'], 'b'], 'c']", "[[['d'], ['e']], 'f']"}
    assert job.runs(*"abcdef") == [1, 2, 1, 1, 2, 1]


def test_a_slow_queued_delayed_or_retrying_task_runs_once(job):
    slow = [job.work(f"slow{n}", seconds=2.5 * LEASE) for n in range(4)]
    retrying = job.work("retrying", retries=1, seconds=2 * LEASE)
    job.start(
        retrying, *slow, job.work("queued"), job.work("delayed").set(countdown=2 * LEASE)
    ).told()
    labels = [f"slow{n}" for n in range(4)]
    assert job.runs(*labels, "queued", "delayed", "retrying") == [1] * 6 + [2]


def test_a_revoked_expired_or_unregistered_task_fails_and_says_so(job):
    job.site.app.control.revoke(job.key, reply=True, limit=1, timeout=120)
    tasks = job.work("a").set(task_id=job.key), job.work("b").set(expires=0.001)
    told = " ".join(job.start(*tasks, job.site.app.signature("no such task")).told())
    assert all(
        each in told for each in ("was revoked", "expired", "no such task is not registered")
    )
    assert job.runs("a", "b") == [0, 0]


def test_a_terminated_task_is_retried_under_an_id_that_workers_have_not_revoked(job):
    job.start(job.work("hung", stuck=1), on_failure=None)
    job.site.wait_until(lambda: job.runs("hung") == [1])
    [call] = job.site.sagas.calls.list(key=job.key)
    job.site.app.control.revoke(call.id, terminate=True)
    job.site.wait_until(lambda: job.site.sagas.calls.list(key=job.key)[0].status == "failed")
    job.site.sagas.failed.retry(call.id)
    job.site.wait_until(lambda: job.runs("hung") == [2])


def test_a_limit_holds_across_processes(job):
    spans = job.start(*[job.site.app.signature("timed", [0.1])] * 12, limit="two").told()
    assert max(sum(a <= began < b for a, b in spans) for began, _ in spans) == 2


def test_a_back_off_spends_none_of_celerys_retries(job):
    refused = job.site.app.signature("refused", [f"{job.key}-refused", 0.7])
    assert job.start(refused, limit="one").told() == [0]
    times = [each["at"] for each in runs(job.site.folder, f"{job.key}-refused")]
    assert len(times) == 3 and min(times[1] - times[0], times[2] - times[1]) >= 0.7


def test_a_retry_that_is_far_off_gives_up_its_place(job):
    tasks = job.work("retrying", retries=1, seconds=2), job.work("other")
    assert job.start(*tasks, limit="one").told() == [["other"], ["retrying"]]
    assert job.runs("retrying", "other") == [2, 1]


@pytest.mark.parametrize(("countdown", "is_chain"), [(1, False), (0, False), (0, True)])
def test_a_retry_that_waits_for_its_limit_keeps_its_options(job, countdown, is_chain):
    """A distant retry gives up its place, and the rate sends an immediate one back to wait."""
    task = job.site.app.signature("adjusts", kwargs={"countdown": countdown})
    target = chain(job.work("first"), task) if is_chain else task
    assert job.start(target, limit="slow").told() == [[77, 66, "2", True, 3]]


def test_a_killed_workers_tasks_run_again_also_those_that_it_had_only_fetched(tmp_path):
    with site_on("sqlite-redis", tmp_path) as site:
        site.worker(pool="solo", queues=[site.endpoint])
        options = {"pool": "threads", "concurrency": 1, "queues": [f"{site.endpoint}.tasks"]}
        doomed, job = site.worker(**options), Job(site)
        job.start(job.work("running", stuck=1), job.work("fetched"))
        held = "SELECT id FROM celery_sagas_tasks WHERE held_until IS NOT NULL"
        site.wait_until(lambda: len(site.sql(held)) == 2 and job.runs("running") == [1])
        doomed.process.kill()
        site.worker(**options)
        assert sorted(job.told()) == [["fetched"], ["running"]]
        assert job.runs("running", "fetched") == [2, 1]


@pytest.mark.parametrize("stack_name", ["postgresql-rabbitmq", "sqlite-redis"])
def test_a_purged_task_is_listed_as_lost_and_runs_once_a_worker_takes_leases(stack_name, tmp_path):
    with site_on(stack_name, tmp_path) as site:
        site.worker(pool="solo", queues=[site.endpoint])
        job = Job(site)
        job.start(job.work("called"))
        site.sagas.enqueue(job.work("enqueued"))
        queued = "SELECT id FROM celery_sagas_tasks WHERE state = 'queued'"
        site.wait_until(lambda: len(site.sql(queued)) == 2)
        with site.app.connection_for_write() as connection:
            assert connection.default_channel.queue_purge(f"{site.endpoint}.tasks") == 2
        site.wait_until(lambda: len(site.sagas.calls.list(status="lost")) == 2)
        status = site.cli("status", "--max-age", "1s")
        assert status.returncode and "no longer has 2 of its tasks" in status.stdout + status.stderr

        site.worker(pool="solo", queues=[f"{site.endpoint}.tasks"])
        assert job.told() == [["called"]]
        site.wait_until(lambda: not site.sagas.calls.list())
        assert job.runs("called", "enqueued") == [1, 1]


def test_a_task_that_blocks_a_green_pool_keeps_its_lease(tmp_path):
    with site_on("mysql-redis", tmp_path) as site:
        site.worker(pool="solo", queues=[site.endpoint])
        site.worker(pool="gevent", queues=[f"{site.endpoint}.tasks"])
        job = Job(site)
        job.start(site.app.signature("blocks", [3 * LEASE])).told()
        assert site.sql("SELECT deaths FROM celery_sagas_tasks") == [(0,)]


def test_a_worker_inside_the_process_renews_its_leases(tmp_path):
    with site_on("postgresql-redis", tmp_path) as site:
        options = {"cwd": ROOT, "env": os.environ | site.env(), "stdin": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", EMBEDDED], **options) as process:
            try:
                job = Job(site)
                assert job.start(job.work("slow", seconds=3 * LEASE)).told() == [["slow"]]
            finally:
                process.kill()
        assert job.runs("slow") == [1]


def test_an_ordinary_task_pays_no_query(tmp_path):
    with site_on("postgresql-redis", tmp_path, result_backend=server_url("redis")) as site:
        site.worker(pool="prefork", concurrency=1, queues=[f"{site.endpoint}.tasks"])
        first, second = (site.app.send_task("connections").get(60) for _ in range(2))
        job = Job(site)
        site.worker(pool="solo", queues=[site.endpoint])
        [called] = job.start(site.app.signature("connections")).told()
        assert first == second < called
