from datetime import timedelta

import pytest

from celery_sagas import Saga, handles, on_not_found, on_timeout, starts
from tests.engine.parts import Close, Note, Open, Ring, diary, fails


@pytest.mark.every_database
def test_a_timeout_fires_at_its_time_and_not_a_microsecond_before(endpoint):
    fired = []
    e = endpoint(diary(on_ring=lambda saga, message, ctx: fired.append((ctx.now, ctx.timeout))))
    e.run(Open(after=30 * 86_400))
    [pending] = e.timeouts.list()
    assert e.rows("messages") == []
    e.advance(days=30, microseconds=-1)
    assert fired == []
    e.advance(microseconds=1)
    assert fired == [(pending.due_at, pending)]
    assert e.timeouts.list() == e.rows("messages") == []


@pytest.mark.every_database
def test_timeouts_that_are_due_together_or_in_the_past_all_fire_in_order(endpoint):
    def request(saga, message, ctx):
        for text, delay in [("a", 60), ("b", 60), ("later", -5), ("earlier", -9)]:
            ctx.request_timeout(Ring(text=text), at=ctx.now + timedelta(seconds=delay))

    cls = diary(on_open=request)
    e = endpoint(cls)
    e.run(Open())
    e.advance(60)
    assert e.state(cls, "k").seen == ["open", "earlier", "later", "a", "b"]


def test_a_timeout_reaches_only_the_instance_that_asked(endpoint):
    asker = diary(lambda saga, message, ctx: ctx.request_timeout(Ring(), delay=1), name="Asker")
    other = diary(name="Other")
    e = endpoint(asker, other)
    e.run(Open())
    e.advance(1)
    assert (e.state(asker, "k").seen, e.state(other, "k").seen) == (["open", "ring"], ["open"])


@pytest.mark.parametrize("after", [1, 1000])
def test_a_completed_sagas_timeout_is_dropped_in_silence(endpoint, after):
    calls = []

    class Quiet(diary(on_ring=lambda *_: calls.append("ring"))):
        @on_not_found
        @classmethod
        def missing(cls, message, ctx):
            calls.append("not found")

    e = endpoint(Quiet)
    e.run(Open(after=after))
    [timeout] = e.timeouts.list()
    e.run(Close(), Open())
    e.advance(after)
    assert calls == e.timeouts.list() == e.rows("messages") == []
    assert [each.event for each in e.timeouts.history(timeout.id)] == ["requested", "ended"]


def test_a_timeout_whose_handler_raised_is_still_stored_and_fires_on_retry(endpoint):
    cls = diary(on_ring=fails(3))
    e = endpoint(cls)
    e.run(Open(after=1))
    e.advance(1)
    assert [t.failed for t in e.timeouts.list()] == [False]
    e.advance(10)
    assert (e.state(cls, "k").seen, e.timeouts.list()) == (["open", "ring"], [])


def test_the_delivery_of_a_rescheduled_timeout_does_nothing(endpoint):
    def postpone(saga, message, ctx):
        ctx.reschedule_timeout(ctx.find_timeouts()[0], delay=4, message=Ring(text="moved"))

    cls = diary(on_note=postpone)
    e = endpoint(cls)
    e.run(Open(after=2), Note())
    assert len(e.rows("messages")) == 2
    e.advance(3)
    assert [t.version for t in e.timeouts.list()] == [2]
    e.advance(100)
    assert e.state(cls, "k").seen == ["open", "note", "moved"]


def test_only_the_final_state_of_a_handlers_changes_is_delivered_but_each_is_reported(endpoint):
    results = []

    def dither(saga, message, ctx):
        kept = ctx.request_timeout(Ring(text="kept"), delay=1)
        ctx.reschedule_timeout(kept.id, delay=2)
        dropped = ctx.request_timeout(Ring(text="dropped"), delay=1, name="x")
        results.extend([ctx.cancel_timeout(name="x"), ctx.cancel_timeout(dropped)])
        results.append(ctx.reschedule_timeout(dropped, delay=1))
        results.append([(t.message.text, t.version) for t in ctx.find_timeouts(Ring)])

    cls = diary(on_open=dither)
    e = endpoint(cls, report_timeouts=True)
    e.run(Open())
    assert results == [True, False, None, [("kept", 2)]]
    assert len(e.rows("messages")) == 1
    assert e.report_names() == [
        *("Requested", "Rescheduled", "Requested", "Canceled", "ChangeRejected", "ChangeRejected")
    ]
    e.advance(5)
    assert e.state(cls, "k").seen == ["open", "kept"]


@pytest.mark.parametrize("together", [False, True])
def test_requesting_a_pending_name_reschedules_it(endpoint, together):
    def again(saga, message, ctx):
        ctx.request_timeout(Ring(text=message.text), delay=100, name="reminder")

    e = endpoint(diary(on_note=again))
    (e.batch if together else e.run)(Open(), Note(text="one"))
    (e.batch if together else e.run)(Note(text="two"), Note(text="three"))
    [timeout] = e.timeouts.list()
    assert (timeout.version, timeout.name, timeout.message.text) == (3, "reminder", "three")
    assert e.rows("sagas")[0].pending_timeouts == 1


def test_a_firing_timeout_can_request_its_own_name_again(endpoint):
    def tick(saga, message, ctx):
        if len(saga.seen) < 4:
            assert ctx.find_timeouts() == []
            assert ctx.request_timeout(Ring(), delay=10, name="tick").version == 1

    cls = diary(on_open=tick, on_ring=tick)
    e = endpoint(cls)
    e.run(Open())
    for _ in range(5):
        e.advance(10)
    assert e.state(cls, "k").seen == ["open", "ring", "ring", "ring"]


def test_a_timeout_runs_only_its_exact_handler_on_the_latest_state_with_its_captured_payload(
    endpoint,
):
    class Loud(Ring):
        key: str = "k"

    class Bell(Saga, key="key"):
        key: str
        seen: list[str] = []

        @starts
        def opened(self, message: Open, ctx):
            payload = Loud(text="captured")
            ctx.request_timeout(payload, delay=9)
            payload.text = "changed"

        @handles
        def as_message(self, message: Loud, ctx):
            self.seen.append("message")

        @on_timeout
        def base(self, timeout: Ring, ctx):
            self.seen.append("base")

        @on_timeout
        def loud(self, timeout: Loud, ctx):
            self.seen.append(timeout.text)

    e = endpoint(Bell)
    e.run(Open(), Loud())
    e.advance(9)
    assert e.state(Bell, "k").seen == ["message", "captured"]


def test_a_handler_that_fails_and_then_succeeds_is_reported_once(endpoint):
    e = endpoint(diary(on_open=fails(2)), report_timeouts=True)
    e.run(Open(after=100))
    assert e.report_names() == ["Requested"]


def finish(saga, message, ctx):
    for timeout in ctx.find_timeouts():
        ctx.cancel_timeout(timeout)
    ctx.request_timeout(Ring(), delay=1)
    ctx.complete()


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("after", "names"), [(100, ["Requested", "SagaCompleted"]), (None, [])])
def test_a_completing_handler_reports_none_of_its_own_changes(endpoint, together, after, names):
    e = endpoint(diary(on_note=finish), report_timeouts=True)
    (e.batch if together else e.run)(Open(after=after), Note())
    assert e.report_names() == names
    assert e.rows("timeouts") == e.rows("messages") == []


def test_a_timeout_that_completes_its_saga_reports_the_trigger_and_the_completion(endpoint):
    e = endpoint(diary(on_ring=finish), report_timeouts=True)
    e.run(Open(after=0))
    assert e.report_names() == ["Requested", "Triggered", "SagaCompleted"]


def test_reports_are_off_by_default(endpoint):
    e = endpoint(diary())
    e.run(Open(after=0))
    assert e.publisher.published == []
