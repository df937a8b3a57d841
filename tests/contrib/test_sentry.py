"""The real SDK in a real worker. Importing it here would patch Celery for every other test."""

import json

import pytest
import sqlalchemy as sa
from kombu import Connection

from tests.contrib.watched_app import SENTRY_VARIABLE, Pay, Shrug, quadruple
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed
from tests.tasks.work import Journal


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentry")
    with fresh_database("postgresql") as url:
        url = sa.make_url(url)
        url = url.set(password=url.password or "hunter2")
        with deployed(
            "tests.contrib.watched_app",
            url.render_as_string(hide_password=False),
            server_url("redis"),
            sagas_retry_delays=[0.05],
        ) as site:
            site.password = url.password
            orders = {"fine": 0, "recovers": 4, "doomed": 99, "late": 0}
            site.ids = {o: site.sagas.send(Pay(order=o, fails=n)) for o, n in orders.items()}
            site.ids["shrug"] = site.sagas.send(Shrug())
            with Connection(site.broker_url) as connection:
                connection.Producer().publish("junk", routing_key=site.endpoint)
            site.refused_id = site.sagas.enqueue(site.app.signature("x", serializer="unheard-of"))
            worker = site.worker(concurrency=1, env={SENTRY_VARIABLE: str(folder)})
            unfinished = "select 1 from celery_sagas_messages where failed_at is null"
            site.wait_until(lambda: len(site.sagas.failed.list()) == 4 and not site.sql(unfinished))
            site.quadrupled = quadruple.delay(3).get(120)
            assert worker.process.stop() == 0
            site.events = [entry["event"] for entry in Journal(folder).entries("event")]
            site.log = worker.logs()
            yield site


def event_for(site, type_name):
    [event] = [e for e in site.events if e["transaction"] == f"{site.endpoint}.{type_name}"]
    return event


def test_a_task_that_sentry_has_wrapped_is_given_only_its_own_arguments(site):
    assert site.quadrupled == 12


def test_each_failed_message_is_one_event_and_a_retried_attempt_is_none(site):
    reported = [event["tags"]["sagas.message_id"] for event in site.events]
    failed = [entry.id for entry in site.sagas.failed.list()]
    assert sorted(reported) == sorted([*failed, site.ids["shrug"]])
    assert site.ids["recovers"] not in failed


def test_the_event_has_the_handlers_frames_and_names_its_saga(site):
    event = event_for(site, "Pay")
    [raised] = event["exception"]["values"]
    assert (raised["type"], raised["mechanism"]["handled"]) == ("ZeroDivisionError", False)
    frames = [frame["function"] for frame in raised["stacktrace"]["frames"]]
    assert frames[-2:] == ["pay", "charge_card"]
    assert (event["tags"]["sagas.saga"], event["tags"]["sagas.key"]) == ("Payment", "doomed")
    assert event["extra"]["attempts"] == 6
    assert event_for(site, "Due")["tags"]["sagas.key"] == "late"


def test_the_event_has_its_own_handlers_tags_and_breadcrumbs_and_no_others(site):
    event = event_for(site, "Pay")
    assert [name for name in event["tags"] if name.startswith("seen.")] == ["seen.doomed"]
    crumbs = [each for each in event["breadcrumbs"]["values"] if each.get("category") == "shop"]
    assert [each["message"] for each in crumbs] == ["charging doomed"]


def test_failures_outside_handlers_are_reported_too(site):
    assert event_for(site, "x")["exception"]["values"][-1]["type"] == "SerializerNotInstalled"
    junk = event_for(site, "Envelope")
    assert junk["message"].startswith("Envelope is in the failed list. It cannot be decoded")
    assert junk["fingerprint"] == ["celery_sagas", site.endpoint, "unreadable", "Envelope"]


def test_the_log_has_the_traceback_once(site):
    assert f"Pay {site.ids['doomed']} is in the failed list. ZeroDivisionError" in site.log
    assert site.log.count("in charge_card") == 1


def test_the_frames_variables_hold_no_password(site):
    assert all(
        "vars" in f
        for f in event_for(site, "Pay")["exception"]["values"][0]["stacktrace"]["frames"]
    )
    assert site.password not in json.dumps(site.events)
