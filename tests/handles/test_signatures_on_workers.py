"""A workflow's signature with a real worker, a result backend and ``celery beat``."""

import os
import subprocess
import sys
import uuid

import pytest
from celery import chord

from celery_sagas import InvalidArgument, WorkflowFailed
from tests.handles.shipping import Go, ship, tick, weigh
from tests.support.servers import fresh_database, server_url
from tests.support.site import APP, ROOT, deployed
from tests.tasks.test_canvas_parity import as_current
from tests.tasks.work import Journal

LEASE = 1


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The generated canvases run on PostgreSQL and Redis."""
    folder = tmp_path_factory.mktemp("shipping")
    settings = {"result_backend": server_url("redis"), "result_expires": 600}
    settings |= {"journal": str(folder), "sagas_call_lease": LEASE}
    settings |= {"sagas_limits": {"scales": {"concurrency": 1}}}
    with (
        fresh_database("mysql") as url,
        deployed("tests.handles.shipping", url, server_url("rabbitmq"), **settings) as site,
        as_current(site.app),
    ):
        site.journal, site.node = Journal(folder), site.worker(pool="solo")
        yield site
        site.sagas._host.retire()


@pytest.fixture
def order():
    return uuid.uuid4().hex


def task(site, name, label):
    return site.app.signature(f"shipping.{name}", kwargs={"label": label})


def values(site, label):
    return [each["value"] for each in site.journal.entries(label)]


def wait_for_start(site, order):
    site.wait_until(lambda: site.sagas.state(ship, order), "the run to start")


def drain(site):
    """The one pool slot is free, and all that was due has been through it."""
    due = "select 1 from celery_sagas_tasks where state in ('publishing', 'running')"
    assert tick.s("drained").delay().get(timeout=60) == "drained"
    site.wait_until(lambda: not site.sql(due), "the due tasks to end")


def test_the_result_backend_agrees_with_the_handle_through_a_failure(site, order, tmp_path):
    handle = ship.delay(order)
    handle.send(Go(order=order, needs=str(tmp_path / "van")))
    with pytest.raises(WorkflowFailed, match="broken down"):
        site.app.AsyncResult(handle.id).get(timeout=60)
    (tmp_path / "van").touch()
    site.sagas.failed.retry(*(e.id for e in site.sagas.failed.list() if e.key == order))
    site.wait_until(lambda: site.app.AsyncResult(handle.id).successful(), "the later success")
    assert site.app.AsyncResult(handle.id).result == handle.get() == f"shipped {order}"


def test_erase_takes_the_result_out_of_the_result_backend(site, order):
    handle = ship.delay(order)
    handle.send(Go(order=order))
    assert site.app.AsyncResult(handle.id).get(timeout=60) == f"shipped {order}"

    site.sagas.instances.erase(ship, order)

    backend = site.app.backend

    def stored():
        return backend.get_task_meta(handle.id, cache=False)

    site.wait_until(lambda: stored()["status"] == "FAILURE", "the result to be replaced")
    assert "erased" in str(stored()["result"])
    assert b"shipped" not in backend.get(backend.get_key_for_task(handle.id))


def test_a_failure_stops_the_chain_and_calls_back_once(site, order, tmp_path):
    chain = ship.s(order).on_error(task(site, "alarm", order)) | task(site, "note", order)
    result = chain.delay()
    site.sagas.send(Go(order=order, needs=str(tmp_path / "van")))
    site.wait_until(lambda: values(site, order), "the error callback")
    (tmp_path / "van").touch()
    site.sagas.failed.retry(*(e.id for e in site.sagas.failed.list() if e.key == order))
    site.wait_until(lambda: site.app.AsyncResult(result.parent.id).successful(), "the success")
    drain(site)
    [error] = values(site, order)
    assert "broken down" in error and result.failed()


def test_a_bad_argument_fails_the_task_that_was_sent_by_name(site):
    with pytest.raises(InvalidArgument, match='no argument "odrer"'):
        site.app.send_task("tests.handles.shipping.ship", kwargs={"odrer": 1}).get(timeout=60)


def test_a_redelivered_message_starts_and_continues_nothing(site, order):
    message = ship.s(order).set(task_id=order, link=task(site, "note", order))
    message.delay(), message.delay()
    drain(site)
    ship.handle(id=order).send(Go(order=order))
    site.wait_until(lambda: values(site, order), "the link")
    message.delay()
    drain(site)
    assert values(site, order) == [f"shipped {order}"]
    assert ship.handle(order).status == "completed"


def test_a_waiting_workflow_is_not_lost_and_its_lost_continuation_is_sent_again(site, order):
    orders = [f"{order}-{n}" for n in range(3)]
    site.sagas.enqueue(chord([ship.s(e) for e in orders[:2]], task(site, "note", f"{order}:a")))
    (ship.s(orders[2]) | task(site, "note", f"{order}:b")).delay()
    for each in orders:
        wait_for_start(site, each)
    idle = "select copies from celery_sagas_tasks where state = 'queued' and queue is null "
    assert site.wait_until(lambda: site.sql(idle + "and kind = 'task'"), "the search") == [(0,)]

    # This process ends the runs and publishes their continuations, and the broker loses those.
    site.node.kill()
    loop, deferred = site.sagas._parts.loop, "select 1 from celery_sagas_tasks where "
    site.sagas.send_many([Go(order=each) for each in orders])
    unpublished = deferred + "state in ('deferred', 'publishing')"
    site.wait_until(lambda: (loop.work(True), not site.sql(unpublished))[1], "the runs to end")
    with site.app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge(site.endpoint) >= len(orders)
    site.node.process.start()

    site.wait_until(lambda: len(values(site, order)) == 2, "what follows")
    assert values(site, f"{order}:a") == [[f"shipped {each}" for each in orders[:2]]]
    assert values(site, f"{order}:b") == [f"shipped {orders[2]}"]


def test_a_signature_that_holds_the_only_place_lends_it_to_its_workflow(site, order):
    site.sagas.enqueue(weigh.s(order), limit="scales")
    site.sagas.enqueue(weigh.s(order) | task(site, "note", order), limit="scales")
    site.wait_until(lambda: values(site, order) == ["weighed"] * 3, "both workflows")


def test_a_chain_goes_on_after_the_broker_has_refused_its_next_task(site, order):
    chain = tick.s("on") | task(site, "note", f"{order}:refused")
    assert chain.delay().get(timeout=60) == "on"
    assert values(site, order) == ["on"]


def test_beat_starts_a_workflow_by_the_name_that_its_task_had(site, order, tmp_path):
    entry = {"task": "tests.handles.shipping.ship", "schedule": 0.2, "args": [order]}
    command = [sys.executable, "-m", "celery", "-A", APP, "beat", "-s", str(tmp_path / "beat")]
    env = os.environ | site.env(beat_schedule={"ship": entry})
    with subprocess.Popen(command, env=env, cwd=ROOT, stdout=subprocess.DEVNULL) as beat:
        try:
            wait_for_start(site, order)
        finally:
            beat.kill()
    assert ship.handle(order).status == "live"
