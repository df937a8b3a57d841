"""A timeout never overtakes an older, unfinished message of its saga."""

from datetime import timedelta

import pytest

from celery_sagas.api.times import EARLIEST
from celery_sagas.engine import lanes
from celery_sagas.messages import order
from tests.engine.parts import Note, Open, Ring, diary, fails


def claim_elsewhere(e, count, seconds=60):
    """Another worker takes the oldest rows, and has not finished them."""
    with e.runtime.transaction() as store:
        return store.messages.claim("other", timedelta(seconds=seconds), count, EARLIEST)


@pytest.mark.every_database
def test_a_payment_stored_in_time_is_handled_first_after_an_outage(endpoint):
    cls = diary()
    e = endpoint(cls)
    e.run(Open(after=100))
    e.send(Note(text="in time"))
    e.send(Note(text="delivered late"), delay=101)
    e.advance(days=1)
    assert e.state(cls, "k").seen[:2] == ["open", "in time"]
    assert sorted(e.state(cls, "k").seen[2:]) == ["delivered late", "ring"]


def test_a_timeout_waits_for_a_message_in_another_workers_hands(endpoint):
    cls = diary()
    e = endpoint(cls)
    e.run(Open(after=1), Open(key="other", after=1))
    e.send(Note())
    claim_elsewhere(e, 1)
    e.advance(10)
    assert (e.state(cls, "k").seen, e.state(cls, "other").seen) == (["open"], ["open", "ring"])
    e.advance(60)
    e.advance(5)
    assert e.state(cls, "k").seen == ["open", "note", "ring"]


def test_a_timeout_waits_while_an_older_message_retries_but_not_once_it_has_failed(endpoint):
    cls = diary(on_note=fails())
    e = endpoint(cls, retry_delays=[100])
    e.run(Open(after=10), Note())
    e.advance(50)
    assert e.state(cls, "k").seen == ["open"]
    e.advance(51)
    e.advance(5)
    assert (e.state(cls, "k").seen, len(e.failed.list())) == (["open", "ring"], 1)
    assert e.rows("waits") == []


def test_a_message_stored_after_the_due_time_holds_nothing_back(endpoint):
    cls = diary()
    e = endpoint(cls)
    e.run(Open(after=10))
    e.now += timedelta(seconds=11)
    e.send(Note())
    claim_elsewhere(e, 1)
    e.run()
    assert e.state(cls, "k").seen == ["open", "ring"]


@pytest.mark.every_database
def test_a_held_message_goes_before_a_timeout_that_is_due_at_once(endpoint):
    cls = diary()
    e = endpoint(cls)
    e.run(Note())
    e.run(Open(after=0))
    assert e.state(cls, "k").seen == ["open", "note", "ring"]


def test_a_timeout_waits_for_an_earlier_timeout_that_is_retrying(endpoint):
    cls = diary(lambda s, m, ctx: ctx.request_timeout(Ring(text="second"), delay=2), None, fails(3))
    e = endpoint(cls)
    e.run(Open(after=1))
    e.advance(1)
    e.advance(2)
    assert e.state(cls, "k").seen == ["open"]
    e.advance(10)
    e.advance(5)
    assert e.state(cls, "k").seen == ["open", "ring", "second"]


@pytest.mark.parametrize("waiting", ["held", "retrying", "claimed", "claimed, with no hints"])
def test_only_undecoded_rows_of_other_sagas_can_overflow_the_check(endpoint, monkeypatch, waiting):
    monkeypatch.setattr(order, "_MOST_DECODED", 3)
    cls = diary(on_note=fails())
    e = endpoint(cls, immediate_retries=0, retry_delays=[1000])
    others = [f"other-{n}" for n in range(5)]
    e.run(Open(after=10), *(Open(key=key) for key in others if waiting != "held"))
    if undecoded := "no hints" in waiting:
        monkeypatch.setattr(lanes, "hint", lambda *_: (0, None))
    e.send(*(Note(key=key) for key in others))
    if "claimed" in waiting:
        claim_elsewhere(e, 5)
    e.advance(10)
    assert ("ring" in e.state(cls, "k").seen) == (not undecoded)
