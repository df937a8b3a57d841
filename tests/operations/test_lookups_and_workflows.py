from datetime import timedelta

from celery import signature

from celery_sagas import Flow, workflow
from celery_sagas.console import create_console
from tests.operations import orders
from tests.operations.desk import DUE, open_desk
from tests.operations.orders import Applied, Approved, Placed, Settled


def findings(desk, check, code=0):
    return [
        (f["level"], f["message"]) for f in desk.json("check", code=code) if f["check"] == check
    ]


def test_sagas_are_found_by_a_lookup_once_they_are_indexed(shop):
    shop.handle(Placed(id="7", invoice="I=1"), Placed(id="8", invoice="I-2"))
    for change in ("UPDATE celery_sagas_sagas SET meta = '{}'", "DELETE FROM celery_sagas_lookups"):
        shop.site.sql(f"{change} WHERE endpoint = :e", e=shop.site.endpoint)
    [(level, advice)] = findings(shop, "lookups")
    assert (level, "sagas reindex Order" in advice) == ("warning", True)
    assert "sagas reindex" in shop.run("list", "--where", "invoice=I=1", code=1).stderr

    assert "Indexed 2 Order sagas by invoice." in shop.run("reindex").stdout

    assert findings(shop, "lookups")[0][0] == "ok"
    assert [each["key"] for each in shop.json("list", "--where", "invoice = I=1")] == ["7"]
    for bad in ("total=1", "invoice"):
        assert ": invoice." in shop.run("list", "--where", bad, code=2).stderr
    client = create_console(shop.sagas, auth=False).test_client()
    for typed in ("I-2", "invoice=I-2"):
        page = client.get("/sagas", query_string={"key": typed}, follow_redirects=True).text
        assert (">8</a>" in page, ">7</a>" in page) == (True, False)


def test_a_message_held_for_a_lookup_is_shown_in_plain_words(shop):
    shop.handle(Settled(invoice="I-9"))
    client = create_console(shop.sagas, auth=False).test_client()

    shown = [
        shop.run("list", "--saga", "Order").stdout,
        shop.run("show", "Order", "I-9").stdout,
        client.get("/sagas").text,
        client.get("/sagas/find?saga=Order&key=I-9&lookup=invoice").text,
    ]
    shop.set_clock(shop.ops.now() + timedelta(hours=2))
    shop.work()
    shown += [shop.run("failed", "list", "--saga", "Order").stdout, client.get("/failed").text]

    assert [("whose invoice is I-9" in text, "~" in text) for text in shown] == [(True, False)] * 6


def test_scheduled_tasks_are_listed_moved_triggered_and_cancelled(shop):
    shop.sagas.schedule(signature("nightly"), cron="0 3 * * *", zone="UTC", key="a/b")
    id = shop.sagas.schedule(signature("once"), at=DUE)
    client = create_console(shop.sagas, auth=False).test_client()
    assert "0 3 * * * in UTC" in shop.run("schedules", "list").stdout
    first = client.get("/api/schedules?limit=1").json
    rest = client.get("/api/schedules", query_string={"after": first["next"]}).json
    assert [each["task"] for each in first["items"] + rest["items"]] == ["nightly", "once"]

    shop.run("schedules", "reschedule", id, "--by", "1d")
    shop.run("schedules", "reschedule", id, code=2)
    client.post("/api/schedules/a/b/trigger", json={})

    assert shop.sagas.schedules.get(id).due_at == DUE + timedelta(days=1)
    assert shop.sagas.schedules.get("a/b").due_at <= shop.ops.now()
    assert "every occurrence" in shop.run("schedules", "cancel", "a/b").stderr
    shop.run("schedules", "trigger", "a/b", code=1)


def lend(shop):
    shop.handle(Applied(loan="L1"), Applied(loan="L2"))
    shop.run("calls", "resolve", shop.json("calls", "list", "--key", "L1")[0]["id"])
    shop.work()


def test_a_workflow_shows_its_steps_and_where_it_waits(shop):
    lend(shop)

    shown = shop.json("show", "lending", "L1")

    steps = [step["text"] for step in shown["workflow"]["steps"]]
    assert steps == ["started by Applied", 'step "record" ran', 'call "score" succeeded']
    [wait] = shown["workflow"]["waits"]
    assert wait.startswith('receive "Approved" "approval" at tests/operations/orders.py:')
    text = shop.run("show", "lending", "L1").stdout
    assert (f"waits for {wait}" in text, "flow_tail" in text, shown["state"]) == (True, False, None)
    assert "workflow" in shop.run("edit", "lending", "L1", "--set", "loan=1", code=2).stderr
    diagram = shop.run("diagram", "lending").stdout
    assert [e in diagram for e in ('"Approved"', '"score"', '"Gossip"', "Sleep")] == [1, 1, 1, 0]


def test_check_names_the_instances_that_new_code_does_not_match(shop, shared_database):
    @workflow(key="loan", receives=[Approved], name="lending")
    async def changed(flow: Flow, applied: Applied):
        await flow.step(orders.record, applied.loan)
        await orders.vet(flow)
        await flow.sleep(60)

    lend(shop)
    orders.steps_run.clear()
    assert {findings(shop, each)[0][0] for each in ("workflows", "stored types")} == {"ok"}
    same_endpoint = {"sagas_endpoint": shop.site.endpoint}
    with open_desk(shared_database, "tests.operations.renamed", **same_endpoint) as after:
        [(_, gone)] = findings(after, "stored types", code=1)
        after.sagas.register(changed)
        [(level, message)] = findings(after, "workflows", code=1)

    assert "No saga is registered as lending" in gone
    assert (level, message.startswith('lending "L1"')) == ("error", True)
    assert " at tests/operations/test_lookups_and_workflows.py:" in message
    assert orders.steps_run == []
