"""Limits on the command line, in the console and in its API."""

import pytest
from celery import signature

from celery_sagas.console import create_console
from celery_sagas.tasks import admission
from tests.console.helpers import submit
from tests.operations.desk import open_desk


@pytest.fixture
def desk(shared_database):
    limits = {"crm/eu": {"concurrency": 1, "rate_per_share": "90/m"}}
    with open_desk(shared_database, sagas_limits=limits) as desk:
        for share in ("<acme>", "<acme>", "<acme>", None):
            desk.sagas.enqueue(signature("sync"), limit="crm/eu", share=share)
        admission.admit(desk.sagas._parts.runtime)
        yield desk


def test_the_commands_show_what_waits_and_why(desk):
    assert "concurrency 1, rate per share 90/m" in desk.run("limits", "list").stdout
    assert "<acme>" in desk.run("limits", "show", "crm/eu").stdout
    shares = desk.json("limits", "show", "crm/eu")["shares"]
    assert [(e["share"], e["queued"], e["waiting"], e["why"]) for e in shares] == [
        ("<acme>", 1, 2, "concurrency"),
        ("", 0, 1, "concurrency"),
    ]


def test_the_commands_change_a_limit_and_sign_the_change(desk):
    signed = "--actor", "ana", "--reason", "slow"
    changed = desk.run("limits", "set", "crm/eu", "--rate", "6/m", "--concurrency", "none", *signed)
    assert "now allows: rate 6/m, rate per share 90/m." in changed.stdout
    desk.run("limits", "pause", "crm/eu", "--share", "<acme>")
    assert "1 of its shares paused" in desk.run("status").stdout
    assert "still paused" in desk.run("limits", "resume", "crm/eu").stdout
    assert "concurrency 1" in desk.run("limits", "reset", "crm/eu").stdout
    [first, *rest] = desk.json("limits", "history", "crm/eu")
    assert (first["actor"], first["reason"], len(rest)) == ("ana", "slow", 3)
    assert "share '<acme>'" in desk.run("limits", "history", "crm/eu").stdout
    assert "not a rate" in desk.run("limits", "set", "crm/eu", "--rate", "x", code=2).output


def test_the_pages_show_and_change_a_limit(desk):
    client, path = create_console(desk.sagas, auth=False).test_client(), "/limits/crm/eu"
    listed = client.get("/limits").text
    assert "&lt;acme&gt;" in listed and "Waits for another task to end" in listed
    assert submit(client, path, action="set", concurrency="4", rate="").status_code == 303
    assert submit(client, path, action="pause", share="", reason="why not").status_code == 303
    limit = desk.sagas.limits.get("crm/eu")
    assert (limit.concurrency, limit.paused, limit.shares[0].share) == (4, None, "")
    assert "why not" in client.get(path).text
    refused = submit(client, path, action="set", rate="fast")
    assert (refused.status_code, "is not a rate" in refused.text) == (422, True)
    assert client.get("/limits/other").status_code == 404
    read_only = create_console(desk.sagas, auth=False, read_only=True).test_client()
    assert "<form" not in read_only.get(path).text


def test_an_operator_cannot_resume_a_share_that_is_not_paused(desk):
    client, path = create_console(desk.sagas, auth=False).test_client(), "/limits/crm/eu"
    desk.sagas.limits.pause("crm/eu", share="<acme>")

    refused = submit(client, path, action="resume", share="acme")
    assert (refused.status_code, "has no pause" in refused.text) == (422, True)
    assert "has no pause" in desk.run("limits", "resume", "crm/eu", "--share", "a", code=2).stderr
    assert submit(client, path, action="resume", share="<acme>").status_code == 303
    desk.sagas.limits.resume("crm/eu", share="<acme>")
    assert [each.changes["share"] for each in desk.sagas.limits.history("crm/eu")] == ["<acme>"] * 3


def test_the_api_shows_and_changes_a_limit(desk):
    client, path = create_console(desk.sagas, auth=False).test_client(), "/api/limits/crm/eu"
    assert client.post(f"{path}/set", json={"rate": 2, "concurrency": None}).status_code == 204
    client.post(f"{path}/pause", json={"reason": "outage"})
    [limit] = client.get("/api/limits?shares=1").json["items"]
    assert (limit["rate"], limit["concurrency"], limit["paused"]["reason"]) == (2, None, "outage")
    assert (len(limit["shares"]), limit["share_count"], limit["why"]) == (1, 2, "paused")
    client.post(f"{path}/resume", json={}), client.post(f"{path}/reset", json={})
    events = [each["event"] for each in client.get(f"{path}/history").json["items"]]
    assert events == ["limit set", "limit paused", "limit resumed", "limit reset"]
    assert client.post("/api/limits/other/pause", json={}).status_code == 404
