from datetime import timedelta

import pytest

from celery_sagas.console import create_console
from celery_sagas.engine.rows import WorkerRow
from tests.operations.desk import open_desk
from tests.operations.orders import Do, Order, Placed


def charging(shop, what="charge"):
    shop.handle(Placed(id="7"), Do(id="7", what=what))
    return shop.json("calls", "list", "--key", "7")[-1]


@pytest.mark.every_database
def test_a_call_is_listed_counted_and_resolved(shop):
    call, client = charging(shop), create_console(shop.sagas, auth=False).test_client()
    assert (call["task"], call["status"], bool(call["deadline"])) == ("charge", "queued", True)
    assert "TaskFailed" not in shop.run("show", "Order", "7").stdout
    status, metrics = shop.json("status"), client.get("/metrics").text
    assert (status["calls"]["queued"]["count"], status["delayed"]) == (1, 0)
    assert f'_calls{{endpoint="{shop.site.endpoint}",status="queued"}} 1' in metrics
    assert "oldest queued call" in shop.run("status", "--max-call-age", "0s", code=1).stdout
    assert shop.json("calls", "list", "--older-than", "1h") == []
    assert (
        "double quotes" in shop.run("calls", "resolve", call["id"], "--result", "x", code=2).stderr
    )

    shop.run(
        "calls", "resolve", call["id"].upper(), "--result", "42", "--reason", "seen at the bank"
    )
    shop.work()

    assert shop.sagas.state(Order, "7").total == 42
    story = shop.run("journal", "Order", "7").stdout
    assert "reason: seen at the bank" in story
    assert "charge  succeeded" in story
    assert client.get(f"/api/calls/{call['id']}").json["status"] == "succeeded"
    assert client.post(f"/api/calls/{call['id']}/fail", json={}).status_code == 422
    shop.run("calls", "show", "nothing", code=1)


def test_an_enqueued_or_scheduled_task_is_listed_and_can_be_cancelled(shop):
    client, task = create_console(shop.sagas, auth=False).test_client(), shop.site.app.signature
    ids = shop.sagas.enqueue(task("mail")), shop.sagas.schedule(task("digest"), delay=3600)

    listed = [(each["id"], each["status"]) for each in shop.json("calls", "list")]
    assert listed == list(zip(ids, ("queued", "scheduled"), strict=True))
    for id, name in zip(ids, ("mail", "digest"), strict=True):
        assert id in client.get("/calls").text and name in client.get(f"/calls/{id}").text
        assert client.post(f"/api/calls/{id}/fail", json={}).status_code == 204
    assert (shop.sagas.calls.list(), shop.sagas.schedules.list()) == ([], [])


@pytest.mark.every_database
def test_an_abort_says_what_it_waits_for_at_each_step(shop):
    id, client = charging(shop)["id"], create_console(shop.sagas, auth=False).test_client()

    def waits():
        shop.work()
        return shop.json("show", "Order", "7")["waits_for"]

    shop.start_task("7")
    assert shop.run("abort", "Order", "7").stdout == "Order 7 is aborting.\n"
    assert waits() == ["the task charge to report, which is running"]
    assert [each["key"] for each in shop.json("list", "--status", "aborting")] == ["7"]
    client.post(f"/api/calls/{id}/resolve", json={"result": 1})
    assert waits() == ["the undo refund to report"]
    shop.run("calls", "fail", id, "--error", "bank closed")
    assert waits() == ["a decision on the undo refund, which failed"]
    failure = client.get(f"/api/failed/{shop.json('calls', 'show', id)['failure_id']}").json
    assert failure["call_id"] == id
    shop.run("calls", "retry", id)
    shop.run("calls", "resolve", id)
    assert waits() == []
    found = [len(shop.json("list", "--status", s)) for s in ("aborted", "ended", "completed")]
    assert found == [1, 1, 0]


def test_a_parent_and_its_child_name_each_other_also_after_they_end(shop):
    child, client = '["7","7"]', create_console(shop.sagas, auth=False).test_client()
    assert charging(shop, "ship")["child"]["key"] == child
    assert shop.json("show", "Shipment", "7,7")["parent"]["key"] == "7"
    shop.run("abort", "Order", "7")
    shop.work()

    assert shop.json("show", "Shipment", "7,7")["status"] == "aborted"
    assert f"-> child Shipment {child}" in shop.run("journal", "Order", "7").stdout
    page = client.get("/sagas/find?saga=Shipment&key=7,7").text
    assert 'href="/sagas/find?saga=Order&amp;key=7"' in page
    assert "celery_sagas." not in page


@pytest.mark.every_database
def test_status_says_when_no_worker_runs(shop):
    client, now = create_console(shop.sagas, auth=False).test_client(), shop.ops.now()

    def check_in(name, serves, life):
        with shop.sagas._parts.runtime.connect() as store:
            row = WorkerRow(name, [], serves, now, now + timedelta(hours=life))
            store.workers.check_in(row)
        return shop.json("status")["workers"], "No worker is running" in client.get("/").text

    assert "No worker is running" in shop.run("status").stdout
    assert check_in("tasks only", False, 1) == (0, True)
    assert check_in("sagas", True, 1) == (1, False)
    assert check_in("sagas", True, 0) == (0, True)


def test_check_says_where_lost_tasks_run_again_and_names_a_limit_that_is_gone(
    shop, shared_database
):
    def findings(desk):
        return [(f["level"], f["message"]) for f in desk.json("check") if f["check"] == "calls"]

    shop.handle(Placed(id="7"), *[Do(id="7", what="sync")] * 3)
    [(level, advice)] = findings(shop)
    assert (level, "workers take leases" in advice) == ("ok", True)
    settings = {"sagas_endpoint": shop.site.endpoint, "sagas_leased_queues": "*"}
    with open_desk(shared_database, shop.site.module, **settings) as later:
        (level, warning), (_, advice) = findings(later)
    assert (level, 'no "crm"' in warning, "only on: *" in advice) == ("warning", True, True)
