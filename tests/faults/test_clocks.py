"""The database's clock decides, whatever the clocks of the processes say."""

import time
from datetime import datetime, timezone

import pytest
import time_machine
from celery.signals import task_received

from chaos import app as bank
from chaos.app import Issued
from chaos.ledger import Entry
from tests.faults.app import Act

TEN_MINUTES = 600


def count_wake_up(**_):
    bank.RIG.ledger.commit(Entry("woken", "worker"))


def shift_clock(seconds):
    time_machine.travel(datetime.fromtimestamp(time.time() + seconds, timezone.utc)).start()
    task_received.connect(count_wake_up)


def fast():
    shift_clock(TEN_MINUTES)


def slow():
    shift_clock(-TEN_MINUTES)


def send_with_delay(rig):
    sagas = rig.build()
    now = rig.ledger.now()
    rig.ledger.commit(Entry("sent", "A", due=now + 1, note=str(time.time())))
    due = datetime.fromtimestamp(now + 2.5, timezone.utc)
    sagas.send(Issued(item="A", saga="A", due=due), delay=1)


@pytest.mark.parametrize(("worker", "web"), [("fast", "slow"), ("slow", "fast")])
def test_clocks_ten_minutes_out_make_nothing_early_or_late_and_no_busy_loop(lab, worker, web):
    lab.worker(patch=f"{__name__}:{worker}")
    lab.wait_for("handled", *lab.send(Act(item="ready", saga="B", does="nothing")))

    assert lab.process(f"{__name__}:send_with_delay", patch=f"{__name__}:{web}").wait() == 0

    lab.settle()
    sent, handled = (lab.ledger.read(event)[1] for event in ("sent", "handled"))
    assert abs(float(sent.note) - sent.at) > TEN_MINUTES / 2
    assert handled.at >= sent.due
    # Three things were due. A worker that spins is woken hundreds of times a second.
    assert 0 < len(lab.items("woken")) < 40
