import json
import re
from datetime import timedelta

import pytest

from celery_sagas.admin.console.web import bulk_pages
from celery_sagas.console import create_console
from celery_sagas.operations import bulk
from tests.console.billing import Extended, Invoice, Issued, Paid
from tests.console.helpers import DUE, check_of, fail, issue


def test_a_timeout_is_found_moved_and_its_history_says_who_and_why(site):
    client = create_console(site.sagas, password="secret").test_client()
    login, timeout = {"auth": ("ann", "secret")}, issue(site)
    query = {"key": timeout.key, "type": "CheckPayment"}
    [listed] = client.get("/api/timeouts", query_string=query, **login).json["items"]
    url = f"/api/timeouts/{listed['id'].upper()}"

    change = {"by": "3d", "payload": {"note": "new"}, "expected_version": 1, "reason": "asked"}
    answer = client.post(f"{url}/reschedule", json=change, **login)

    assert (answer.status_code, answer.json["version"]) == (200, 2)
    moved = site.sagas.timeouts.get(timeout.id)
    assert (moved.due_at, moved.message.note) == (DUE + timedelta(days=3), "new")
    last = client.get(url, **login).json["history"][-1]
    assert (last["kind"], last["actor"], last["reason"]) == ("rescheduled", "ann", "asked")
    assert client.get("/api/timeouts/history", query_string=query, **login).json["items"][0] == last


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"by": "1d", "expected_version": 7}, 409, "VersionMismatch"),
        ({"at": "03/04/2091"}, 422, "ambiguous"),
        ({"at": "2091-03-04 10:00"}, 422, "no time zone"),
        ({"payload": {"note": 5}}, 422, "note"),
        ({"payload": "{oops"}, 422, "JSON"),
        ({"by": "1d", "expectedVersion": 1}, 422, "expectedVersion: no such field"),
        ([], 422, "The body"),
    ],
)
def test_a_refused_change_says_why_and_changes_nothing(site, client, body, status, cause):
    timeout = issue(site)

    answer = client.post(f"/api/timeouts/{timeout.id}/reschedule", json=body)

    assert (answer.status_code, cause in answer.json["error"]) == (status, True), answer.json
    assert site.sagas.timeouts.get(timeout.id) == timeout


def test_trigger_fires_and_cancel_removes(site, client):
    fired, dropped = issue(site), issue(site)

    assert client.post(f"/api/timeouts/{fired.id}/trigger", json={}).status_code == 200
    assert client.post(f"/api/timeouts/{dropped.id}/cancel", json={}).status_code == 204

    site.wait_until(lambda: site.sagas.state(Invoice, fired.key).checks == ["first"])
    assert check_of(site, dropped.key) is None
    again = client.post(f"/api/timeouts/{dropped.id}/cancel", json={})
    assert (again.status_code, again.json["reason"]) == (409, "TimeoutNotFound")


def test_a_saga_shows_its_state_timeouts_and_timeline(site, client):
    timeout = issue(site)

    detail = client.get(
        "/api/sagas/find", query_string={"saga": "Invoice", "key": timeout.key}
    ).json

    assert json.loads(detail["state"]) == {"number": timeout.key, "checks": []}
    assert [each["type"] for each in detail["timeouts"]["items"]] == ["CheckPayment", "WriteOff"]
    assert "started" in [event["kind"] for event in detail["timeline"]]
    assert client.get(f"/api/sagas/{timeout.saga_id}").json == detail
    assert client.get(f"/api/sagas?key={timeout.key}").json["items"] == [detail["saga"]]


def test_a_message_that_waits_for_its_saga_can_be_found(site, client):
    site.sagas.send(Paid(number="early"))

    site.wait_until(lambda: client.get("/api/sagas?status=pending&key=early").json["items"])

    [held] = client.get("/api/sagas/find?saga=Invoice&key=early").json["messages"]
    assert (held["type"], held["status"]) == ("Paid", "held")
    assert "held until it does" in client.get("/sagas/find?saga=Invoice&key=early").text


def test_a_failed_message_is_edited_and_retried(site, client):
    timeout = issue(site)
    url = f"/api/failed/{fail(site, timeout.key).id}"
    assert "postgresql://app:***@db" in client.get(url).json["error"]

    assert client.post(f"{url}/retry", json={"body": {"days": "two"}}).status_code == 422
    fixed = {"number": timeout.key, "days": 2}
    assert client.post(f"{url}/retry", json={"body": fixed}).status_code == 204

    site.wait_until(lambda: check_of(site, timeout.key).due_at == DUE + timedelta(days=2))
    assert client.get(url).status_code == 404


def test_a_failed_message_is_changed_only_as_it_was_seen_whatever_its_id(site, client):
    number = issue(site).key
    site.sagas.send(Extended(number=number, days=-1), message_id="x/../y")
    site.wait_until(lambda: site.sagas.failed.get("x/../y"))
    site.sagas.send(Paid(number=number))
    site.wait_until(lambda: not site.sagas.state(Invoice, number))
    odd = {"query_string": {"exact_id": "x/../y"}}
    seen = client.get("/api/failed/-", **odd).json

    refused = [
        client.post("/api/failed/-/retry", json=body, **odd).json["reason"]
        for body in ({}, {"expected_failed_at": seen["stored_at"]})
    ]

    assert (seen["dropped_by"], refused) == (f"Invoice {number}", ["SagaEnded", "VersionMismatch"])
    exact = {"entry": seen["entry"], "expected_failed_at": seen["failed_at"]}
    assert client.post("/api/failed/-/discard", json=exact, **odd).status_code == 204


def test_failed_messages_are_discarded_by_filter_as_of_the_preview(site, client):
    number = issue(site).key
    fail(site, number)
    preview = client.post("/api/failed/bulk/preview", json={"error": number}).json
    later = fail(site, number)

    change = {"error": number, "action": "discard", "as_of": preview["as_of"]}
    progress = client.post("/api/failed/bulk", json=change).json

    assert (preview["count"], progress["changed"], progress["done"]) == (1, 1, True)
    left = client.get("/api/failed", query_string={"error": number}).json["items"]
    assert [entry["id"] for entry in left] == [later.id]
    assert client.post(f"/api/failed/{later.id}/discard", json={}).status_code == 204


def test_a_bulk_change_that_takes_several_requests_moves_each_timeout_once(
    site, client, monkeypatch
):
    monkeypatch.setattr(bulk_pages, "SLICE_SECONDS", 0)
    monkeypatch.setattr(bulk, "BATCH", 2)
    due = DUE.replace(year=2080)
    site.sagas.send_many([Issued(number=f"bulk-{n}", due=due) for n in range(3)])
    change = {"due_after": "2080-01-01 UTC", "due_before": "2081-01-01 UTC"}
    change |= {"action": "reschedule", "by": "1d"}
    preview = lambda: client.post("/api/timeouts/bulk/preview", json=change).json  # noqa: E731
    site.wait_until(lambda: preview()["count"] == 3)
    confirmed = {**change, "as_of": preview()["as_of"]}

    answers = [client.post("/api/timeouts/bulk", json=confirmed).json for _ in range(3)]

    assert [(each["changed"], each["done"]) for each in answers] == [
        (2, False),
        (1, True),
        (0, True),
    ]
    stored = client.get(f"/api/bulk/{answers[0]['id']}").json
    assert (stored["status"], stored["changed"], stored["total"]) == ("done", 3, 3)
    assert (preview()["count"], preview()["already_done"]) == (0, 3)
    assert {check_of(site, f"bulk-{n}").due_at for n in range(3)} == {due + timedelta(days=1)}


def test_a_misspelt_filter_is_refused_rather_than_ignored(client):
    change = {"action": "cancel", "as_of": "2091-01-01T00:00Z", "kee": "A-1"}

    assert client.post("/api/timeouts/bulk", json=change).json["error"] == "kee: no such field."
    assert client.get("/api/timeouts?kee=A-1").status_code == 422


def test_metrics_show_a_backlog_that_no_worker_takes(deploy, sqlite_url):
    site = deploy("tests.console.billing", sqlite_url, "memory://")
    site.sagas.send_many([Paid(number="A-1"), Paid(number="A-2")])

    text = create_console(site.sagas, auth=False).test_client().get("/metrics").text

    line = rf'^celery_sagas_(\w+){{endpoint="{site.endpoint}"}} (\S+)$'
    figures = {name: float(value) for name, value in re.findall(line, text, re.MULTILINE)}
    assert figures.pop("oldest_unhandled_seconds") > 0
    assert figures.pop("backlog_messages") == 2
    assert figures["failed_messages"] == figures["timeout_lateness_seconds"] == 0


def test_the_openapi_description_covers_every_route_and_resolves(idle_site):
    app = create_console(idle_site.sagas, auth=False)
    answer = app.test_client().get("/api/openapi.json")

    served = {re.sub("<.*>", "{id}", rule.rule) for rule in app.url_map.iter_rules()}
    routes = {path for path in served if path.startswith("/api/")} - {"/api/", "/api/openapi.json"}
    assert set(answer.json["paths"]) == routes
    referenced = set(re.findall(r'#/components/schemas/([^"]+)', answer.text))
    assert {"Timeout", "Page_Timeout_"} <= referenced <= set(answer.json["components"]["schemas"])


def test_the_openapi_description_says_which_parameters_and_bodies_are_required(idle_site):
    paths = (
        create_console(idle_site.sagas, auth=False)
        .test_client()
        .get("/api/openapi.json")
        .json["paths"]
    )

    def parameters(path):
        return {each["name"]: each["required"] for each in paths[path]["get"]["parameters"]}

    assert parameters("/api/sagas/find") == {"saga": True, "key": True}
    assert parameters("/api/failed/{id}") == {"id": True, "entry": False, "exact_id": False}
    bodies = ("/api/timeouts/bulk", "/api/timeouts/{id}/cancel")
    assert [paths[path]["post"]["requestBody"]["required"] for path in bodies] == [True, False]
