"""A saga takes its messages in the order they were stored, unless it has `ordered=False`."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from celery_sagas import Flow, workflow
from celery_sagas.testing import Harness
from tests.engine.parts import Close, Note, Open, diary, fails, work_together


def notes(*texts, key="k"):
    return [Note(key=key, text=text) for text in texts]


@pytest.mark.every_database
@pytest.mark.parametrize(
    ("broken_for", "seen"), [(30, ["a", "bad", "c", "d"]), (99, ["a", "c", "d"])]
)
def test_a_retried_message_holds_back_the_later_ones_until_it_succeeds_or_is_parked(
    endpoint, broken_for, seen
):
    def note(saga, message, ctx):
        assert message.text != "bad" or (ctx.now - began).total_seconds() > broken_for

    e = endpoint(cls := diary(on_note=note), immediate_retries=0, retry_delays=[60])
    began = e.now
    e.run(Open(), Open(key="other"))
    e.batch(*notes("a", "bad", "c"), *notes("free", key="other"))
    e.run(*notes("d")), e.advance(59)
    assert (e.state(cls, "k").seen[1:], e.state(cls, "other").seen[1:]) == (["a"], ["free"])
    e.advance(1), e.advance(2)
    assert e.state(cls, "k").seen[1:] == seen


def test_a_held_message_blocks_nothing_and_a_delayed_one_counts_from_its_delivery(endpoint):
    e = endpoint(cls := diary())
    e.run(*notes("early")), e.send(*notes("delayed"), delay=10)
    e.run(Open(), *notes("after")), e.advance(1), e.advance(9)
    assert e.state(cls, "k").seen == ["open", "early", "after", "delayed"]


def test_an_early_message_goes_before_the_later_ones_of_the_batch_that_starts_its_saga(endpoint):
    e = endpoint(cls := diary())
    e.batch(*notes("early"), Open(), *notes("after"))
    e.advance(1)
    assert e.state(cls, "k").seen == ["open", "early", "after"]


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
@pytest.mark.parametrize("at_once", [True, False])
def test_order_holds_on_several_workers(endpoint, at_once):
    first = endpoint(cls := diary(), batch_size=7)
    workers = [first, *(endpoint(cls, endpoint=first.endpoint, batch_size=7) for _ in range(2))]
    for each in workers:
        each.runtime.clock = None
    messages = [Open(), *notes(*map(str, range(250)))]
    first.send_many(messages) if at_once else first.send(*messages)
    work_together(workers)
    assert first.state(cls, "k").seen[1:] == list(map(str, range(250)))


def test_a_message_passes_one_that_is_being_retried_only_with_ordered_false(endpoint):
    class Unordered(diary(on_note=fails(1)), ordered=False):
        pass

    e = endpoint(Unordered, immediate_retries=0, retry_delays=[60])
    e.run(Open(), *notes("old")), e.run(*notes("new")), e.advance(60)
    assert e.state(Unordered, "k").seen == ["open", "new", "old"]


@pytest.mark.every_database
def test_messages_behind_a_long_retry_sleep_until_it_and_then_follow_at_once(endpoint):
    e = endpoint(cls := diary(on_note=fails(2)), immediate_retries=0, retry_delays=[3600, 3600])
    e.run(Open(), *notes("a")), e.run(*notes("b", "c"))
    for _ in range(2):
        assert {row.available_at for row in e.rows("messages")} == {
            e.rows("messages")[0].available_at
        }
        assert e.state(cls, "k").seen == ["open"]
        e.advance(3600)
    assert e.state(cls, "k").seen == ["open", "a", "b", "c"]


def test_a_workflows_untaken_message_holds_back_neither_messages_nor_timeouts():
    @workflow(key="key", receives=[Note, Close])
    async def wait(flow: Flow, opened: Open) -> None:
        await flow.receive(Close)
        await flow.sleep(5)
        flow.publish(Note(key="taken", text=(await flow.receive(Note)).text))

    with Harness(wait, cls := diary()) as h:
        h.send(Open()), h.send(Note(text="first")), h.send(Note(text="second"))
        assert h.state(cls, "k").seen == ["open", "first", "second"]
        h.send(Close()), h.advance(5)
        assert Note(key="taken", text="first") in h.messages(Note)


@pytest.mark.parametrize("url", ["sqlite", "mysql"], indirect=True)
@pytest.mark.parametrize("delay", [None, 1])
def test_order_costs_a_batch_one_statement(endpoint, delay):
    def statements(**keywords):
        class Counted(diary(), **keywords):
            pass

        e, seen = endpoint(Counted), []
        e.runtime.stopwatch = lambda: 0.0
        e.sagas._parts.loop.pace.seconds_each = 0.0
        e.send_many([Open(key=str(n)) for n in range(20)], delay=delay)
        e.now += timedelta(seconds=1)
        sa.event.listen(e.engine, "before_cursor_execute", lambda *given: seen.append(given[2]))
        e.sagas._parts.loop.step()
        count = sum("celery_sagas_" in each for each in seen)
        assert e.rows("messages") == []
        return count

    assert statements() == statements(ordered=False) + 1
