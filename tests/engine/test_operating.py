"""sagas.timeouts, signals and middleware."""

from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from sqlalchemy.orm import Session

from celery_sagas import ChangeRejected, InvalidArgument, Unrecoverable, signals
from tests.engine.parts import Close, Note, Open, Rang, Ring, diary, fails


@pytest.mark.every_database
def test_timeouts_are_listed_soonest_first_filtered_and_paged(endpoint):
    first, second = diary(name="First"), diary(name="Second")
    e = endpoint(first, second)
    e.run(*(Open(key=str(n), after=after) for n, after in enumerate([1000, 2, 60])))
    everything = e.timeouts.list()
    assert [t.key for t in everything] == list("112200")
    assert [t.key for t in e.timeouts.list(saga=first)] == list("120")
    assert [t.saga_type for t in e.timeouts.list(saga="Second", key=2)] == ["Second"]
    assert e.timeouts.list(limit=2, after=everything[0]) == everything[1:3]
    assert e.timeouts.list(after=everything[2].id.upper()) == everything[3:]
    between = {"due_after": everything[0].due_at, "due_before": everything[4].due_at}
    assert e.timeouts.list(**between) == everything[2:4]
    e.now += timedelta(seconds=303)
    assert [(t.key, t.overdue) for t in e.timeouts.list(overdue=True)] == [("1", True)] * 2
    assert [t.key for t in e.timeouts.list(overdue=False)] == list("2200")


def test_an_operator_moves_edits_and_triggers_a_timeout_and_history_says_who(endpoint):
    cls = diary()
    e = endpoint(cls, report_timeouts=True)
    e.run(Open(after=1000))
    [timeout] = e.timeouts.list()
    moved = e.timeouts.reschedule(
        timeout.id, delay=2000, expected_version=1, actor="ops", reason="why"
    )
    assert (moved.version, moved.due_at) == (2, e.now + timedelta(seconds=2000))
    edited = e.timeouts.reschedule(timeout, message=Ring(text="edited"))
    assert (edited.due_at, edited) == (moved.due_at, e.timeouts.get(timeout.id))
    with pytest.raises(ChangeRejected) as stale:
        e.timeouts.cancel(timeout.id, expected_version=2)
    e.timeouts.trigger(timeout.id)
    e.run()
    with pytest.raises(ChangeRejected) as gone:
        e.timeouts.cancel(timeout.id)
    assert (stale.value.reason, gone.value.reason) == ("VersionMismatch", "TimeoutNotFound")
    assert e.state(cls, "k").seen == ["open", "edited"]
    history = e.timeouts.history(timeout.id)
    events = ["requested", "rescheduled", "rescheduled", "rejected", "rescheduled", "triggered"]
    assert [each.event for each in history] == events
    assert (history[1].actor, history[1].reason) == ("ops", "why")
    assert [bool(body.get("OperationId")) for _, body in e.reports()] == [0, 1, 1, 1, 1, 0]


def test_a_payload_that_the_saga_cannot_take_is_refused(endpoint):
    e = endpoint(diary())
    e.run(Open(after=1000))
    [timeout] = e.timeouts.list()
    with pytest.raises(InvalidArgument, match="no handler for a Note timeout"):
        e.timeouts.reschedule(timeout, message=Note())
    assert e.timeouts.list() == [timeout]


@contextmanager
def receiving(signal, sender, receiver):
    signal.connect(receiver, sender=sender)
    try:
        yield
    finally:
        signal.disconnect(receiver, sender=sender)


@pytest.mark.every_database
@pytest.mark.parametrize("commit", [True, False])
def test_a_change_in_a_callers_session_counts_and_is_signalled_only_on_commit(endpoint, commit):
    e, changes = endpoint(diary()), []
    e.run(Open(after=1000))
    with (
        receiving(
            signals.timeout_changed, e.sagas, lambda change, **_: changes.append(change.event)
        ),
        Session(e.engine) as session,
    ):
        e.timeouts.cancel(e.timeouts.list()[0], session=session)
        assert changes == []
        (session.commit if commit else session.rollback)()
    assert (changes, len(e.timeouts.list())) == ((["cancelled"], 0) if commit else ([], 1))


def test_an_error_in_a_timeout_changing_receiver_fails_the_attempt(endpoint):
    e, veto = endpoint(diary(), retry_delays=[]), fails()
    with receiving(signals.timeout_changing, e.sagas, lambda **_: veto()):
        e.run(Open(after=5))
    assert (veto.calls, e.timeouts.list(), len(e.failed.list())) == (3, [], 1)


@pytest.mark.every_database
def test_signals_after_commit_tell_of_what_committed_once(endpoint):
    e, told = endpoint(diary(fails(1), fails(error=Unrecoverable))), []

    def tell(signal, **values):
        told.append(signal.name)

    with (
        receiving(signals.saga_started, e.sagas, tell),
        receiving(signals.timeout_changed, e.sagas, tell),
        receiving(signals.message_failed, e.sagas, tell),
        receiving(signals.saga_completed, e.sagas, tell),
    ):
        for message in (Open(after=50), Note(), Close()):
            e.run(message)
    assert told == ["saga_started", "timeout_changed", "message_failed", "saga_completed"]


def test_middleware_nests_around_each_message_and_cannot_hide_a_failure(endpoint):
    cls, steps = diary(on_note=fails()), []
    e = endpoint(cls, immediate_retries=0, retry_delays=[])

    @e.sagas.middleware
    def outer(message, ctx, call_next):
        steps.append(type(message).__name__)
        with suppress(RuntimeError):
            call_next()
        steps.append("out")

    @e.sagas.middleware
    def inner(message, ctx, call_next):
        steps.append("in")
        call_next()

    e.run(Open(after=1), Note())
    e.advance(1)
    assert steps == ["Open", "in", "out", "Note", "in", "out", "Ring", "in", "out"]
    assert (e.state(cls, "k").seen, len(e.failed.list())) == (["open", "ring"], 1)


def test_named_headers_pass_to_what_a_handler_sends_and_return_with_its_timeouts(endpoint):
    seen = []

    def record(message: Rang, ctx):
        seen.append(dict(ctx.headers))

    cls = diary(on_ring=lambda saga, message, ctx: ctx.publish(Rang(key="k", text="")))
    e = endpoint(cls, record, propagate_headers=["tenant"])
    e.run(Open(after=100), headers={"tenant": "a", "secret": "stays"})
    e.advance(100)
    assert seen == [{"tenant": "a"}]
