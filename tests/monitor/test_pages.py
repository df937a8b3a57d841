"""What the monitor's own pages say."""

import re
from datetime import timedelta

import pytest

from celery_sagas.admin.monitor import service
from celery_sagas.admin.monitor.health import Pulse
from tests.console.helpers import submit
from tests.monitor.reporting import NOW, cancelled, feed, requested, text_of
from tests.support import wait_until


def test_an_empty_message_is_listed(store, client):
    feed(store, ({}, b""))

    assert "Its body is empty." in text_of(client, "/parked")
    assert [each["body"] for each in client.get("/api/parked").json["items"]] == [""]


def test_a_long_parked_body_says_that_it_is_cut_and_can_be_had_whole(store, client):
    body = "x" * 9985 + " amqp://a:hunter2@broker " + "y" * 5000
    feed(store, ({}, body.encode()))

    [parked] = client.get("/api/parked").json["items"]
    assert (parked["is_whole"], "hunt" in parked["body"]) == (False, False)
    assert "This is only its start." in text_of(client, "/parked")
    assert client.get(f"/parked/{parked['id']}").text == body.replace("hunter2", "***")


def test_discarding_twice_succeeds_twice(store, client):
    feed(store, ({}, b"noise"))
    [parked] = client.get("/api/parked").json["items"]

    assert [submit(client, "/parked", id=parked["id"]).status_code for _ in "12"] == [303, 303]
    assert client.get("/api/parked").json["items"] == []


def test_discarding_all_spares_what_was_parked_after_the_page_was_read(store, client):
    feed(store, ({}, b"seen"))
    store.now = lambda: NOW + timedelta(seconds=2)
    [as_of] = re.findall('name="as_of" value="(.*?)"', client.get("/parked").text)
    # Its transaction had begun before the page was read.
    store.now = lambda: NOW + timedelta(seconds=1)
    feed(store, ({}, b"unseen"))

    submit(client, "/parked", as_of=as_of)

    assert [each["body"] for each in client.get("/api/parked").json["items"]] == ["unseen"]


def test_an_idle_endpoint_is_in_the_menu_the_overview_and_the_metrics(store, client):
    idle = {"EndpointName": "archive", "TimeoutId": "done"}
    feed(store, requested(), requested(**idle), cancelled(1, **idle))

    menu = re.findall('<option value="(\\w+)"', client.get("/timeouts/history").text)
    assert menu == ["archive", "billing"]
    assert "archive 0 0" in text_of(client, "/")
    assert 'pending_timeouts{endpoint="archive"} 0\n' in client.get("/metrics").text


@pytest.mark.parametrize(("late", "warned"), [(29, False), (30, True)])
def test_the_overview_soon_names_an_endpoint_that_fires_nothing(store, client, late, warned):
    feed(store, requested(DueTime=timedelta(seconds=-late)))
    Pulse(store).beat({}, 0)

    assert ("Check that it has a worker" in text_of(client, "/")) is warned


def test_every_page_says_when_the_monitor_is_behind(store, client):
    Pulse(store).beat({}, 12_000)

    assert "catching up on 12,000 reports" in text_of(client, "/timeouts")
    assert "celery_sagas_monitor_waiting_reports 12000\n" in client.get("/metrics").text


def test_a_monitor_that_waits_and_never_fails_is_a_problem(rig_on, redis_url, monkeypatch):
    monkeypatch.setattr(service, "_STUCK_SECONDS", 1)
    rig = rig_on(redis_url, "postgresql")
    rig.start()
    idle, pages = rig.mounted()
    idle.store.migrate()

    with idle.store.writing():
        rig.publish(*requested())
        wait_until(lambda: "seconds to read reports" in text_of(pages, "/"), "the banner")
