"""One piece of work, and a whole worker killed with SIGKILL at each step of its way.

The broker is RabbitMQ, which gives a dead worker's messages to the next one at once.
"""

import json
import uuid
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import kombu
import pytest

from celery_sagas.engine import crash
from celery_sagas.tasks import jobs, publishing
from chaos import app as bank
from chaos.ledger import Entry
from tests.faults.app import Book, CallOff, Trip

pytestmark = pytest.mark.parametrize("broker", ["rabbitmq"], indirect=True)

HANDLING = ("claimed", "before_commit", "committed")
STAGING = ("before_staging_commit", "staged")
PUBLISHING = ("outbox_claimed", "published")
RUNNING = ("leased", "ran")
RECEIVING = ("received", "stored", "before_acknowledge")
# A task's own process stores its outcome, so there is no message to acknowledge.
REPORTING = ("received", "stored")


def die_at_traps():
    def hook(point, rows):
        for row in rows:
            bank.RIG.traps.kill_worker_if(f"{point} {getattr(row, 'type', 'a run')}")

    crash.hook = hook
    # Only to save time: what a dead worker was publishing waits this long.
    publishing._LEASE = timedelta(seconds=1)
    # These deaths are not the task's fault.
    jobs.MOST_DEATHS = 100


class Gauntlet:
    def __init__(self, lab):
        self._lab = lab
        self._worker = self._start()
        self._traps = []

    def set(self, points, type_name):
        for point in points:
            self._traps.append(f"{point} {type_name}")
            self._lab.traps.set(self._traps[-1])

    def run(self):
        """Replace each worker that dies, until one has died at every trap."""
        deaths = 0

        def all_sprung():
            nonlocal deaths
            if self._worker.exit_code is not None:
                assert self._worker.exit_code == -9
                deaths += 1
                self._worker = self._start()
            assert [trap for trap in self._traps if self._lab.traps.is_set(trap)] == []
            return deaths == len(self._traps)

        self._lab.wait_until(all_sprung, "a worker to die at each point")

    def _start(self):
        # One child, or two could spring their traps in the same instant.
        return self._lab.worker("--concurrency=1", patch=f"{__name__}:die_at_traps")


def test_these_tests_cover_every_named_point(broker):
    assert {*HANDLING, *STAGING, *PUBLISHING, *RUNNING, *RECEIVING} == set(crash.POINTS)


def test_a_message_from_another_endpoint_and_its_timeout_commit_once(new_lab):
    lab = new_lab(sagas_eta_horizon=0.2)
    gauntlet = Gauntlet(lab)
    gauntlet.set(RECEIVING + HANDLING, "Deposit")
    gauntlet.set(STAGING + HANDLING, "Due")
    shop = {"sagas_endpoint": f"{lab.endpoint}shop", "task_default_queue": f"{lab.endpoint}other"}
    lab.worker(settings=shop)

    [deposit] = lab.deposits(1, term=0.5)
    lab.ledger.commit(Entry("sent", deposit.item))
    sender = replace(lab.rig, settings=shop).build()
    sender.send(deposit, to=lab.endpoint)
    gauntlet.run()
    sender.close()

    verdict = lab.settle()
    assert (verdict.messages, verdict.timeouts) == (1, 1)


def test_a_satellite_request_is_applied_once_and_reported_under_one_id(new_lab):
    reports = kombu.Queue(f"reports{uuid.uuid4().hex}")
    lab = new_lab(sagas_report_timeouts=True, sagas_report_queue=reports.name)
    gauntlet = Gauntlet(lab)
    lab.wait_for("handled", *lab.send(*lab.deposits(1, term=3600)))
    [timeout] = lab.sagas.timeouts.list()
    lab.wait_until(lambda: lab.count_unsent() == 0)
    gauntlet.set(RECEIVING + HANDLING, "SagaTimeoutManagement")
    gauntlet.set(PUBLISHING, "SagaTimeoutRescheduled")

    due = datetime(2100, 1, 1, tzinfo=timezone.utc)
    with lab.sagas.app.connection_for_write() as connection:
        connection.Producer().publish(
            b"", routing_key=f"{lab.endpoint}.SagaTimeouts", headers=reschedule(timeout, due)
        )
    gauntlet.run()

    lab.wait_until(lambda: lab.count("messages") + lab.count_unsent() == 0)
    [moved] = lab.sagas.timeouts.list()
    assert (moved.version, moved.due_at) == (2, due)
    history = [change.event for change in lab.sagas.timeouts.history(timeout.id)]
    assert history == ["requested", "rescheduled"]
    with lab.sagas.app.connection_for_read() as connection:
        received = list(iter(reports(connection).get, None))
    ids = {each.headers["NServiceBus.MessageId"]: json.loads(each.body) for each in received}
    assert len(received) > len(ids)
    assert sorted(report["Version"] for report in ids.values()) == [1, 2]


def reschedule(timeout, due):
    fields = {
        "OperationId": str(uuid.uuid4()),
        "SagaType": timeout.saga_type,
        "SagaId": timeout.saga_id,
        "TimeoutId": timeout.id,
        "ExpectedVersion": timeout.version,
        "Change": "Reschedule",
        "DueTime": due.isoformat(),
    }
    return {f"NServiceBus.SagaTimeoutManagement.{name}": value for name, value in fields.items()}


def test_a_called_task_runs_under_one_id_and_its_outcome_commits_once(new_lab):
    lab = new_lab(sagas_call_lease=1)
    gauntlet = Gauntlet(lab)
    gauntlet.set(PUBLISHING, "faults.reserve")
    gauntlet.set(RUNNING, "a run")
    gauntlet.set(REPORTING + HANDLING, "TaskSucceeded")

    lab.send(Book(item="book", saga="trip"))
    gauntlet.run()

    lab.settle()
    assert lab.items("handled") == ["book", "trip-reserved"]


def test_an_inline_task_whose_outcome_was_not_committed_runs_again_under_its_id(new_lab):
    lab = new_lab(sagas_call_lease=1)
    gauntlet = Gauntlet(lab)
    gauntlet.set(["before_commit"], "TaskSucceeded")

    lab.send(Book(item="book", saga="trip", inline=True))
    gauntlet.run()

    lab.settle()
    assert lab.items("handled") == ["book", "trip-reserved"]
    # An ordinary call's outcome is stored before it is handled, so its task would run once.
    assert len(lab.items("ran")) >= 2


def test_an_undo_runs_under_one_id_and_the_abort_ends_once(new_lab):
    lab = new_lab(sagas_call_lease=1)
    gauntlet = Gauntlet(lab)
    lab.send(Book(item="book", saga="trip"))
    lab.wait_for("handled", "trip-reserved")
    gauntlet.set(PUBLISHING, "faults.release")
    gauntlet.set(REPORTING + HANDLING, "TaskSucceeded")

    lab.send(CallOff(item="call off", saga="trip"))
    gauntlet.run()

    lab.settle()
    assert lab.items("handled") == ["book", "trip-reserved", "call off", "trip-called-off"]
    assert lab.sagas.state(Trip, "trip") is None
