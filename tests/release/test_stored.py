"""What each release stored, rows and queued messages, opens and runs to its end."""

import pytest

from tests.release import restoring, stored_features, stored_handles
from tests.release.stored_app import YEAR, Begin, Case

LOGS = {
    "waiting": ["due"],
    "staged": ["due"],
    "failed": ["due"],
    "moved": ["moved"],
    "cancelled": [],
    "calls": ["calls"],
    "answered": ["answered"],
    "refused": ["failure"],
    "parked": ["parked"],
    "asks": ["answer"],
    "early": ["held"],
    "aborts": None,
    "completed": None,
    "notes": [
        "delayed",
        "envelope",
        "failed",
        "outgoing",
        "ready",
        "retrying",
        "scheduled",
        "undone",
    ],
}


def restore_queues(app, queued):
    with app.producer_or_acquire() as producer:
        for message in queued:
            queue = app.amqp.queues.new_missing(message.pop("queue"))
            producer.publish(exchange="", routing_key=queue.name, declare=[queue], **message)


@pytest.mark.timeout(300)
def test_what_the_first_release_stored_runs_to_its_end(deploy, database_url, any_broker_url):
    site = deploy(
        "tests.release.stored_app",
        database_url,
        any_broker_url,
        migrate=False,
        sagas_retention=100 * YEAR,
    )
    stored = restoring.read("0001", site.endpoint)
    restoring.restore_format_1(database_url, stored["rows"])
    restore_queues(site.app, stored["queued"])
    sagas = site.sagas
    sagas.migrate()

    [waiting] = sagas.timeouts.list(key="waiting")
    assert [each.actor for each in sagas.timeouts.history(waiting.id)] == [None, "ops"]
    assert sagas.failed.get("garbage").body == b"\xff\x00"
    sagas.failed.discard("garbage")
    for entry in sagas.failed.list():
        sagas.failed.retry(entry)
    sagas.send(Begin(name="completed"), message_id="begin-completed")
    sagas.send(Begin(name="early"))
    site.worker(pool="solo")

    def finished():
        states = {name: sagas.state(Case, name) for name in LOGS}
        assert {name: state and sorted(state.log) for name, state in states.items()} == LOGS
        for table in ("messages", "timeouts", "waits"):
            assert not site.sql(f"SELECT endpoint FROM celery_sagas_{table}"), table
        # One message is for another endpoint, which has no worker to store it.
        unended = "SELECT kind, state FROM celery_sagas_tasks WHERE state NOT IN ('done', 'failed')"
        assert site.sql(unended) == [("envelope", "queued")]
        return True

    site.wait_until(finished, "every stored row and queued message to be handled")
    starts = "SELECT seq FROM celery_sagas_events WHERE message_id = 'begin-completed'"
    assert len(site.sql(starts + " AND event = 'started'")) == 1


def test_format_2_opens_and_runs_to_its_end(database_url):
    stored = restoring.read("0003")
    restoring.restore_format_2(database_url, stored["rows"])
    with stored_features.harness(database_url, now=stored["now"]) as harness:
        stored_features.finish(harness)


def test_format_3_opens_and_runs_to_its_end(database_url):
    stored = restoring.read("0004")
    assert [row["state"] for row in stored["rows"]["celery_sagas_tasks"]].count("ready") == 1
    restoring.restore(database_url, "0004", stored["rows"])
    with stored_handles.harness(database_url, now=stored["now"]) as harness:
        stored_handles.finish(harness)
