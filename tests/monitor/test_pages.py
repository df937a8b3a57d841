"""What the monitor's own pages say."""

import html
import re
from datetime import timedelta
from urllib.parse import urlencode, urljoin

import pytest

from celery_sagas.admin.monitor import service
from celery_sagas.admin.monitor.health import Pulse
from tests.console.helpers import submit
from tests.monitor.reporting import (
    NOW,
    SAGA,
    TIMEOUT,
    cancelled,
    feed,
    requested,
    rescheduled,
    text_of,
)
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


def change(client, **fields):
    return submit(client, f"/timeouts/{TIMEOUT}", expected_version=1, **fields)


def operations(client):
    return client.get("/api/operations").json["items"]


@pytest.mark.parametrize("answered", [False, True])
def test_a_form_that_is_sent_twice_makes_one_change_and_says_so_twice(store, client, answered):
    feed(store, requested())
    form = {"action": "reschedule", "by": "1d", "form_id": "one"}
    first = change(client, **form)
    if answered:
        feed(store, rescheduled(2, OperationId=operations(client)[0]["id"]))

    second = change(client, **form)

    assert (second.status_code, second.location) == (303, first.location)
    assert len(operations(client)) == 1
    assert change(client, **{**form, "form_id": "another"}).status_code == 409


def test_a_trigger_takes_the_edited_payload(store, client):
    feed(store, requested())

    change(client, action="trigger", payload='{"reminders": 7}')

    assert [(o["action"], o["payload"]) for o in operations(client)] == [
        ("trigger", '{"reminders": 7}')
    ]


@pytest.mark.parametrize(
    ("edit", "refusal"),
    [
        ('{"to": {"citty": "Rome"}}', 'no field "to.citty". Did you mean "city"?'),
        ('{"lines": [{"sku": "a"}, {"skew": "b"}]}', 'no field "lines.skew"'),
    ],
)
def test_a_field_that_the_payload_lacked_must_be_allowed(store, client, edit, refusal):
    feed(store, requested(Payload=b'{"to":{"city":"Oslo"},"lines":[{"sku":"a"}]}'))

    refused = html.unescape(change(client, action="reschedule", payload=edit).text)

    assert (refusal in refused, edit in refused, operations(client)) == (True, True, [])
    change(client, action="reschedule", payload=edit, new_fields="on")
    assert operations(client)[0]["payload"] == edit


def test_a_history_that_is_cut_says_so_and_links_to_the_rest(store, client):
    moves = (rescheduled(n, ChangedAt=timedelta(seconds=n)) for n in range(2, 201))
    feed(store, requested(), *moves)
    assert "only the latest" not in text_of(client, f"/timeouts/{TIMEOUT}")

    feed(store, rescheduled(201, ChangedAt=timedelta(hours=1)))

    assert "only the latest 200" in text_of(client, f"/timeouts/{TIMEOUT}")
    whole = client.get(f"/api/timeouts/history?saga_id={SAGA}&limit=1000").json["items"]
    assert len(whole) == 201


def test_any_id_can_be_opened_and_changed(store, client):
    ids = ["bulk", "history", "chart", "/lead", "x/../y", "-", "a?b#c", "é ü", "x/cancel"]
    feed(store, *(requested(TimeoutId=id) for id in ids))

    for address in re.findall('class="lead"><a href="(.*?)"', client.get("/timeouts").text):
        submit(client, urljoin("/", html.unescape(address)), action="cancel")

    assert sorted(each["timeout_id"] for each in operations(client)) == sorted(ids)


def test_paging_reaches_a_timeout_that_is_never_due(store, client):
    never = "9999-12-31T23:59:59.9999999+00:00"
    feed(store, *(requested(TimeoutId=id, DueTime=never) for id in "ab"))

    after = client.get("/api/timeouts?limit=1").json["next"]

    [last] = client.get("/api/timeouts", query_string={"after": after}).json["items"]
    assert last["id"] == "b"
    assert client.get("/api/timeouts?after=nonsense").status_code == 422


def test_a_form_that_meets_a_colleagues_change_keeps_what_was_typed(store, client):
    feed(store, requested())
    client.post(f"/api/timeouts/{TIMEOUT}/trigger", json={})
    typed = {"by": "17d", "payload": '{"reminders": 88}', "reason": "a long story"}

    refusal = change(client, action="reschedule", **typed)

    assert refusal.status_code == 409
    assert [text for text in typed.values() if text not in html.unescape(refusal.text)] == []


def test_discarding_one_stays_on_its_page(store, client):
    feed(store, ({}, b"1"), ({}, b"2"))
    after = client.get("/api/parked?limit=1").json["next"]

    answer = submit(client, f"/parked?{urlencode({'after': after})}", id="gone")

    assert urlencode({"after": after}) in answer.location


def test_cancelling_a_sleep_warns_first(store, client):
    feed(store, requested(TimeoutType="flow.sleep"))

    warning = submit(client, f"/timeouts/{TIMEOUT}", action="cancel")

    assert (warning.status_code, "Trigger it instead" in warning.text) == (409, True)
    assert client.get("/api/operations").json["items"] == []
    assert "sleeps on 1 of them" in text_of(client, "/timeouts/bulk?action=cancel")


def test_an_address_is_held_to_the_same_rules_as_the_consoles(store, client):
    feed(store, requested())

    for address in ("/timeouts?nmae=x", "/timeouts/bulk?nmae=x", "/operations?nmae=x"):
        assert client.get(address).status_code == 422
    assert client.get("/timeouts?due_after=2031-03-04").location.endswith("2031-03-04+UTC")
    assert client.get("/parked?done=discard").location == "/parked"
