"""A backlog keeps neither timeouts nor other types waiting, and order within a saga holds."""

from datetime import timedelta

import pytest

from celery_sagas import Message, Saga, starts
from celery_sagas.api.definition import SagaDefinition
from tests.engine.parts import Note, Open, collector, diary

BATCH, BACKLOG = 10, 500


class Bulk(Message):
    n: int


class Import(Saga, key="n"):
    n: int

    @starts
    def row(self, message: Bulk, ctx):
        pass


def steps_until(e, condition):
    e.now += timedelta(seconds=2)
    e.runtime.stopwatch = lambda: 0.0
    loop = e.sagas._parts.loop
    loop.pace.seconds_each = 0.0
    e.dispatcher.tick()
    for steps in range(BACKLOG):
        if condition():
            return steps
        loop.step()
    raise AssertionError("It never happened.")


def test_another_type_waits_two_batches_behind_a_backlog(endpoint):
    got, collect = collector(Note)
    e = endpoint(Import, collect, batch_size=BATCH)
    e.send_many([Bulk(n=n) for n in range(BACKLOG)])
    e.send(Note())
    assert steps_until(e, lambda: got) <= 2
    assert len(e.rows("messages")) >= BACKLOG - 2 * BATCH


@pytest.mark.parametrize("same_saga_type", [False, True])
def test_a_timeout_waits_two_batches_behind_a_backlog(endpoint, same_saga_type):
    cls = diary()
    e = endpoint(Import, cls, batch_size=BATCH)
    e.run(Open(after=1))
    e.send_many([Open(key=str(n)) if same_saga_type else Bulk(n=n) for n in range(BACKLOG)])
    assert steps_until(e, lambda: "ring" in e.state(cls, "k").seen) <= 2


def test_a_timeout_pulls_its_sagas_older_message_out_of_the_backlog(endpoint):
    cls = diary()
    e = endpoint(cls, batch_size=BATCH, early_wait=0)
    e.run(Open(after=1))
    e.send_many([Note(key=str(n)) for n in range(BACKLOG)] + [Note(text="paid")])
    assert steps_until(e, lambda: "ring" in e.state(cls, "k").seen) <= 2
    assert e.state(cls, "k").seen == ["open", "paid", "ring"]


def test_a_message_out_of_turn_does_not_pass_the_one_that_starts_its_saga(endpoint):
    cls = diary()
    e = endpoint(cls, batch_size=BATCH, early_wait=0)
    e.send_many([Open(key=str(n)) for n in range(BACKLOG)] + [Open()])
    e.send(Note())
    assert steps_until(e, lambda: (state := e.state(cls, "k")) and len(state.seen) == 2) <= 2
    assert (e.state(cls, "k").seen, e.failed.list()) == (["open", "note"], [])


def test_a_hot_sagas_state_is_written_out_once_for_a_batch(endpoint, monkeypatch):
    def dump(definition, saga, most):
        dumped.append(len(saga.seen))
        return original(definition, saga, most)

    cls, dumped, original = diary(), [], SagaDefinition.dump
    e = endpoint(cls)
    e.runtime.stopwatch = lambda: 0.0
    e.run(Open())
    monkeypatch.setattr(SagaDefinition, "dump", dump)
    e.batch(*(Note() for _ in range(50)))
    assert dumped == [51]
