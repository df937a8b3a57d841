"""A running monitor, on real brokers."""

import logging
from datetime import timedelta

import sqlalchemy as sa

from celery_sagas.admin.monitor import tables
from tests.console.serving import dead_address
from tests.monitor.reporting import SAGA, TIMEOUT, feed, requested
from tests.support import wait_until

PREFIX = "NServiceBus.SagaTimeoutManagement."


def test_reports_are_stored_and_what_is_unreadable_is_parked(rig_on, broker_url):
    rig = rig_on(broker_url)
    headers, _ = requested()
    rig.publish(headers, b"{oops")
    rig.publish({**headers, "compression": "application/x-gzip"}, b"not compressed")
    rig.publish(*requested(), compression="gzip")

    rig.start()

    wait_until(lambda: rig.items("timeouts"), "the timeout")
    causes = {each["body"]: each["error"] for each in rig.items("parked")}
    assert causes.keys() == {"{oops", "not compressed"}
    assert "cannot be decompressed" in causes["not compressed"]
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


def test_a_killed_monitor_is_missed_by_mounted_pages_and_loses_no_report(rig_on, broker_url):
    rig = rig_on(broker_url, "mysql")
    process = rig.command().process
    idle, pages = rig.mounted()
    assert pages.get("/api/status").json["problems"] == []
    with idle.store.writing() as connection:
        connection.exec_driver_sql(
            f"ALTER TABLE {tables.timeouts.name} RENAME COLUMN schedule_report TO hidden"
        )

    for number in range(250):
        rig.publish(*requested(TimeoutId=f"t{number}"))
    wait_until(lambda: "cannot read reports" in pages.get("/operations").text, "the banner")
    process.kill()
    process.wait()
    with idle.store.writing() as connection:
        connection.exec_driver_sql(
            f"ALTER TABLE {tables.timeouts.name} RENAME COLUMN hidden TO schedule_report"
        )
    later = idle.store.now() + timedelta(seconds=15)
    idle.store.now = lambda: later

    for path in ("/", "/timeouts", "/timeouts/history", "/operations", "/parked", "/api/status"):
        assert "No monitor is running" in pages.get(path).text
    assert "celery_sagas_monitor_problems 1\n" in pages.get("/metrics").text
    rig.start()
    wait_until(lambda: len(rig.items("timeouts?limit=1000")) == 250, "every report")


def test_mounted_pages_tell_of_a_broker_outage_and_of_a_stopped_monitor(rig_on, broker_url):
    rig = rig_on(broker_url)
    _, pages = rig.mounted()
    assert "No monitor is running" in pages.get("/timeouts").text

    with dead_address() as address:
        rig.app.conf.broker_url = f"{broker_url.partition(':')[0]}://app:hunter2@{address}/0"
        rig.start()
        wait_until(lambda: "cannot read reports" in pages.get("/timeouts").text, "the banner")
        assert "hunter2" not in pages.get("/api/status").text
        rig.monitor.stop()
    assert "No monitor is running" in pages.get("/timeouts").text

    rig.app.conf.broker_url = broker_url
    rig.start()
    assert pages.get("/api/status").json["problems"] == []


def test_two_monitors_share_a_queue_and_a_database(rig_on, broker_url):
    rig = rig_on(broker_url, "postgresql")
    rig.start()
    rig.start()

    for number in range(300):
        rig.publish(*requested(TimeoutId=f"t{number}"), priority=number % 10)

    wait_until(lambda: len(rig.items("timeouts?limit=1000")) == 300, "every report")
    wait_until(lambda: not rig.reports.queue_declare(passive=False).message_count, "an empty queue")
    assert len(rig.items("timeouts/history?limit=1000")) == 300


def test_a_message_over_the_limit_is_parked_with_its_size(rig_on, broker_url):
    rig = rig_on(broker_url, "mysql")
    rig.publish(requested()[0], b"x" * 7_000_000)
    rig.publish(*requested())

    rig.start()

    wait_until(lambda: rig.items("timeouts"), "the timeout")
    [parked] = rig.items("parked")
    assert f"It has {parked['size']:,} bytes" in parked["error"]
    assert parked["size"] >= 7_000_000


def test_a_report_that_the_database_refuses_is_parked_and_holds_up_no_other(rig_on, redis_url):
    rig = rig_on(redis_url, "postgresql")
    rig.start()
    with rig.monitor.store.writing() as connection:
        connection.exec_driver_sql(f"ALTER TABLE {tables.reports.name} ALTER host TYPE varchar(5)")
    rig.monitor.stop()
    rig.publish(*requested(TimeoutId="refused", Host="a-long-name"))
    rig.publish(*requested())

    rig.start()

    assert [each["id"] for each in wait_until(lambda: rig.items("timeouts"))] == [TIMEOUT]
    assert "database refused it: value too long" in rig.items("parked")[0]["error"]
