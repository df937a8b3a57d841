"""SIGSTOP inside a transaction, and handlers so slow that they look frozen."""

import signal

import pytest

from celery_sagas.store.messages import Messages
from celery_sagas.tasks.statements import TaskRows
from chaos import app as bank
from tests.faults.app import Act
from tests.faults.lab import on_each_database


def freeze_after_claiming():
    for part, trap in (Messages, "claiming messages"), (TaskRows, "claiming the outbox"):

        def claim(*arguments, claim=part.claim, trap=trap):
            if rows := claim(*arguments):
                bank.RIG.traps.freeze_worker_if(trap)
            return rows

        part.claim = claim


@pytest.mark.parametrize(
    ("database", "trap"),
    [
        ("postgresql", "freeze-worker"),
        ("mariadb", "freeze-worker"),
        ("mariadb", "claiming messages"),
        ("postgresql", "claiming the outbox"),
    ],
    indirect=["database"],
)
def test_a_frozen_worker_lets_go_of_its_locks_and_commits_nothing_when_it_thaws(new_lab, trap):
    lab = new_lab(sagas_idle_timeout=2)
    lab.traps.set(trap)
    frozen = lab.worker(patch=f"{__name__}:freeze_after_claiming")
    lab.send(Act(item="mail", saga="B", does="send_mail"), *lab.deposits(20, saga="A"))
    lab.wait_until(lambda: frozen.is_frozen)

    other = lab.worker()
    lab.settle()
    other.kill()
    frozen.signal_group(signal.SIGCONT)

    lab.send(*lab.deposits(20, saga="A"))
    lab.settle()


def test_a_freeze_past_the_idle_limit_spends_no_retry(new_lab):
    lab = new_lab(sagas_idle_timeout=1)
    lab.traps.set("freeze-worker")
    frozen = lab.worker("--concurrency=1")
    lab.send(Act(item="frozen", saga="A", does="note_connection"))
    lab.wait_until(lambda: frozen.is_frozen)

    lab.wait_for_clock(lab.ledger.now() + 1.5)
    frozen.signal_group(signal.SIGCONT)

    lab.settle()


@on_each_database
def test_a_handler_that_always_outlasts_the_idle_limit_is_parked_with_advice(new_lab):
    lab = new_lab(sagas_idle_timeout=1)
    lab.sagas.send(Act(item="slow", saga="A", does="outlast_idle_limit"))
    lab.worker("--concurrency=1")

    [entry] = lab.wait_until(lab.sagas.failed.list)

    assert "sagas_idle_timeout" in entry.error
    assert lab.items("handled") == []
