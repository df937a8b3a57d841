import json
from datetime import timedelta

import pytest

from celery_sagas.console import create_console
from tests.operations.orders import Do, Gossip, Order, Placed


def events(shop, key="7"):
    return [entry["event"] for entry in shop.json("journal", "Order", key)]


@pytest.mark.every_database
def test_the_story_has_bodies_changes_failures_and_links(shop):
    shop.handle(Placed(id="7"), Do(id="7", what="remind"))
    shop.handle(Do(id="7", what="fail"))
    [timeout] = shop.sagas.timeouts.list()
    shop.run("timeouts", "trigger", timeout.id, "--actor", "bo")
    shop.work()

    _, asked, parked, brought, fired = shop.json("journal", "Order", "7")

    assert (asked["changes"], json.loads(asked["body"])["what"]) == (
        {"notes": ["remind"]},
        "remind",
    )
    assert asked["effects"][0]["id"] == brought["timeout_id"] == fired["timeout_id"] == timeout.id
    assert parked["failure_entry"] == shop.json("failed", "list")[0]["entry"]
    assert "triggered    Weekly  by bo" in shop.run("journal", "Order", "7").stdout
    assert "0 9 * * MON in Europe/Berlin" in shop.run("timeouts", "list").stdout
    assert "earlier entries" in shop.run("journal", "Order", "7", "--limit", "2").stderr


@pytest.mark.every_database
def test_a_story_is_paged_whole(shop):
    shop.handle(Placed(id="7"))
    shop.handle(Do(id="7", what="remind"))
    assert events(shop) == (before := ["started", "handled"])
    shop.run("pause", "Order", "7")
    shop.run("resume", "Order", "7")
    client = create_console(shop.sagas, auth=False).test_client()

    for limit in (1, 2, 3):
        seen, query = [], {"saga": "Order", "key": "7", "limit": limit}
        while query.get("after", True):
            page = client.get("/api/sagas/journal", query_string=query).json
            seen, query["after"] = seen + [e["event"] for e in page["items"]], page["next"]
        assert seen[::-1] == [*before, "paused", "resumed"]


@pytest.mark.every_database
def test_a_failed_message_is_found_by_its_saga_even_if_that_never_started(shop):
    odd = 'a%"\\\0'
    shop.handle(*(Placed(id=key, invoice="bad") for key in ("a", "A", odd)))

    for key in ("a", "A", odd):
        assert [each["key"] for each in shop.json("failed", "list", "--key", key)] == [key]
        shown = shop.json("show", "Order", key)
        assert (shown["status"], len(shown["messages"])) == ("unstarted", 1)
    assert [len(shop.json("failed", "list", "--saga", s)) for s in ("Order", "Shipment")] == [3, 0]
    shop.run("erase", "Order", "a")
    assert (events(shop, "a"), len(shop.json("failed", "list"))) == (["erased"], 2)


def test_what_a_paused_saga_keeps_is_neither_early_nor_overdue(shop):
    shop.handle(Placed(id="7"), Do(id="7", what="remind"))
    shop.run("pause", "order", "7")
    shop.handle(Do(id="7", what="later"))
    shop.set_clock(shop.ops.now() + timedelta(days=8))

    shown, status = shop.json("show", "Order", "7"), shop.json("status")

    assert (shown["status"], shown["timeouts"][0]["overdue"]) == ("paused", False)
    assert [(m["status"], m["awaits"], m["until"]) for m in shown["messages"]] == [
        ("kept", [], None)
    ]
    assert (status["held"], status["kept"], status["paused_sagas"]) == (0, 1, 1)
    assert shop.json("list", "--status", "pending") == []


def test_an_edit_takes_values_as_typed_and_refuses_what_does_not_fit(shop):
    shop.handle(Placed(id="7"))
    seen = str(shop.json("show", "Order", "7")["version"])
    sets = "--set", "invoice=1042", "--set", "total = 5", "--set", 'notes=["a"]'

    shop.run("edit", "Order", "7", *sets, "--expected-version", seen)

    for arguments, code, cause in [
        (("--set", "total=6", "--expected-version", seen), 1, "VersionMismatch"),
        (("--set", "totl=6"), 2, '"total"'),
        (("--set", "total=six"), 2, "total"),
        (("total=6",), 2, "--set"),
        (("--state", '{"id": "8"}'), 2, "key"),
        ((), 2, "either"),
    ]:
        assert cause in shop.run("edit", "Order", "7", *arguments, code=code).stderr
    assert shop.sagas.state(Order, "7") == Order(id="7", invoice="1042", total=5, notes=["a"])


@pytest.mark.every_database
def test_many_are_changed_as_previewed(shop):
    shop.handle(*(Placed(id=key, invoice="I-1") for key in "abc"), Placed(id="d"))
    client = create_console(shop.sagas, auth=False).test_client()
    shop.run("terminate", "--yes", code=2)
    shop.run("edit", "--saga", "Order", "--set", "total=x", "--dry-run", code=2)
    assert "Would pause 4 sagas." in shop.run("pause", "--all", "--dry-run").stdout
    assert "Paused 3 sagas." in shop.run("pause", "--where", "invoice=I-1", "--yes").stdout
    shop.run("edit", "--saga", "Order", "--status", "paused", "--set", "total=9", "--yes")
    assert [shop.sagas.state(Order, key).total for key in "ad"] == [9, 0]
    assert "Resumed 3 sagas" in shop.run("resume", "--all", "--shift-timeouts", "--yes").stdout

    change = {"action": "terminate", "saga": "Order"}
    preview = client.post("/api/sagas/bulk/preview", json=change).json
    shop.handle(Do(id="b", what="moved on"), Placed(id="e"))
    done = client.post("/api/sagas/bulk", json={**change, "as_of": preview["as_of"]}).json

    assert (preview["count"], done["changed"]) == (4, 3)
    assert [each["key"] for each in shop.json("list", "--status", "live")] == ["b", "e"]


@pytest.mark.every_database
def test_a_saga_that_comes_to_match_after_the_preview_is_left_alone(shop):
    shop.handle(Placed(id="a"), Placed(id="b"), Do(id="b", what="charge"))
    shop.start_task("b")
    client, as_of = create_console(shop.sagas, auth=False).test_client(), shop.ops.now().isoformat()
    shop.run("pause", "Order", "a")
    shop.run("abort", "Order", "b")

    for change in ({"action": "resume"}, {"action": "terminate", "status": "aborting"}):
        for moment, changed in ((as_of, 0), (shop.ops.now().isoformat(), 1)):
            answer = client.post("/api/sagas/bulk", json={**change, "as_of": moment})
            assert answer.json["changed"] == changed


@pytest.mark.every_database
def test_erasing_leaves_nothing_of_a_saga_in_stored_bulk_changes(shop):
    shop.handle(Placed(id="ann@x", invoice="secret"), Placed(id="bo@x"))
    for selection in (("--key", " ann@x"), ("--where", "invoice=secret"), ("--key", "bo@x")):
        shop.run("edit", "--saga", "Order", *selection, "--set", "total=1", "--yes")
    shop.run("edit", "--saga", "Order", "--key", "ann@x", "--set", "invoice=secret-2", "--yes")

    assert "Erased 1 saga." in shop.run("erase", "--key", "ann@x", "--yes").stdout

    stored = shop.run("bulk", "list", "--json").stdout
    assert [each in stored for each in ("ann@x", "secret", "bo@x")] == [False, False, True]
    assert "secret" not in shop.run("journal", "Order", "ann@x").stdout


@pytest.mark.every_database
def test_events_that_nobody_received_are_listed(shop):
    for text in ("old", "new"):
        shop.sagas.publish(Gossip(text=text))
        shop.work()
    client = create_console(shop.sagas, auth=False).test_client()

    first = client.get("/api/unreceived?limit=1").json
    second = client.get("/api/unreceived", query_string={"after": first["next"]}).json

    bodies = [json.loads(each["body"]) for each in first["items"] + second["items"]]
    assert bodies == [{"text": "new"}, {"text": "old"}]
    assert [len(shop.json("unreceived", "--type", name)) for name in ("Gossip", "Do")] == [2, 0]
    assert "Gossip" in client.get("/unreceived").text


def test_erasing_says_what_it_had_to_leave(shop):
    shop.handle(Placed(id="7"))
    shop.sagas.handler(audit)
    shop.sagas.send(Do(id="7", what="shared"))

    assert "another receiver still needs them: 1." in shop.run("erase", "Order", "7").stderr


def audit(message: Do, ctx):
    pass
