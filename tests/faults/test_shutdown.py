"""SIGTERM."""

import os
import signal
import threading

import pytest

from chaos.rig import run_worker
from tests.faults.app import Act


def run_and_list_threads(rig, *options):
    try:
        run_worker(rig, "leaving", *options)
    finally:
        names = sorted(thread.name for thread in threading.enumerate())
        (rig.folder / "threads").write_text(" ".join(names))


def start(lab, *options):
    worker = lab.process(f"{__name__}:run_and_list_threads", *options)
    lab.wait_for("fired", *lab.send(*lab.deposits(1)))
    return worker


def assert_left_cleanly(lab, worker):
    assert worker.wait() == 0
    assert (lab.rig.folder / "threads").read_text() == "MainThread"


@pytest.mark.parametrize(
    ("pool", "broker"),
    [("prefork", "redis"), ("prefork", "rabbitmq"), ("threads", "redis"), ("solo", "redis")],
    indirect=["broker"],
)
def test_sigterm_finishes_or_returns_work_in_flight_and_leaves_no_thread(lab, pool):
    worker = start(lab, f"--pool={pool}")
    lab.send(Act(item="in flight", saga="A", does="wait_for_release"), *lab.deposits(100))
    lab.wait_until(lambda: lab.traps.is_set("blocked"))

    os.kill(worker.pid, signal.SIGTERM)
    lab.wait_until(lambda: "Warm shutdown" in worker.log.read_text())
    lab.traps.set("release")

    assert_left_cleanly(lab, worker)
    assert "raised unexpected" not in worker.log.read_text()
    assert "in flight" in lab.items("handled")
    claimed = "SELECT seq FROM celery_sagas_messages WHERE token IS NOT NULL OR deaths > 0"
    assert lab.sql(claimed) == []
    lab.worker()
    lab.settle()


def test_sigterm_ends_a_worker_whose_database_is_down(lab):
    worker = start(lab)

    with lab.database_link.down():
        lab.send(*lab.deposits(20))
        os.kill(worker.pid, signal.SIGTERM)
        assert_left_cleanly(lab, worker)

    lab.worker()
    lab.settle()
