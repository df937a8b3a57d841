"""A backlog keeps neither timeouts nor other types waiting, and order within a saga holds."""

import gc
from datetime import timedelta
from itertools import pairwise

import pytest

from celery_sagas import Message, Saga, starts
from tests.engine.parts import Note, Open, collector, diary

pytestmark = pytest.mark.slow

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


@pytest.mark.every_database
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


def test_a_backlog_that_only_follows_another_is_seldom_claimed_out_of_turn(endpoint):
    got, collect = collector(Bulk)
    e, keys = endpoint(cls := diary(), collect, batch_size=30), list(map(str, range(BACKLOG)))
    e.send_many([Open(key=key) for key in keys])
    e.now += timedelta(milliseconds=1)
    e.send_many([Note(key=key) for key in reversed(keys)])
    turns = iter(range(8, -1, -1))
    steps_until(e, lambda: not next(turns))
    noted = [row for row in e.rows("sagas") if b"note" in row.state]
    # The older backlog keeps at least three quarters of the workers' time.
    assert len(noted) <= (len(e.rows("sagas")) + len(noted)) / 4
    e.send(Bulk(n=1))
    assert steps_until(e, lambda: got) <= 2
    e.run()
    assert {tuple(e.state(cls, key).seen) for key in keys[::25]} == {("open", "note")}


def test_a_timeout_with_much_to_pull_forward_does_not_delay_the_next(endpoint):
    cls = diary()
    e = endpoint(Import, cls, batch_size=30)
    e.run(Open(key="busy", after=1), Open(after=1))
    e.send_many([Bulk(n=n) for n in range(BACKLOG)] + [Note(key="busy")] * 25)
    assert steps_until(e, lambda: "ring" in e.state(cls, "k").seen) <= 3


@pytest.mark.parametrize("settings", [{}, {"batch_size": 100}])
def test_claims_grow_with_a_backlog_unless_their_size_was_set(endpoint, settings):
    e, left = endpoint(Import, **settings), []
    e.send_many([Bulk(n=n) for n in range(BACKLOG)])
    steps_until(e, lambda: left.append(len(e.rows("messages"))) or not left[-1])
    largest = max(before - after for before, after in pairwise(left))
    assert largest == 100 if settings else largest > e.settings.batch_size


def test_a_batch_leaves_the_collector_of_garbage_as_it_found_it(endpoint):
    before, during = gc.get_threshold(), []
    e = endpoint(diary(on_open=lambda *_: during.append(gc.isenabled())))
    e.run(Open())
    assert (during, gc.get_threshold()) == ([True], before)


def test_a_handler_in_a_batch_sees_its_state_as_it_was_stored(endpoint):
    def note(saga, message, ctx):
        shared.append(message.text)
        saga.seen = shared if message.text == "a" else saga.seen

    shared = []
    e = endpoint(cls := diary(on_note=note))
    e.run(Open()), e.batch(Note(text="a"), Note(text="b"), Note(text="c"))
    assert (e.state(cls, "k").seen, shared) == (["a", "b", "c"], ["a", "b", "c"])
