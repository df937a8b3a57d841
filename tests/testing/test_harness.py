from datetime import datetime, timedelta

import pytest
from celery import Celery, chain, chord, signature

from celery_sagas import (
    ChangeRejected,
    ConfigurationError,
    Context,
    InvalidArgument,
    Message,
    Saga,
    SagasError,
    on_timeout,
    starts,
)
from celery_sagas.testing import EndlessLoop, Harness
from tests.testing.shop import (
    DAY,
    START,
    Checkout,
    Expired,
    Notice,
    Purchase,
    Reminded,
    Renewed,
    Subscribed,
    Trial,
    TrialEnds,
)

SECOND = timedelta(seconds=1)


@pytest.fixture
def harness(saga_harness):
    return saga_harness(Trial, Purchase, now=START)


def test_timeouts_fire_in_due_order_and_none_after_the_saga_completes(harness):
    harness.send(Subscribed(user="u"))

    harness.advance(30 * DAY)

    assert harness.messages(Notice) == [
        Reminded(user="u", at=START + 10 * DAY),
        Expired(user="u", at=START + 20 * DAY),
    ]
    assert (harness.now, harness.timeouts, harness.failed) == (START + 30 * DAY, [], [])


def test_a_timeout_is_not_a_microsecond_early(harness):
    harness.send(Subscribed(user="u"))

    harness.advance_to(START + 10 * DAY - timedelta(microseconds=1))
    assert harness.messages(Notice) == []
    harness.advance(timedelta(microseconds=1))

    assert len(harness.messages(Notice)) == 1


def test_a_delayed_message_is_handled_at_its_time(harness):
    harness.send(Subscribed(user="u"))
    harness.send(Renewed(user="u"), delay=15 * DAY)

    harness.advance(100 * DAY)

    assert harness.messages(Expired) == [Expired(user="u", at=START + 35 * DAY)]


def test_each_harness_has_its_own_empty_database():
    with Harness(Trial) as first, Harness(Trial) as second:
        first.send(Subscribed(user="u"))
        assert second.state(Trial, "u") is None
    with Harness(Trial) as third, Harness(Trial) as fourth:
        assert third.timeouts == fourth.timeouts == []
        with pytest.raises(SagasError, match="harness is closed"):
            first.state(Trial, "u")


def test_a_handlers_error_is_raised_and_its_work_undone(harness):
    harness.send(Subscribed(user="u"))

    with pytest.raises(ZeroDivisionError, match="no plan"):
        harness.send(Renewed(user="u", broken=True))

    assert harness.state(Trial, "u").renewals == 0


def test_retries_wait_on_the_virtual_clock_and_end_in_the_failed_list(saga_harness):
    harness = saga_harness(Trial, raise_errors=False)
    harness.send(Subscribed(user="u"))
    harness.send(Renewed(user="u", broken=True))

    harness.advance(59)
    assert not harness.failed
    harness.advance(1)

    assert [(entry.attempts, entry.failed_at) for entry in harness.failed] == [(12, harness.now)]
    harness.failed.retry(harness.failed[0], body=b'{"user": "u"}')
    assert harness.state(Trial, "u").renewals == 1


def test_a_message_that_the_test_sends_needs_a_receiver(saga_harness):
    with pytest.raises(SagasError, match='handles "Checkout"'):
        saga_harness(Trial).send(Checkout(cart="c"))


def test_an_early_message_is_held_and_then_fails(harness):
    harness.send(Renewed(user="u"))
    assert harness.held == [Renewed(user="u")]

    harness.advance(timedelta(hours=1))

    assert harness.held == []
    assert "did not start" in harness.failed[0].error


def test_a_message_id_is_forgotten_after_the_retention(harness):
    harness.given(Trial(user="u"))
    for days, renewals in ((0, 1), (6, 1), (2, 2)):
        harness.advance(days * DAY)
        harness.send(Renewed(user="u"), message_id="once")
        assert harness.state(Trial, "u").renewals == renewals


def test_an_ended_instance_can_be_looked_at_after_its_retention_but_bars_no_start(harness):
    harness.given(Trial(user="u"))
    ended = harness.instances.abort(Trial, "u")
    harness.advance(30 * DAY)
    assert (harness.instances.get(Trial, "u"), harness.sagas.instances.list()) == (ended, [])
    assert (ended.status, harness.instances.get(Trial, "other")) == ("aborted", None)
    harness.given(Trial(user="u"))
    assert harness.instances.get(Trial, "u").status == "live"


def test_a_given_state_has_the_given_timeouts(harness):
    harness.given(Trial(user="u", renewals=4), (TrialEnds(), 2 * DAY, "end"))
    assert [(each.name, each.due_at) for each in harness.timeouts] == [("end", START + 2 * DAY)]

    harness.send(Renewed(user="u"))

    assert harness.state(Trial, "u").renewals == 5
    assert harness.timeouts[0].due_at == START + 20 * DAY


def test_operator_changes_take_effect_and_are_reported(harness):
    harness.send(Subscribed(user="u"))
    reminder, end, _ = harness.timeouts

    harness.timeouts.cancel(reminder)
    with pytest.raises(ChangeRejected, match="VersionMismatch"):
        harness.timeouts.reschedule(end, delay=DAY, expected_version=7)
    harness.timeouts.trigger(end)

    assert harness.messages(Notice) == [Expired(user="u", at=START)]
    assert [report.type for report in harness.reports[3:]] == [
        "SagaTimeoutCanceled",
        "SagaTimeoutChangeRejected",
        "SagaTimeoutRescheduled",
        "SagaTimeoutTriggered",
        "SagaCompleted",
    ]
    assert harness.reports[3].body["TimeoutId"] == reminder.id


def test_an_outage_holds_work_until_it_ends(harness):
    harness.send(Subscribed(user="u"))
    harness.outage(22 * DAY)
    harness.advance(19 * DAY)
    harness.send(Renewed(user="u"))
    assert (harness.state(Trial, "u").renewals, harness.messages(Notice)) == (0, [])

    harness.advance(4 * DAY)

    assert harness.state(Trial, "u").renewals == 1
    assert harness.messages(Notice) == [Reminded(user="u", at=START + 22 * DAY)]


@pytest.mark.parametrize(
    ("stub", "receipt", "error", "answered"),
    [
        ({"returns": 7}, 7, "", START),
        (
            {"returns": lambda cart, cents: cents + len(cart), "after": 5},
            501,
            "",
            START + 5 * SECOND,
        ),
        ({"raises": ValueError("no funds")}, 0, "ValueError: no funds", START),
        ({"returns": lambda cart, cents: 1 / 0}, 0, "ZeroDivisionError", START),
        ({"returns": 7, "after": 2 * DAY}, 0, "no outcome within", START + DAY),
    ],
)
def test_a_stub_answers_a_call(harness, stub, receipt, error, answered):
    harness.stub("shop.charge", **stub)

    harness.send(Checkout(cart="c"))
    harness.advance(3 * DAY)

    purchase = harness.state(Purchase, "c")
    assert (purchase.receipt, purchase.answered) == (receipt, answered)
    assert error in purchase.error


@pytest.mark.parametrize("propagates", [False, True])
@pytest.mark.parametrize(
    ("failures", "receipt", "error"), [(2, 500, ""), (3, 0, "ConnectionError: no bank")]
)
def test_a_real_task_as_a_stub_has_the_calls_id_and_its_own_retries(
    harness, propagates, failures, receipt, error
):
    app = Celery(set_as_current=False)
    app.conf.task_eager_propagates = propagates
    ids = []

    @app.task(bind=True, shared=False, autoretry_for=[ConnectionError], max_retries=2)
    def charge(self, cart, cents):
        ids.append(self.request.id)
        if len(ids) <= failures:
            raise ConnectionError("no bank")
        return cents

    harness.stub("shop.charge", returns=charge)
    harness.send(Checkout(cart="c"))

    purchase = harness.state(Purchase, "c")
    assert (purchase.receipt, purchase.error) == (receipt, error)
    assert ids == [harness.tasks[0].id] * 3


def test_a_call_waits_until_it_is_stubbed(harness):
    harness.send(Checkout(cart="c"))
    (task,) = harness.tasks
    assert (task.name, task.args, task.kwargs) == ("shop.charge", ("c",), {"cents": 500})
    assert harness.state(Purchase, "c").answered is None

    harness.stub("shop.charge", returns=7)

    assert harness.state(Purchase, "c").receipt == 7


@pytest.mark.parametrize("canvas", [chain, lambda first, last: chord([first], last)])
def test_a_canvas_is_shown_as_its_last_task(harness, canvas):
    harness.sagas.enqueue(canvas(signature("shop.sum", (1,)), signature("shop.mail", (2,))))

    assert [(task.name, task.args) for task in harness.tasks] == [("shop.mail", (2,))]


def test_a_scheduled_task_is_published_when_due(harness):
    harness.sagas.schedule(signature("shop.report"), delay=3 * DAY)

    harness.advance(10 * DAY)

    assert [(task.name, task.at) for task in harness.tasks] == [("shop.report", START + 3 * DAY)]


def test_a_failed_assertion_carries_the_timeline():
    with pytest.raises(AssertionError) as caught, Harness(Trial, now=START) as harness:
        harness.send(Subscribed(user="u"))
        harness.advance(10 * DAY)
        assert harness.messages(Expired)

    (note,) = caught.value.__notes__
    assert '2030-01-01 00:00:00  sent Subscribed {"user":"u"}' in note
    assert "Trial 'u' requested TrialEnds for 2030-01-21 00:00:00" in note
    assert "2030-01-11 00:00:00  Trial 'u' triggered Reminder" in note


class Spin(Message):
    every: float


class Spinner(Saga, key="every"):
    every: str

    @starts(key=lambda message: str(message.every))
    def spin(self, message: Spin, ctx: Context) -> None:
        ctx.request_timeout(message, delay=message.every)

    @on_timeout
    def again(self, timeout: Spin, ctx: Context) -> None:
        ctx.request_timeout(timeout, delay=timeout.every)


@pytest.mark.parametrize(("every", "symptom"), [(0, "no time passing"), (1, "50 steps")])
def test_a_saga_that_loops_for_ever_gets_an_error(saga_harness, every, symptom):
    harness = saga_harness(Spinner, max_steps=50)

    with pytest.raises(EndlessLoop, match=symptom) as caught:
        harness.send(Spin(every=every))
        harness.advance(DAY)

    assert "triggered Spin" in str(caught.value)


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda h: h.advance(-DAY), "cannot go back"),
        (lambda h: h.advance_to(datetime(2031, 1, 1)), "naive"),
        (lambda h: h.advance("1 day"), "timedelta"),
        (lambda h: h.outage(-1), "positive"),
        (lambda h: h.given(Trial), "instance"),
        (lambda h: h.given(Trial(user="u"), TrialEnds()), "time or delay"),
        (lambda h: [h.given(Trial(user="u")) for _ in "ab"], "already started"),
        (lambda h: h.messages(Trial), "message class"),
        (lambda h: h.stub(print), "Celery task"),
        (lambda h: h.stub("t", returns=1, raises=OSError), "only one"),
        (lambda h: h.stub("t", returns=object()), "JSON"),
        (lambda h: Harness([Trial]), "saga classes"),
    ],
)
def test_misuse_is_refused_with_advice(harness, misuse, advice):
    with pytest.raises(InvalidArgument, match=advice):
        misuse(harness)


def test_a_misspelt_setting_is_refused():
    with pytest.raises(ConfigurationError, match='"sagas_retry_delays"'):
        Harness(Trial, retry_delays=[1])


def test_the_fixture_shows_the_timeline_of_a_failed_test(pytester):
    pytester.makepyfile("""
        from tests.testing.shop import Subscribed, Trial

        def test_fails(saga_harness):
            saga_harness(Trial).send(Subscribed(user="u"))
            assert False
    """)

    result = pytester.runpytest_inprocess("-p", "no:django", "-p", "no:celery")

    result.stdout.fnmatch_lines(["*Saga timeline*", "*Trial 'u' started by Subscribed"])
