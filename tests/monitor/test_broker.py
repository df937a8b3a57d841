"""A running monitor, on real brokers."""

import logging
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from celery import Celery
from kombu import Connection, Producer, Queue

from celery_sagas.admin.monitor import tables
from celery_sagas.monitor import Monitor, create_monitor_console
from tests.console.serving import dead_address
from tests.monitor.reporting import SAGA, TIMEOUT, feed, requested
from tests.support import wait_until
from tests.support.brokers import isolated_settings

PREFIX = "NServiceBus.SagaTimeoutManagement."


class Rig:
    def __init__(self, stack, broker_url, name, database_url):
        self.stack, self.name, self.database_url = stack, name, database_url
        self.app = Celery(set_as_current=False)
        self.app.conf.update(isolated_settings(broker_url, name))
        self.channel = stack.enter_context(Connection(broker_url)).default_channel
        self.reports = self.declare("reports")

    def declare(self, suffix, **arguments):
        queue = Queue(f"{self.name}.{suffix}", channel=self.channel, queue_arguments=arguments)
        queue.declare()
        return queue

    def start(self):
        self.monitor = self.stack.enter_context(Monitor(self.app, self.database_url))
        self.client = create_monitor_console(self.monitor).test_client()

    def publish(self, headers, body):
        Producer(self.channel).publish(
            body,
            routing_key=self.reports.name,
            headers=headers,
            content_type="application/json",
            content_encoding="utf-8",
        )

    def items(self, path):
        return self.client.get(f"/api/{path}").json["items"]

    def request_change(self, **body):
        feed(self.monitor.store, requested(ManagementAddress=f"{self.name}.SagaTimeouts"))
        return self.client.post(f"/api/timeouts/{TIMEOUT}/reschedule", json=body).json


@pytest.fixture
def rig_on(new_endpoint, sqlite_url):
    with ExitStack() as stack:
        yield lambda url: Rig(stack, url, new_endpoint(url), sqlite_url)


def test_reports_are_stored_and_what_is_unreadable_is_parked(rig_on, broker_url):
    rig = rig_on(broker_url)
    headers, _ = requested()
    rig.publish(headers, b"{oops")
    rig.publish({**headers, "compression": "application/x-gzip"}, b"not compressed")
    rig.publish(*requested())

    rig.start()

    wait_until(lambda: rig.items("timeouts"), "the timeout")
    assert {each["body"] for each in rig.items("parked")} == {"{oops", "not compressed"}
    rig.monitor.stop()
    assert rig.reports.get() is None


def test_a_report_is_not_acknowledged_until_it_is_committed(rig_on, broker_url):
    rig = rig_on(broker_url)
    rig.start()
    engine, table = sa.create_engine(rig.database_url, poolclass=sa.NullPool), tables.timeouts
    table.drop(engine)

    rig.publish(*requested())
    wait_until(lambda: "cannot read reports" in str(rig.monitor.problems()), "the failure")
    rig.monitor.stop()
    table.create(engine)
    rig.start()

    wait_until(lambda: rig.items("timeouts"), "the redelivered report")
    wait_until(lambda: not rig.monitor.problems(), "the recovery")


def test_a_change_reaches_the_management_address_as_a_request(rig_on, broker_url):
    rig = rig_on(broker_url)
    satellite = rig.declare("SagaTimeouts")
    rig.start()

    operation = rig.request_change(at="2031-05-06T07:08+02:00", payload='{"note": "é"}')

    message = wait_until(lambda: satellite.get(no_ack=True), "the request")
    fields = {k.removeprefix(PREFIX): str(v) for k, v in message.headers.items() if PREFIX in k}
    assert fields == {
        "OperationId": operation["id"],
        "SagaType": "OverdueInvoice",
        "SagaId": SAGA,
        "TimeoutId": TIMEOUT,
        "ExpectedVersion": "1",
        "Change": "Reschedule",
        "DueTime": "2031-05-06 05:08:00:000000 Z",
    }
    assert message.headers["NServiceBus.ContentType"] == "application/json"
    assert message.body == '{"note": "é"}'.encode()
    wait_until(lambda: rig.items("operations")[0]["sent_at"], "the outbox to let go")


def test_a_change_that_the_broker_refuses_says_why_and_holds_up_no_other(rig_on, rabbitmq_url):
    rig = rig_on(rabbitmq_url)
    satellite = rig.declare("SagaTimeouts", **{"x-queue-type": "quorum"})
    rig.start()
    feed(rig.monitor.store, requested(TimeoutId="other", ManagementAddress="é" * 255))

    refused = rig.client.post("/api/timeouts/other/cancel", json={}).json
    rig.request_change(by="1d")

    wait_until(lambda: satellite.get(no_ack=True), "the request")
    refused = rig.client.get(f"/api/operations/{refused['id']}").json
    assert (refused["sent_at"], bool(refused["send_error"])) == (None, True)


def test_a_change_outlives_a_broker_that_is_down_and_a_restart(rig_on, rabbitmq_url, caplog):
    rig = rig_on(rabbitmq_url)
    satellite = rig.declare("SagaTimeouts")
    with dead_address() as address, caplog.at_level(logging.INFO):
        rig.app.conf.broker_url = f"amqp://app:hunter2@{address}//"
        rig.start()
        operation = rig.request_change(by="1d")
        wait_until(lambda: len(rig.monitor.problems()) == 2, "both threads to fail")
        shown = rig.client.get("/").text + rig.client.get("/operations").text
        rig.monitor.stop()
    assert "cannot send operations" in shown
    assert "hunter2" not in shown + caplog.text

    rig.app.conf.broker_url = rabbitmq_url
    rig.start()

    message = wait_until(lambda: satellite.get(no_ack=True), "the request")
    assert message.headers[f"{PREFIX}OperationId"] == operation["id"]
