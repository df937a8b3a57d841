"""A real endpoint's reports, as the monitor tells them."""

from datetime import timedelta

import pytest

from celery_sagas import Context, Message, Saga, handles, on_timeout, starts
from celery_sagas.broker.reports import REPORT_MALFORMED, reject_malformed
from celery_sagas.broker.requests import PREFIX
from tests.monitor.reporting import SAGA, TIMEOUT, feed, requested, text_of
from tests.support.driven import Driven


class Booked(Message):
    id: str


class Dropped(Message):
    id: str
    abort: bool


class Remind(Message):
    pass


class Trip(Saga, key="id"):
    id: str

    @starts
    def booked(self, message: Booked, ctx: Context) -> None:
        ctx.request_timeout(Remind(), delay=timedelta(days=1))

    @handles
    def dropped(self, message: Dropped, ctx: Context) -> None:
        ctx.abort() if message.abort else ctx.complete()

    @on_timeout
    def remind(self, timeout: Remind, ctx: Context) -> None:
        pass


@pytest.fixture
def endpoint(sqlite_url):
    driven = Driven(sqlite_url, Trip, report_timeouts=True, max_bytes=1000)
    driven.migrate()
    yield driven
    driven.close()


def deliver(endpoint, store):
    endpoint.run()
    feed(store, *((row.headers, row.body) for row in endpoint.publisher.published))


def test_a_trigger_from_elsewhere_is_told_with_who_and_why(endpoint, store, client):
    endpoint.run(Booked(id="T-1"))
    [timeout] = endpoint.timeouts.list()
    endpoint.advance(1)
    endpoint.timeouts.trigger(timeout, actor="ann \ud800", reason="the customer rang")
    endpoint.advance(1)

    deliver(endpoint, store)

    for path in ("/timeouts/history", f"/timeouts/{timeout.id}"):
        shown = text_of(client, path)
        assert "triggered by ann \\ud800" in shown
        assert ("“the customer rang”" in shown, "fired" in shown) == (True, True)
        assert "rescheduled" not in shown


@pytest.mark.parametrize(("abort", "word"), [(True, "aborted"), (False, "completed")])
def test_a_saga_is_said_to_have_ended_as_it_did(endpoint, store, client, abort, word):
    endpoint.run(Booked(id="T-1"))
    [timeout] = endpoint.timeouts.list()
    endpoint.run(Dropped(id="T-1", abort=abort))

    deliver(endpoint, store)

    for path in ("/timeouts/history", f"/timeouts/{timeout.id}"):
        assert {"aborted", "completed"} & {*text_of(client, path).split()} == {word}
    last = client.get(f"/api/timeouts/{timeout.id}").json["history"][-1]
    assert (last["kind"], last["ending"]) == ("completed", "aborted" if abort else None)


@pytest.mark.parametrize(
    ("asks", "size", "rejection"),
    [(True, 1001, "PayloadTooLarge"), (True, 1000, "Malformed"), (False, 1001, None)],
)
def test_a_malformed_request_is_answered_if_it_asks(endpoint, store, client, asks, size, rejection):
    feed(store, requested())
    id = client.post(f"/api/timeouts/{TIMEOUT}/cancel", json={}).json["id"]
    headers = {PREFIX + "OperationId": id, PREFIX + "SagaId": SAGA}

    reject_malformed(endpoint.runtime, headers | ({REPORT_MALFORMED: "true"} if asks else {}), size)

    deliver(endpoint, store)
    assert client.get(f"/api/operations/{id}").json["rejection"] == rejection
