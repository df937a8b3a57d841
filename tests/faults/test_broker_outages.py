"""A broker that is down, silent or forgetful."""

import signal
import threading

import pytest
from kombu.transport.redis import Channel
from redis import exceptions
from sqlalchemy.orm import Session

from celery_sagas.engine import crash
from chaos import app as bank
from chaos.app import Deposit
from chaos.ledger import Entry
from tests.faults.app import Act
from tests.faults.lab import on_each_broker


def serve_requests(rig):
    sagas = rig.build()
    for item in "first", "second", "third":
        with Session(rig.ledger.engine) as session, session.begin():
            sagas.send(Deposit(item=item, saga="A", term=0), session=session)
            rig.ledger.write(session, Entry("sent", item))
    rig.traps.set("answered")
    signal.pause()


@on_each_broker
@pytest.mark.parametrize("outage", ["down", "stalled"])
def test_a_request_does_not_wait_for_the_broker_and_its_message_outlives_the_process(lab, outage):
    with getattr(lab.broker_link, outage)():
        web = lab.process(f"{__name__}:serve_requests")
        lab.wait_until(lambda: lab.traps.is_set("answered"))
        web.kill()
        lab.broker_link.cut()

    lab.worker()
    assert lab.settle().messages == 3


def note_when_publishing_ends():
    crash.hook = lambda point, rows: bank.RIG.traps.set(point)


@on_each_broker
def test_a_task_that_the_broker_takes_but_never_confirms_is_sent_again_and_runs_once(new_lab):
    def queued():
        with lab.sagas.app.connection_for_write() as connection:
            return connection.default_channel.queue_declare(tasks, passive=True).message_count

    # The dispatcher is kept out, so that the one connection that is open does the publishing.
    lab = new_lab(sagas_poll_interval=3600)
    tasks = f"{lab.endpoint}.tasks"
    patch = f"{__name__}:note_when_publishing_ends"
    lab.worker("--concurrency=1", f"--exclude-queues={tasks}", patch=patch)
    lab.send(Act(item="connect", saga="A", does="send_mail"))
    lab.wait_until(lambda: lab.traps.springs("published"))
    lab.send(Act(item="unconfirmed", saga="A", does="wait_then_send_mail"))
    lab.wait_until(lambda: lab.traps.is_set("blocked"))

    with lab.broker_link.stalled(replies_only=True):
        lab.traps.set("release")
        lab.wait_until(lambda: queued() == 2, "the broker to take the task")
        lab.wait_until(lambda: lab.traps.is_set("published"), "the publisher to give up")
        assert lab.count_unsent() == 1

    polling = lab.rig.settings | {"sagas_poll_interval": 0.25}
    lab.worker(f"--exclude-queues={tasks}", settings=polling)
    lab.wait_until(lambda: queued() >= 3, "the task to be sent again")
    lab.send(Act(item="last", saga="A", does="send_mail"))
    lab.worker("--concurrency=1", f"--queues={tasks}")
    lab.wait_for("handled", "last")
    assert lab.settle().tasks == len(lab.items("ran")) == 3


def test_a_timeout_commits_once_past_redis_visibility_timeout_and_two_restarts(new_lab):
    # The wake-up is held for longer than Redis allows, so each new worker is given it again.
    lab = new_lab(broker_transport_options={"visibility_timeout": 1}, sagas_eta_horizon=60)
    worker = lab.worker()
    lab.wait_for("handled", *lab.send(*lab.deposits(20, term=5)))
    started = lab.ledger.now()

    for restart_at in started + 1.5, started + 3:
        lab.wait_for_clock(restart_at)
        worker.kill()
        worker = lab.worker()

    assert lab.settle().timeouts == 20


def fail_to_close_once():
    """Redis is out of reach for Celery's first try at closing, and back for its second."""
    close = Channel.close

    def close_or_fail(channel):
        is_celerys = threading.current_thread() is threading.main_thread()
        if is_celerys and bank.RIG.traps.springs("closing"):
            raise exceptions.ConnectionError("Not back yet.")
        close(channel)

    Channel.close = close_or_fail


def test_a_worker_that_holds_wake_ups_survives_losing_redis(new_lab):
    lab = new_lab(sagas_eta_horizon=3600)
    lab.worker(patch=f"{__name__}:fail_to_close_once")
    lab.wait_for("fired", lab.send(*lab.deposits(1, term=1800), *lab.deposits(1, term=0.5))[1])

    lab.traps.set("closing")
    lab.broker_link.cut()
    lab.traps.wait("closing")

    lab.wait_for("fired", *lab.send(*lab.deposits(1)))
