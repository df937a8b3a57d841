import pytest

from celery_sagas import ConfigurationError
from celery_sagas.worker.startup import check_worker
from tests.testing.shop import DAY, START, Checkout, Purchase, Renewed, Subscribed, Trial, TrialEnds


def seconds_left(harness):
    return {each.name: (each.due_at - harness.now).total_seconds() for each in harness.timeouts}


def test_a_rule_shortens_requests_and_reschedules_of_its_type_only(saga_harness):
    harness = saga_harness(Trial, sagas_shorten={TrialEnds: 2})
    harness.send(Subscribed(user="u"))
    assert seconds_left(harness) == {"end": 2, "reminder": 864_000, "late reminder": 2_160_000}

    harness.advance(1)
    harness.send(Renewed(user="u"))

    assert seconds_left(harness)["end"] == 2


def test_a_rule_never_lengthens_and_leaves_an_operators_time_alone(saga_harness):
    harness = saga_harness(Trial, sagas_shorten={"TrialEnds": 2, "Reminder": 90 * DAY})
    harness.send(Subscribed(user="u"))

    harness.timeouts.reschedule(harness.timeouts[0], delay=500)

    assert seconds_left(harness) == {"end": 500, "reminder": 864_000, "late reminder": 2_160_000}


def test_delayed_messages_and_call_deadlines_are_shortened(saga_harness):
    harness = saga_harness(Purchase, now=START, sagas_shorten={"Checkout": 2, "TaskFailed": 3})
    harness.send(Checkout(cart="c"), at=START + 30 * DAY)

    harness.advance(DAY)

    assert (harness.state(Purchase, "c").answered - START).total_seconds() == 5


@pytest.mark.parametrize(("rules", "said"), [({}, False), ({"TrialEnds": 2}, True)])
def test_a_worker_says_at_start_up_what_it_shortens(app, sagas, saga_harness, caplog, rules, said):
    saga_harness(sagas, sagas_shorten=rules)

    check_worker(app, sagas._parts.runtime)

    assert ("sagas_shorten" in caplog.text, "TrialEnds to 2 s" in caplog.text) == (said, said)


def test_a_misspelt_type_stops_the_worker(app, sagas, saga_harness):
    saga_harness(sagas, sagas_shorten={"TrialEnd": 2})

    with pytest.raises(ConfigurationError, match='Did you mean "TrialEnds"'):
        check_worker(app, sagas._parts.runtime)
