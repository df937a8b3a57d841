from contextlib import contextmanager
from datetime import timedelta

import pytest
from celery import signature

from celery_sagas import Flow, workflow
from celery_sagas.console import create_console
from tests.operations import orders
from tests.operations.desk import DUE, open_desk
from tests.operations.orders import Applied, Approved, Placed, Settled

pytestmark = pytest.mark.every_database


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

    steps = [(step["name"], step["status"]) for step in shown["steps"]]
    assert steps == [("record", "succeeded"), ("score", "succeeded"), ("Approved", "waiting")]
    assert (where := shown["steps"][-1]["where"]).startswith("tests/operations/orders.py:")
    text = shop.run("show", "lending", "L1").stdout
    assert (where in text, "flow_tail" in text, shown["state"]) == (True, False, None)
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


@contextmanager
def desk_with(shared_database, *code, **settings):
    """An endpoint that has only these workflows, and spends no time on retries."""
    quick = {"sagas_retry_delays": [], "sagas_immediate_retries": 0, **settings}
    with open_desk(shared_database, "tests.operations.renamed", **quick) as desk:
        desk.sagas.register(*code)
        yield desk


@workflow(key="loan", receives=[Approved])
async def careful(flow: Flow, applied: Applied):
    try:
        await flow.call(signature("score"))
    finally:
        if applied.loan == "tidy":
            flow.enqueue(signature("unlock"))


def test_failed_workflows_are_retried_in_bulk_apart_from_those_that_need_force(shared_database):
    with desk_with(shared_database, careful) as desk:
        desk.handle(*(Applied(loan=each) for each in ("L1", "L2", "tidy")), Approved(loan="tidy"))
        for call in desk.sagas.calls.list(saga=careful):
            desk.sagas.calls.fail(call)
        desk.work()
        assert len(desk.json("list", "--status", "failed")) == 3
        assert "untaken" in [e["status"] for e in desk.json("show", "careful", "tidy")["messages"]]
        assert {level for level, _ in findings(desk, "workflows")} == {"ok"}

        desk.run("failed", "retry", "--all", "--yes")
        [entry] = desk.sagas.failed.list()
        assert [each["key"] for each in desk.json("list", "--status", "failed")] == ["tidy"]
        assert "clean-up has run" in desk.run("failed", "retry", entry.id, code=2).stderr
        client = create_console(desk.sagas, auth=False).test_client()
        assert "Retry anyway" in client.get(f"/failed/{entry.id}").text
        assert "has failed" in client.get("/sagas/find?saga=careful&key=tidy").text
        assert client.post(f"/api/failed/{entry.id}/retry", json={}).status_code == 422

        desk.run("failed", "retry", entry.id, "--force"), desk.work()
        assert [each.status for each in desk.sagas.calls.list(saga=careful)] == ["queued"] * 3
        assert "retried" in [each["event"] for each in desk.json("journal", "careful", "tidy")]


def test_the_command_line_aborts_a_start_that_no_worker_has_reached(shared_database):
    with desk_with(shared_database, careful) as desk:
        desk.sagas.send(Applied(loan="L1"))
        desk.run("abort", "careful", "L1"), desk.run("abort", "careful", "L2", code=1), desk.work()
        assert desk.sagas.instances.get(careful, "L1").status == "aborted"
        assert desk.sagas.calls.list() == []


def test_check_counts_the_instances_on_each_version_and_old_branch(shared_database):
    def version(number, is_edited):
        async def code(flow: Flow, applied: Applied):
            if is_edited and flow.changed("tax"):
                await flow.sleep(60)
            await flow.receive(Approved)

        return workflow(key="loan", receives=[Approved], name="loans", version=number)(code)

    with desk_with(shared_database, version(1, False)) as before:
        before.handle(Applied(loan="L1"), Applied(loan="L2"))
        code = version(1, True), version(2, True)
        with desk_with(shared_database, *code, sagas_endpoint=before.site.endpoint) as after:
            after.handle(Applied(loan="L3"))
            assert [message for _, message in findings(after, "workflows")][1:] == [
                "Live instances of loans on version 1: 2.",
                "Live instances of loans on version 2: 1.",
                'Live instances of loans on the old branch of "tax": 2.',
            ]


@workflow(key="loan", lookups=["user"])
async def borrowing(flow: Flow, loan: str, user: int, waits: bool = False) -> str:
    flow.set(user=user)
    if waits:
        try:
            await flow.sleep(3600)
        finally:
            await flow.sleep(3600 if loan == "slow" else 0)
    return "1 High Street"


@contextmanager
def borrowers(shared_database):
    with desk_with(shared_database, borrowing) as desk:

        def start(*arguments):
            borrowing.delay(*arguments), desk.work()

        def found(user):
            rows = desk.json("list", "--where", f"user={user}")
            return {each["key"]: each["status"] for each in rows}

        yield desk, start, found


def test_erasing_by_a_lookup_reaches_runs_that_have_ended_or_are_aborting(shared_database):
    with borrowers(shared_database) as (desk, start, found):
        start("done", 42), start("other", 43)
        for loan in ("live", "quick", "slow"):
            start(loan, 42, True)
        for loan in ("quick", "slow"):
            desk.sagas.instances.abort(borrowing, loan), desk.work()

        statuses = {"done": "completed", "live": "live", "quick": "aborted", "slow": "aborting"}
        assert found(42) == statuses
        assert [each.key for each in desk.sagas.find(borrowing, user=42)] == ["live"]
        plain = "SELECT COUNT(*) FROM celery_sagas_lookups l WHERE endpoint = :e AND l.value = '42'"
        assert desk.site.sql(f"{plain} AND l.key = 'quick'", e=desk.site.endpoint) == [(0,)]

        assert "Erased 4 sagas." in desk.run("erase", "--where", "user=42", "--yes").stdout

        assert (found(42), found(43)) == ({}, {"other": "completed"})
        assert [borrowing.handle(loan).fields for loan in statuses] == [{}] * 4


def test_an_ended_runs_value_does_not_select_an_unfinished_run_of_its_key(shared_database):
    with borrowers(shared_database) as (desk, start, found):
        start("slow", 42), start("slow", 43), start("slow", 43, True)
        assert (found(42), found(43)) == ({}, {"slow": "live"})

        desk.sagas.instances.abort(borrowing, "slow")
        assert (found(42), found(43)) == ({}, {"slow": "aborting"})

        desk.sagas.instances.terminate(borrowing, "slow")
        assert found(42) == found(43) == {"slow": "terminated"}
