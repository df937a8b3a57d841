"""Steps, rewinds, exports and timings, on the command line and in the console's API."""

import json
from datetime import timedelta

import pytest
from celery import signature

from celery_sagas import Flow, workflow
from celery_sagas.console import create_console
from celery_sagas.instances import timings
from celery_sagas.testing import Harness
from tests.operations.orders import Applied, Approved
from tests.operations.test_lookups_and_workflows import desk_with

pytestmark = pytest.mark.every_database


@workflow(key="loan", receives=[Approved])
async def rating(flow: Flow, applied: Applied):
    await flow.call(signature("fetch", ["redis://me:secret@cache"]))
    score = await flow.call(signature('sc"ore'), undo=signature("unscore"))
    await flow.receive(Approved, timeout=1000 / score)


@pytest.fixture
def desk(shared_database):
    """A has failed on its score, B waits for approval, and C is still fetching."""
    with desk_with(shared_database, rating) as desk:
        desk.set_clock(desk.ops.now())
        desk.handle(*(Applied(loan=key) for key in "ABC"))
        for key, score, seconds in (("A", 0, 1), ("B", 1, 3)):
            for result in (None, score):
                desk.start_task(key)
                desk.set_clock(desk.ops.now() + timedelta(seconds=seconds))
                desk.sagas.calls.resolve(desk.sagas.calls.list(key=key)[-1], result=result)
                desk.work()
        desk.client = create_console(desk.sagas, auth=False).test_client()
        yield desk


def calls(desk, key):
    desk.work()
    return [each.task for each in desk.sagas.calls.list(key=key)]


def test_one_workflow_is_read_previewed_rewound_and_exported_on_the_command_line(desk):
    assert [each["result"] for each in desk.json("steps", "rating", "A")] == [None, 0]
    assert "secret" not in desk.run("steps", "rating", "C", "--json").stdout
    with Harness(rating) as h:
        assert h.load(desk.run("export", "rating", "A").stdout_bytes).status == "failed"
    preview = desk.run("rewind", "rating", "A", "--to", "2", "--dry-run").stdout
    assert ("need --undo or --no-undo: unscore" in preview, "fetch" in preview) == (True, False)
    assert "--no-undo" in desk.run("rewind", "rating", "A", "--to", "2", code=2).stderr

    done = desk.run("rewind", "rating", "A", "--to", "2", "--undo", "--reason", "bug 7").stdout

    assert (done.endswith("is rewound, and live.\n"), calls(desk, "A")) == (True, ["unscore"])
    assert "-> back to step 2" in desk.run("journal", "rating", "A").stdout


def test_all_that_have_reached_a_step_are_rewound_in_bulk(desk):
    command = "rewind", "--saga", "rating", "--yes", "--to"
    assert "name of the step" in desk.run(*command, "2", code=2).stderr
    assert "--no-undo" in desk.run(*command, 'sc"ore', code=2).stderr
    assert "No sagas to rewind" in desk.run(*command, "other").stdout

    done = desk.run(*command, 'sc"ore', "--no-undo").stdout

    assert 'Rewound 2 sagas to the step sc"ore, dropping their undos.' in done
    assert [calls(desk, key) for key in "ABC"] == [['sc"ore'], ['sc"ore'], ["fetch"]]
    assert (desk.sagas.failed.list(), desk.sagas.timeouts.list()) == ([], [])


def test_the_api_gives_steps_a_preview_a_rewind_and_an_export(desk):
    client, path = desk.client, f"/api/sagas/{desk.sagas.instances.get(rating, 'B').id}"
    assert [each["name"] for each in client.get(f"{path}/steps").json["items"]][-1] == "Approved"
    with Harness(rating) as h:
        assert h.load(client.post(f"{path}/export", json={}).data).key == "B"
    read_only = create_console(desk.sagas, auth=False, read_only=True).test_client()
    assert read_only.post(f"{path}/export", json={}).status_code == 403
    preview = read_only.get(f"{path}/rewind?to=2").json
    assert (len(preview["forgotten"]), preview["undoable"][0]["undo"]) == (2, "unscore")

    change = {"to": 2, "undo": True, "expected_version": preview["version"]}
    answers = [client.post(f"{path}/rewind", json=e) for e in ({"to": 2}, change, change)]

    assert ([e.status_code for e in answers], calls(desk, "B")) == ([422, 200, 409], ["unscore"])
    many = {"saga": "rating", "status": "failed", "action": "rewind", "to": "fetch", "undo": False}
    preview = client.post("/api/sagas/bulk/preview", json=many).json
    done = client.post("/api/sagas/bulk", json=many | {"as_of": preview["as_of"]}).json
    assert (preview["count"], done["changed"], calls(desk, "A")) == (1, 1, ["fetch"])


@workflow(key="loan")
async def payout(flow: Flow, applied: Applied):
    key = str(flow.uuid())
    await flow.step(lambda ctx: None)
    await flow.call(signature("pay", [key]), undo=signature("unpay"))


def test_a_rewind_that_would_repeat_a_key_must_be_forced_for_each_workflow(shared_database):
    with desk_with(shared_database, payout) as desk:
        desk.handle(*(Applied(loan=key) for key in "ABC"))
        client = create_console(desk.sagas, auth=False).test_client()
        ids = {key: desk.sagas.instances.get(payout, key).id for key in "ABC"}

        def rewinds(key):
            story = desk.sagas.instances.journal(payout, key)
            return [each.event for each in story].count("rewound")

        one = "rewind", "payout", "A", "--to", "2", "--undo"
        many = "rewind", "--saga", "payout", "--to", "pay", "--undo", "--yes"
        assert "It needs --force" in desk.run(*one, "--dry-run").stdout
        assert "rewind to step 1" in desk.run(*one, code=2).output
        assert "one workflow at a time" in desk.run(*many, "--force", code=2).output
        assert "Left alone: 3" in desk.run(*many).stdout
        change, path = {"to": 2, "undo": True}, f"/api/sagas/{ids['B']}/rewind"
        assert client.post(path, json=change).status_code == 422
        assert 'name="force"' in client.get(f"/sagas/{ids['C']}?rewind=2").text
        assert list(map(rewinds, "ABC")) == [0, 0, 0]

        desk.run(*one, "--force")
        client.post(path, json=change | {"force": True})
        assert list(map(rewinds, "ABC")) == [1, 1, 0]


def test_each_workflow_has_counts_and_the_times_of_its_steps(desk, monkeypatch):
    desk.handle(Approved(loan="B"), Applied(loan="D"), Applied(loan="E"))
    desk.sagas.instances.pause(rating, "E")

    [summary] = desk.client.get("/api/workflows").json["items"]

    counts = {status: count for status, count in summary["counts"].items() if count}
    assert counts == {"live": 2, "failed": 1, "paused": 1, "completed": 1}
    fetch = summary["steps"][0]
    assert (fetch["name"], fetch["count"]) == ("fetch", 2)
    assert (fetch["queue"], fetch["run"]) == ({"median": 0, "p95": 2}, {"median": 1, "p95": 3})
    metrics = desk.client.get("/metrics").text
    assert 'workflow="rating",status="failed"} 1\n' in metrics
    step = json.dumps('sc"ore')
    assert f'workflow="rating",kind="call",step={step},percentile="95"}} 3.0\n' in metrics
    monkeypatch.setattr(timings, "MOST_COUNTED", 1), monkeypatch.setattr(timings, "SAMPLED", 1)
    [capped] = desk.ops.sagas.workflows()
    assert (capped.counts["live"], capped.steps[0].count) == (1, 1)
