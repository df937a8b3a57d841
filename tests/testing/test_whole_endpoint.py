"""A harness that is built from a Sagas object."""

import pytest

from celery_sagas import ConfigurationError, Context, Sagas, SagasError, signals
from celery_sagas.testing import Harness
from tests.testing.shop import DAY, START, Checkout, Expired, Purchase, Subscribed, Trial


def test_the_objects_own_methods_go_to_the_harness_until_it_closes(sagas):
    with Harness(sagas, now=START) as harness:
        sagas.send(Subscribed(user="u"))

        assert sagas.state(Trial, "u") == Trial(user="u")
        assert sagas.timeouts.list()[0].due_at == START + 10 * DAY
        assert harness.messages(Subscribed) == [Subscribed(user="u")]
    with pytest.raises(ConfigurationError, match="sagas_database_url is not set"):
        sagas.state(Trial, "u")


def test_a_send_inside_a_handler_joins_its_transaction(sagas):
    def buy(message: Subscribed, ctx: Context) -> None:
        sagas.send(Checkout(cart=message.user))
        if message.user == "bad":
            raise OSError

    with Harness(sagas, buy, raise_errors=False) as harness:
        sagas.send_many([Subscribed(user="good"), Subscribed(user="bad")])

        assert harness.messages(Checkout) == [Checkout(cart="good")]
        assert harness.state(Purchase, "good")
    assert buy not in sagas._parts.registry.handlers


def test_its_middleware_settings_and_signals_apply(app, sagas, saga_harness):
    app.conf.update(sagas_routes={"Expired": ["mail"]}, sagas_propagate_headers=["tenant"])
    seen, started = [], []

    @sagas.middleware
    def watch(message, ctx, call_next):
        seen.append((type(message).__name__, ctx.headers.get("tenant")))
        call_next()

    def on_start(change, **_):
        started.append(change.key)

    signals.saga_started.connect(on_start, sender=sagas)
    harness = saga_harness(sagas)
    sagas.send(Subscribed(user="u"), headers={"tenant": "A"})
    harness.advance(20 * DAY)
    signals.saga_started.disconnect(on_start, sender=sagas)

    assert seen[-2:] == [("TrialEnds", "A"), ("Expired", "A")]
    assert (started, len(harness.messages(Expired)), harness.reports) == (["u"], 1, [])


def test_a_change_is_reported_once_though_the_real_runtime_was_in_use(app, sagas, saga_harness):
    app.conf.update(sagas_database_url="sqlite://", sagas_report_timeouts=True)
    assert sagas._parts.runtime

    harness = saga_harness(sagas)
    sagas.send(Subscribed(user="u"))

    assert len(harness.reports) == 3


def test_a_command_that_nothing_handles_is_an_error_as_in_production(saga_harness):
    without_app = Sagas()
    without_app.register(Trial)
    harness = saga_harness(without_app)
    without_app.send(Subscribed(user="u"))

    with pytest.raises(SagasError, match='handles "Reminded"'):
        harness.advance(10 * DAY)
