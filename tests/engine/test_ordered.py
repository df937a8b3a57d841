"""`ordered=True`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.parts import Note, Open, diary
from tests.support import wait_until


def ordered(**hooks):
    class Ordered(diary(**hooks), ordered=True):
        pass

    return Ordered


def notes(*texts, key="k"):
    return [Note(key=key, text=text) for text in texts]


@pytest.mark.parametrize(
    ("broken_for", "seen"), [(30, ["a", "bad", "c", "d"]), (99, ["a", "c", "d"])]
)
def test_a_retried_message_holds_back_the_later_ones_until_it_succeeds_or_is_parked(
    endpoint, broken_for, seen
):
    def note(saga, message, ctx):
        assert message.text != "bad" or (ctx.now - began).total_seconds() > broken_for

    e = endpoint(cls := ordered(on_note=note), immediate_retries=0, retry_delays=[60])
    began = e.now
    e.run(Open(), Open(key="other"))
    e.batch(*notes("a", "bad", "c"), *notes("free", key="other"))
    e.run(*notes("d")), e.advance(59)
    assert (e.state(cls, "k").seen[1:], e.state(cls, "other").seen[1:]) == (["a"], ["free"])
    e.advance(1), e.advance(2)
    assert e.state(cls, "k").seen[1:] == seen


def test_a_held_message_blocks_nothing_and_a_delayed_one_counts_from_its_delivery(endpoint):
    e = endpoint(cls := ordered())
    e.run(*notes("early")), e.send(*notes("delayed"), delay=10)
    e.run(Open(), *notes("after")), e.advance(1), e.advance(9)
    assert e.state(cls, "k").seen == ["open", "early", "after", "delayed"]


def test_an_early_message_goes_before_the_later_ones_of_the_batch_that_starts_its_saga(endpoint):
    e = endpoint(cls := ordered())
    e.batch(*notes("early"), Open(), *notes("after"))
    e.advance(1)
    assert e.state(cls, "k").seen == ["open", "early", "after"]


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
@pytest.mark.parametrize("at_once", [True, False])
def test_order_holds_on_several_workers(endpoint, at_once):
    first = endpoint(cls := ordered(), batch_size=7)
    workers = [first, *(endpoint(cls, endpoint=first.endpoint, batch_size=7) for _ in range(2))]
    for each in workers:
        each.runtime.clock = None
    messages = [Open(), *notes(*map(str, range(250)))]
    first.send_many(messages) if at_once else first.send(*messages)
    with ThreadPoolExecutor(3) as pool:
        steps = [each.sagas._parts.loop.step for each in workers]
        list(
            pool.map(
                lambda step: wait_until(lambda: step() is None or not first.rows("messages")), steps
            )
        )
    assert first.state(cls, "k").seen[1:] == list(map(str, range(250)))
