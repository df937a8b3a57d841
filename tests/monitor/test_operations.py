from datetime import timedelta

import pytest

from celery_sagas.admin.monitor.timeouts import FleetTimeouts
from tests.monitor.reporting import (
    NOW,
    TIMEOUT,
    cancelled,
    feed,
    rejected,
    requested,
    rescheduled,
    triggered,
)
from tests.support.racing import before_the_next

URL = f"/api/timeouts/{TIMEOUT}"


@pytest.fixture(autouse=True)
def pending(store):
    feed(store, requested())


def status_of(client, operation):
    found = client.get(f"/api/operations/{operation['id'].upper()}").json
    return found["status"], found["rejection"]


def test_a_change_is_requested_until_its_report_shows_it_applied(store, client):
    answer = client.post(f"{URL}/reschedule", json={"by": "3d", "reason": "asked for time"})

    assert (answer.status_code, answer.json["due_at"]) == (202, "2031-03-08T10:00:00Z")
    assert status_of(client, answer.json) == ("requested", None)
    assert client.get(URL).json["timeout"]["version"] == 1

    feed(store, rescheduled(2, OperationId=answer.json["id"].upper()))

    assert status_of(client, answer.json) == ("applied", None)
    event = client.get(URL).json["history"][-1]
    assert (event["actor"], event["reason"]) == ("console", "asked for time")


def test_a_report_that_comes_while_a_page_is_read_is_never_shown_as_applied_too_soon(
    store, client, monkeypatch
):
    operation = client.post(f"{URL}/reschedule", json={"by": "3d"}).json
    report = rescheduled(2, OperationId=operation["id"])

    before_the_next(monkeypatch, FleetTimeouts, "operations", lambda: feed(store, report))
    detail = client.get(URL).json

    assert [each["status"] for each in detail["operations"]] == ["applied"]
    assert detail["timeout"]["version"] == 2


def test_a_rejected_change_shows_the_reason_and_frees_the_timeout(store, client):
    operation = client.post(f"{URL}/cancel", json={}).json

    feed(store, rejected("VersionMismatch", OperationId=operation["id"]))

    assert status_of(client, operation) == ("rejected", "VersionMismatch")
    assert "something else changed the timeout first" in client.get("/operations").text
    assert client.post(f"{URL}/cancel", json={}).status_code == 202


@pytest.mark.parametrize("step", [1, -1])
def test_a_change_that_was_applied_stays_so_when_a_copy_is_rejected(store, client, step):
    operation = client.post(f"{URL}/cancel", json={}).json
    answers = [cancelled(1, OperationId=operation["id"]), rejected(OperationId=operation["id"])]

    for answer in answers[::step]:
        feed(store, answer)

    assert status_of(client, operation) == ("applied", None)


def test_a_second_change_is_refused_until_the_first_is_unanswered(store, client):
    first = client.post(f"{URL}/trigger", json={}).json

    store.now = lambda: NOW + timedelta(minutes=9, seconds=59)
    refusal = client.post(f"{URL}/cancel", json={})
    assert (refusal.status_code, refusal.json["reason"]) == (409, "ChangeUnderWay")

    store.now = lambda: NOW + timedelta(minutes=10)
    assert status_of(client, first) == ("unanswered", None)
    assert client.get("/api/status").json["unanswered"] == 1
    assert client.post(f"{URL}/cancel", json={}).status_code == 202


def test_a_stale_version_or_an_ended_timeout_is_a_conflict(store, client):
    feed(store, rescheduled(2))
    stale = client.post(f"{URL}/cancel", json={"expected_version": 1})
    feed(store, triggered(2))
    gone = client.post(f"{URL}/cancel", json={"expected_version": 2})

    assert (stale.status_code, stale.json["reason"]) == (409, "VersionMismatch")
    assert (gone.status_code, gone.json["reason"]) == (409, "TimeoutNotFound")
    assert client.get("/api/operations").json["items"] == []


def test_bad_input_is_explained_and_stores_nothing(client):
    for body, cause in [
        ({}, "Give a new due time"),
        ({"at": "03/04/2031"}, "ambiguous"),
        ({"at": "2031-03-04 10:00"}, "no time zone"),
        ({"at": "now", "by": "1d"}, "not both"),
        ({"payload": "{oops"}, "not JSON"),
        ({"payload": "[]"}, "JSON object"),
        ({"payload": ""}, "has 0 bytes"),
        ({"payload": {"text": "x" * 2**20}}, "1,048,576"),
        ({"by": "1d", "expected_version": -1}, "expected_version"),
        ({"by": "1d", "version": 1}, "version: no such field"),
    ]:
        answer = client.post(f"{URL}/reschedule", json=body)
        assert (answer.status_code, cause in answer.json["error"]) == (422, True), answer.json
    assert client.get("/api/operations").json["items"] == []


def test_an_unknown_timeout_is_not_found(client):
    for id in ("missing", "nul%00", "x" * 300):
        assert client.get(f"/api/timeouts/{id}").status_code == 404
        assert client.post(f"/api/timeouts/{id}/cancel", json={}).status_code == 404


def test_pages_neither_skip_nor_repeat_timeouts_that_are_due_together(store, client):
    feed(store, *(requested(TimeoutId=f"t{n}", EndpointName="shop") for n in range(7)))
    for path in ("/api/timeouts", "/api/timeouts/history"):
        ids, query = [], {"endpoint": "shop", "limit": 3}
        while True:
            page = client.get(path, query_string=query).json
            ids += [item.get("timeout_id") or item["id"] for item in page["items"]]
            if not page["next"]:
                break
            query["after"] = page["next"]
        assert sorted(ids) == [f"t{n}" for n in range(7)]


def test_a_parked_message_keeps_its_cause_and_body_until_discarded(store, client):
    noise = ({"Authorization": "Bearer hunter2"}, b"amqp://app:hunter2@broker \xff")
    feed(store, noise, noise)

    [parked] = client.get("/api/parked").json["items"]
    assert "EnclosedMessageTypes is missing" in parked["error"]
    assert parked["body"] == "amqp://app:***@broker \\xff"
    assert "hunter2" not in client.get("/parked").text

    assert client.post(f"/api/parked/{parked['id']}/discard", json={}).status_code == 204
    assert client.get("/api/parked").json["items"] == []
