"""Chains, groups and chords, run by a real worker."""

import pytest
from celery import chain, chord, group

from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed
from tests.tasks.conftest import Driver
from tests.tasks.work import Journal


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canvas")
    with (
        fresh_database("postgresql") as database_url,
        deployed(
            "tests.tasks.app",
            database_url,
            server_url("rabbitmq"),
            journal=str(folder),
            result_backend=server_url("redis"),
            result_expires=600,
            # Nobody listens to these events, which must not count against their task.
            task_send_sent_event=True,
        ) as site,
    ):
        site.journal = Journal(folder)
        site.worker()
        yield site


@pytest.fixture
def job(site):
    return Driver(site)


def test_the_returned_id_finds_a_chains_result(site):
    add = site.app.tasks["add"]
    task_id = site.sagas.enqueue(chain(add.s(1, 2), add.s(10), add.s(100)))
    assert site.app.AsyncResult(task_id).get(timeout=60) == 113


def test_each_task_of_a_group_runs_once(site, job):
    site.sagas.enqueue(group(job.work(name) for name in "abc"))
    site.wait_until(lambda: len(job.ran()) == 3)
    site.wait_until(
        lambda: not site.sql("select 1 from celery_sagas_tasks WHERE available_at IS NOT NULL")
    )
    assert sorted(job.ran()) == ["a", "b", "c"]


def test_a_chord_inside_a_chain_runs(site, job):
    add = site.app.tasks["add"]
    task_id = site.sagas.enqueue(add.s(1, 2) | group(add.s(10), add.s(20)) | job.work("total"))

    run = job.wait_for_run("total")
    assert (run["given"], run["id"]) == ([[13, 23]], task_id)


def test_a_called_chord_reports_its_body_or_one_failure(site, job):
    add = site.app.tasks["add"]
    job.call(chord([add.s(1, 2), add.s(3, 4)], job.work("sum", result=10)), on_success="counted")
    assert job.wait_for("results") == [10]
    assert job.wait_for_run("sum")["given"] == [[3, 7]]

    header = [job.work(name, fails_until="never") for name in "ab"]
    job.call(chord(header, job.work("body")), on_failure="failed")
    job.wait_for("failures")
    site.wait_until(lambda: len(job.ran()) == 3)
    job.call(add.s(0, 0), on_success="counted")
    job.wait_for("results", 2)
    assert len(job.state().failures) == 1


def test_a_scheduled_task_runs_when_it_is_due(site, job):
    task_id = site.sagas.schedule(job.work("remind"), delay=0.3)
    assert job.wait_for_run("remind")["id"] == task_id


def test_a_scheduled_key_that_is_moved_to_now_runs_once(site, job):
    site.sagas.schedule(job.work("old"), delay=86_400, key=job.key)
    site.sagas.schedule(job.work("new"), delay=0, key=job.key)

    job.wait_for_run("new")
    assert site.sagas.unschedule(job.key) is False
    assert job.ran() == ["new"]
