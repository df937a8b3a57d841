"""What is logged, how often, and for how long."""

from contextlib import ExitStack

import pytest
from celery import signature

from celery_sagas import Event, signals
from celery_sagas.engine import writes
from celery_sagas.events import statements
from tests.engine.parts import Close, Note, Open, Ring, diary

pytestmark = pytest.mark.every_database

WHO = {"actor": "ann", "reason": "ticket 7"}


def names(found):
    return [each.event for each in found]


def stored(e):
    return names(sorted(e.rows("events"), key=lambda row: row.seq))


def prune_after(e, seconds):
    e.advance(seconds), e.dispatcher.prune()


def test_each_step_and_each_change_to_a_timeout_is_one_row(endpoint):
    e = endpoint(cls := diary())
    e.run(Open(after=100)), e.run(Close())
    assert stored(e) == ["started", "requested", "completed", "ended"]

    e.run(Open(key="fired", after=100))
    [timeout] = e.timeouts.list()
    e.timeouts.trigger(timeout, **WHO), e.run()
    assert stored(e)[4:] == ["started", "requested", "rescheduled", "triggered"]
    assert e.instances.journal(cls, "fired")[1:] == e.timeouts.history(timeout)[1:]


def test_signals_are_given_the_events_that_are_stored(endpoint):
    e, heard = endpoint(cls := diary(), journal="full"), []

    def hear(change, **_):
        heard.append(change)

    with ExitStack() as stack:
        for signal in (signals.saga_started, signals.timeout_changed, signals.saga_completed):
            signal.connect(hear, sender=e.sagas)
            stack.callback(signal.disconnect, hear, sender=e.sagas)
        e.run(Open(after=100)), e.advance(100), e.instances.abort(cls, "k", **WHO)

    started, triggered, aborted = e.instances.journal(cls, "k")
    requested, _ = e.timeouts.history(triggered.timeout_id)
    expected = [started, requested, triggered, aborted]
    assert heard == [Event(**vars(each) | {"seq": 0}) for each in expected]
    assert names(heard) == ["started", "requested", "triggered", "aborted"]


def test_a_timeouts_history_is_whole_while_it_is_pending_and_then_ages(endpoint):
    e = endpoint(cls := diary(), retention=100)
    e.run(Open(after=1000))
    [timeout] = e.timeouts.list()
    e.timeouts.reschedule(timeout, message=Ring(text="PAYLOAD"), **WHO)
    for _ in range(3):
        prune_after(e, 300)
    assert names(e.timeouts.history(timeout)) == ["requested", "rescheduled"]
    assert "PAYLOAD" in repr(e.rows("events"))

    prune_after(e, 101)
    assert stored(e) == names(e.instances.journal(cls, "k"))
    assert stored(e) == ["started", "rescheduled", "triggered"]
    assert "PAYLOAD" not in repr(e.rows("events"))
    e.run(Close()), prune_after(e, 101)
    assert stored(e) == []


def test_trimming_a_journal_leaves_a_pending_timeouts_history(endpoint, monkeypatch):
    monkeypatch.setattr(writes, "_TRIM_EVERY", 5)
    monkeypatch.setattr(statements, "_OLDEST_KEPT", statements._OLDEST_KEPT.offset(2))
    e = endpoint(cls := diary(), retention=100)
    e.run(Open(after=1000))
    [timeout] = e.timeouts.list()
    e.timeouts.reschedule(timeout, delay=2000, operation_id="bulk", **WHO)
    e.run(*[Note()] * 3), prune_after(e, 500)
    assert names(e.instances.journal(cls, "k")) == ["handled"] * 3
    assert [each.operation_id for each in e.timeouts.history(timeout)] == [None, "bulk"]


@pytest.mark.parametrize("odd", ["none", "\0", "\ud800"])
def test_a_rejected_change_is_pruned_whatever_it_named(endpoint, odd):
    e = endpoint(diary(on_note=lambda saga, message, ctx: ctx.cancel_timeout(odd)), retention=100)
    e.run(Open(), Note())
    assert stored(e) == ["started", "handled", "rejected"]
    prune_after(e, 101)
    assert stored(e) == ["started", "handled"]


def test_each_change_to_a_schedule_is_logged_and_declaring_a_rule_again_is_none(endpoint):
    e = endpoint(retention=100)
    for _ in range(2):
        e.schedule(signature("report"), cron="@yearly", key="yearly")
    moved = e.schedules.reschedule("yearly", delay=500, **WHO)
    assert e.schedules.history(moved.id) == e.schedules.history("yearly")
    e.unschedule("yearly"), e.unschedule("yearly")
    assert [(each.event, each.actor, each.reason) for each in e.schedules.history("yearly")] == [
        ("requested", None, None),
        ("rescheduled", "ann", "ticket 7"),
        ("cancelled", None, None),
    ]
    assert e.schedules.history("yearly")[1].due_at == moved.due_at

    e.schedule(signature("report"), delay=500, key="once"), e.schedules.cancel("once")
    e.schedules.cancel(unkeyed := e.schedule(signature("report"), delay=500))
    assert names(e.schedules.history("once")) == ["requested", "cancelled"]
    assert names(e.schedules.history(unkeyed)) == ["cancelled"]
    prune_after(e, 101)
    assert stored(e) == []
