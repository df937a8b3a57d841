import asyncio
from contextvars import ContextVar
from datetime import timedelta

import pytest
from celery import Task
from sqlalchemy.orm import Session

from celery_sagas.api.times import utc_now
from tests.support import wait_until
from tests.testing.shop import DAY, Checkout, Purchase, Renewed, Subscribed, Trial


@pytest.fixture
def eager(app, sagas, sqlite_url):
    app.conf.update(sagas_database_url=sqlite_url)
    sagas.migrate()
    app.conf.task_always_eager = True
    return sagas


@pytest.mark.parametrize("begin", [Session, lambda engine: engine.connect()])
def test_a_message_is_handled_after_commit_and_never_after_rollback(eager, begin):
    with begin(eager._parts.runtime.database.engine) as session:
        eager.send(Subscribed(user="undone"), session=session)
        session.rollback()
        eager.send(Subscribed(user="u"), session=session)
        assert eager.state(Trial, "u") is None

        session.commit()

    assert eager.state(Trial, "u") == Trial(user="u")
    assert eager.state(Trial, "undone") is None


def test_timeouts_are_stored_and_the_one_that_completes_the_saga_ends_the_rest(eager):
    eager.send(Subscribed(user="u"))
    eager.send(Renewed(user="u"))
    _, end, _ = pending = eager.timeouts.list()
    assert [round((each.due_at - utc_now()) / DAY) for each in pending] == [10, 20, 25]

    eager.timeouts.trigger(end)

    assert (eager.state(Trial, "u"), eager.timeouts.list()) == (None, [])


def test_a_timeout_within_the_horizon_fires_at_a_later_send_and_not_early(eager):
    eager.send(Subscribed(user="u"))
    end = eager.timeouts.reschedule(eager.timeouts.list()[1], delay=timedelta(seconds=0.3))

    def fired():
        eager.send(Subscribed(user="other"))
        return eager.state(Trial, "u") is None

    wait_until(fired)

    (triggered,) = [each for each in eager.timeouts.history(end) if each.event == "triggered"]
    assert triggered.at >= end.due_at


@pytest.mark.parametrize("propagates", [False, True])
def test_a_called_task_runs_and_its_outcome_comes_back(app, eager, propagates):
    app.conf.task_eager_propagates = propagates

    @app.task(name="shop.charge", shared=False)
    def charge(cart, cents):
        return cents // int(cart)

    eager.send_many([Checkout(cart="5"), Checkout(cart="0")])

    assert eager.state(Purchase, "5").receipt == 100
    assert "ZeroDivisionError" in eager.state(Purchase, "0").error


def test_errors_reach_the_sender_only_under_task_eager_propagates(app, eager):
    @app.task(shared=False)
    def broken():
        raise KeyError

    eager.send_many([Subscribed(user="u"), Renewed(user="u", broken=True)])
    eager.enqueue(broken.s())
    app.conf.task_eager_propagates = True

    eager.send(Subscribed(user="v"))
    with pytest.raises(ZeroDivisionError):
        eager.send(Renewed(user="v", broken=True))
    with pytest.raises(KeyError):
        eager.enqueue(broken.s())


def test_a_message_for_another_endpoint_is_logged_as_not_sent(eager, caplog):
    eager.send(Subscribed(user="u"), to="elsewhere")

    assert "Subscribed is not sent to elsewhere" in caplog.text


currency = ContextVar("currency", default="USD")


class InEuros(Task):
    def __call__(self, *args, **kwargs):
        token = currency.set("EUR")
        try:
            return super().__call__(*args, **kwargs)
        finally:
            currency.reset(token)


@pytest.mark.parametrize(("base", "expected"), [(Task, "USD"), (InEuros, "EUR")])
def test_an_async_task_is_awaited_in_the_context_of_its_base_class(app, eager, base, expected):
    seen = []

    @app.task(name="shop.charge", base=base, shared=False)
    async def charge(cart, cents):
        await asyncio.sleep(0)
        seen.append(currency.get())
        return cents

    eager.send(Checkout(cart="5"))

    assert (eager.state(Purchase, "5").receipt, seen) == (500, [expected])
