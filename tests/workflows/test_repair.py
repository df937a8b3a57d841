"""Reading a workflow's steps, rewinding it, and loading it in another harness."""

import json
from base64 import b64encode
from datetime import timedelta

import pytest

from celery_sagas import Abort, ChangeRejected, InvalidArgument, NotFound, RetryPolicy, workflow
from celery_sagas.testing import Harness
from celery_sagas.workflows import records
from tests.calls.parts import Begin, calling, names, status, task
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said


def double(ctx, n) -> int:
    return 2 * n


async def pipeline(flow, placed):
    await flow.call(task("fetch", placed.order), undo=task("drop"))
    flow.publish(Said(what="fetched"))
    pages = await flow.call(task("parse"), undo=task("unparse"), retry=RetryPolicy(delay=2))
    await flow.step(double, 1 // pages)
    approval = await flow.receive(Approved, timeout=600)
    await flow.sleep(60, name="cooling off")
    flow.publish(Said(what=[pages, approval.by]))


@pytest.fixture
def run(harness):
    def run(code=pipeline, pages=1, **options):
        h = harness(flow_of(code, **options), raise_errors=False)
        h.stub("fetch", returns="F"), h.stub("parse", returns=pages)
        h.stub("drop"), h.stub("unparse")
        h.send(Placed())
        return h

    return run


def steps(h, *fields):
    found = h.instances.steps("wf", "k")
    return [tuple(getattr(each, name) for name in fields) for each in found]


def rewind(h, to, **options):
    return h.instances.rewind("wf", "k", to=to, **options)


def test_a_step_has_its_wait_run_time_attempts_arguments_and_result(harness):
    h = harness(flow_of(pipeline))
    tries = iter([0, 1])
    start = h.now
    with h.outage(3):
        h.send(Placed())
    assert steps(h, "status", "arguments") == [("queued", {"args": ["k"], "kwargs": {}})]
    h.stub("fetch", returns="F", after=5), h.advance(1)
    assert steps(h, "status", "started_at") == [("running", start + timedelta(seconds=3))]
    h.stub("parse", returns=lambda: 1 // next(tries), after=1), h.advance(60)
    h.send(Approved())

    assert steps(h, "number", "kind", "name", "status", "result", "attempts", "undo") == [
        (1, "call", "fetch", "succeeded", "F", 1, "drop"),
        (2, "call", "parse", "succeeded", 1, 2, "unparse"),
        (3, "step", "double", "succeeded", 2, 1, None),
        (4, "receive", "Approved", "succeeded", {"order": "k", "by": "ann"}, 1, None),
        (5, "sleep", "cooling off", "waiting", None, 1, None),
    ]
    fetch, parse, *_, sleep = h.instances.steps("wf", "k")
    assert (fetch.queue_seconds, fetch.run_seconds, parse.run_seconds) == (0, 5, 1)
    assert (parse.queue_seconds > 1, sleep.run_seconds) == (True, None)
    assert sleep.where.startswith("tests/workflows/test_repair.py:")


@pytest.mark.every_database
@pytest.mark.parametrize("rehearses", [False, True])
@pytest.mark.parametrize("journal", ["events", "full"])
@pytest.mark.parametrize("ending", ["complete", "abort", "terminate"])
def test_steps_remain_after_the_end_with_values_only_in_a_full_journal(
    harness, ending, journal, rehearses
):
    async def code(flow, placed):
        await flow.call(task("fetch", "x" * 3000), undo=task("drop"))
        await flow.first(flow.sleep(1), flow.sleep(9))
        if ending == "abort":
            raise Abort

    h = harness(flow_of(code, journal=journal, retention=100))
    h._runtime.rehearses = rehearses
    h.stub("fetch", returns="F" * 3000), h.stub("drop"), h.send(Placed())
    h.instances.terminate("wf", "k") if ending == "terminate" else h.advance(1)

    first = "withdrawn" if ending == "terminate" else "succeeded"
    assert steps(h, "status") == [("succeeded",), (first,), ("withdrawn",)]
    result, arguments = steps(h, "result", "arguments")[0]
    assert (bool(result), bool(arguments)) == (journal == "full",) * 2
    with pytest.raises(ChangeRejected, match="cannot be rewound"):
        rewind(h, 1)
    h.instances.erase("wf", "k")
    assert steps(h, "name") == []


@pytest.mark.every_database
def test_steps_go_with_the_retention(run):
    h = run()
    h.instances.terminate("wf", "k"), h.advance(timedelta(days=400))
    with pytest.raises(NotFound):
        h.instances.steps("wf", "k")
    with h.engine.connect() as connection:
        query = f"FROM celery_sagas_events WHERE endpoint = '{h.sagas.settings.endpoint}'"
        assert connection.exec_driver_sql(f"SELECT COUNT(steps) {query}").scalar() == 0


@pytest.mark.parametrize("wait", [0, 600], ids=["being retried", "failed"])
def test_a_bad_result_is_shown_and_its_call_alone_runs_again(run, wait):
    h = run(pages=0)
    h.advance(wait), h.send(Approved(by="bob"))
    assert status(h, "wf") == ("failed" if wait else "live")
    assert steps(h, "name", "status", "result")[1] == ("parse", "succeeded", 0)
    h.stub("parse", returns=1)

    assert rewind(h, "parse", undo=True, actor="ana", reason="bug 7").status == "live"

    assert h.failed == []
    h.advance(600)
    assert (names(h), status(h, "wf")) == (["fetch", "parse", "unparse", "parse"], "completed")
    assert (h.tasks[2].args, said(h)) == ((0,), ["fetched", [1, "bob"]])
    [entry] = (each for each in h.instances.journal("wf", "k") if each.event == "rewound")
    assert (entry.actor, entry.reason, entry.effects[0]["type"]) == ("ana", "bug 7", "parse")


def test_undos_must_be_decided_and_those_that_are_dropped_never_run(run):
    h = run()
    preview = h.instances.preview_rewind("wf", "k", to=2)
    assert [each.number for each in preview.forgotten] == [2, 3, 4]
    assert [each.undo for each in preview.undoable] == ["unparse"]
    with pytest.raises(InvalidArgument, match="has the undo unparse"):
        rewind(h, 2)
    rewind(h, 2, undo=False, expected_version=preview.version)
    with pytest.raises(ChangeRejected, match="VersionMismatch"):
        rewind(h, 2, undo=False, expected_version=preview.version)
    assert len(h.timeouts) == 1
    h.instances.abort("wf", "k")
    assert names(h) == ["fetch", "parse", "parse", "unparse", "drop"]


@pytest.mark.parametrize(
    ("to", "words"), [(0, "1 to 4"), (5, "1 to 4"), ("pars", "parse"), (True, "number or name")]
)
def test_a_step_that_is_not_there_is_refused(run, to, words):
    with pytest.raises(InvalidArgument, match=words):
        rewind(run(), to)


def test_a_class_saga_has_no_steps(harness):
    h = harness(calling())
    h.send(Begin())
    with pytest.raises(InvalidArgument, match="class saga"):
        h.instances.rewind("Caller", "k", to=1)


def test_a_paused_workflow_goes_on_and_is_offered_its_messages_in_order(run):
    h = run()
    h.send(Approved(by="ann")), h.instances.pause("wf", "k"), h.send(Approved(by="bob"))
    assert rewind(h, 3).status == "live"
    records.cache.clear(), h.advance(60)
    assert said(h) == ["fetched", [1, "ann"]]
    assert [json.loads(each.body)["by"] for each in h.failed] == ["bob"]


def test_no_input_gets_ahead_of_a_rewind_that_waits_for_a_worker(run):
    h = run()
    h.send(Approved())
    with h.outage(120):
        h.advance(90)
        rewind(h, 2, undo=False), h.stub("parse", returns=-1)
        assert steps(h, "name") == [("fetch",)]
        with pytest.raises(ChangeRejected, match="no worker has carried out"):
            rewind(h, 1, undo=False)
    assert status(h, "wf") == "live"
    h.advance(60)
    assert said(h) == ["fetched", [-1, "ann"]]


def test_what_began_before_the_step_goes_on_or_keeps_its_result(run):
    async def code(flow, placed):
        waits = flow.call(task("slow")), flow.call(task("fetch")), flow.sleep(50)
        flow.publish(Said(what=await flow.gather(*waits, flow.receive(Approved), late(flow))))

    async def late(flow):
        return await flow.call(task("parse"))

    h = run(code)
    h.send(Approved()), h.advance(30), h.stub("parse", returns=2)
    rewind(h, "parse"), h.stub("slow", returns="S"), h.advance(20)
    assert names(h) == ["slow", "fetch", "parse", "parse"]
    assert (said(h), h.failed) == ([["S", "F", None, {"order": "k", "by": "ann"}, 2]], [])


def test_mended_code_takes_over_at_the_step_however_often_it_is_rewound(run):
    async def code(flow, placed):
        await flow.call(task("fetch"))
        await flow.call(task("parse" if mended and flow.changed("mended") else "broken"))
        await flow.sleep(1)

    mended = []
    h = run(code)
    rewind(h, 2), mended.append(True), rewind(h, 2), records.cache.clear(), h.advance(1)
    assert (names(h), status(h, "wf")) == (["fetch", "broken", "broken", "parse"], "completed")


def test_a_handle_follows_a_rewind_which_sets_back_fields_and_lookups(harness):
    @workflow(lookups=("stage",))
    async def staged(flow, n: int) -> float:
        flow.set(stage="parsing")
        pages = await flow.call(task("parse"))
        flow.set(stage="billing", pages=pages)
        await flow.sleep(1)
        return n / pages

    h = harness(staged, raise_errors=False)
    h.stub("parse", returns=0, after=1)
    handle = staged.delay(8)
    h.advance(600)
    assert (handle.status, handle.fields) == ("failed", {"stage": "billing", "pages": 0})
    h.stub("parse", returns=4, after=1), h.instances.rewind(staged, handle.key, to=1)
    assert (handle.status, handle.fields) == ("live", {"stage": "parsing"})
    assert (h.find(staged, stage="billing"), handle.get()) == ([], 2)


def test_an_aborts_clean_up_goes_on_once_the_undo_of_a_rewind_has_finished(run):
    async def code(flow, placed):
        try:
            await flow.call(task("fetch"), undo=task("slow undo"))
            await flow.sleep(60)
        finally:
            await flow.call(task("fetch"))

    h = run(code)
    rewind(h, 1, undo=True), h.instances.abort("wf", "k")
    assert (names(h), status(h, "wf")) == (["fetch", "slow undo"], "aborting")
    h.stub("slow undo")
    assert (names(h)[2:], status(h, "wf")) == (["fetch"], "aborted")


def test_a_rewind_that_meets_an_error_fails_the_workflow_and_can_be_retried(run):
    async def code(flow, placed):
        await flow.step(lambda ctx: 1 // divisor[0])
        await flow.sleep(5000)

    divisor = [1]
    h = run(code)
    divisor[0] = 0
    rewind(h, 1), h.advance(600)
    [entry] = h.failed
    with pytest.raises(InvalidArgument, match="for ever"):
        h.failed.discard(entry)
    divisor[0] = -1
    h.failed.retry(entry)
    assert (steps(h, "result"), len(h.timeouts)) == ([(-1,), (None,)], 1)


@pytest.mark.every_database
@pytest.mark.parametrize("has_moved", [False, True])
@pytest.mark.parametrize("to", [1, 2, 3])
def test_a_record_of_format_2_gives_steps_and_is_rewound(harness, to, has_moved):
    async def code(flow, placed):
        first = await flow.receive(Approved)
        await flow.call(task("fetch"))
        second = await flow.receive(Approved)
        await flow.call(task("parse"))
        rest = [await flow.receive(Approved) for _ in range(2)]
        flow.publish(Said(what=[each.by for each in (first, second, *rest)]))

    def letter(by):
        return ["Approved", json.dumps({"by": by}), {}]

    with Harness(flow_of(code)) as old:
        old.stub("fetch"), old.send(Placed()), old.send(Approved()), old.send(Approved())
        export, fetch, parse = json.loads(old.instances.export("wf", "k")), *old.tasks
    outcome = json.dumps({"task": "fetch", "task_id": fetch.id, "result": "F"})
    turns = [
        (["start", ["Placed", "{}", {}], []], [["receive", "Approved", None]]),
        (["message", letter("a")], [["call", "fetch", fetch.id]]),
        (["message", letter("b")], []),
        (["message", letter("c")], []),
        (
            ["outcome", 2, True, outcome],
            [["receive", "Approved", None], ["call", "parse", parse.id]],
        ),
    ]
    tail = "".join(json.dumps({"at": export["at"], "in": i, "did": d}) + "\n" for i, d in turns)
    state = {"order": "k", "flow_turns": len(turns), "flow_tail": tail, "flow_waits": []}
    export["sagas"][0]["state"] = b64encode(json.dumps(state).encode()).decode()
    h = harness(flow_of(code))
    h.load(json.dumps(export).encode())
    assert steps(h, "result") == [({"by": "a"},), ("F",), ({"by": "b"},), (None,)]

    if has_moved:
        h.send(Approved(by="d"))
    rewind(h, to), records.cache.clear(), h.stub("fetch"), h.stub("parse")
    if not has_moved:
        h.send(Approved(by="d"))

    assert (said(h), status(h, "wf"), h.failed) == ([["a", "b", "c", "d"]], "completed", [])


@pytest.mark.every_database
def test_an_exported_failure_happens_again_in_another_harness_and_can_be_mended(run):
    h = run(pages=0)
    h.advance(600), h.send(Approved(by="bob"))
    h.send(Approved(order="other", by="someone else"))
    export = h.instances.export("wf", "k")
    assert len(json.loads(export)["messages"]) == 2

    with Harness(flow_of(pipeline)) as copy:
        assert (copy.load(export).status, copy.now) == ("failed", h.now)
        assert copy.instances.steps("wf", "k") == h.instances.steps("wf", "k")
        with pytest.raises(InvalidArgument, match="already has"):
            copy.load(export)
        with pytest.raises(ZeroDivisionError):
            copy.failed.retry(copy.failed[0])
        copy.stub("parse", returns=1), rewind(copy, 2, undo=False), copy.advance(600)
        assert said(copy) == [[1, "bob"]]


@pytest.mark.every_database
def test_a_loaded_instance_has_its_calls_deadlines_timeouts_and_mail(run):
    async def code(flow, placed):
        await flow.call(task("fetch"))
        calls = flow.call(task("slow", 7)), flow.sleep(3600)
        result, _ = await flow.gather(*calls)
        flow.publish(Said(what=[result, (await flow.receive(Approved)).by]))

    h = run(code)
    h.send(Approved(by="x" * 3000)), h.advance(1800)
    with Harness(flow_of(code)) as copy:
        copy.load(h.instances.export("wf", "k"))
        copy.stub("slow", returns=lambda n: n + 1), copy.advance(1799)
        assert (said(copy), [each.id for each in copy.tasks]) == ([], [h.tasks[1].id])
        copy.advance(1)
        assert said(copy) == [[8, "x" * 3000]]


@pytest.mark.every_database
def test_a_class_saga_is_loaded_with_its_calls_deadline(harness):
    saga = calling(task("slow"), timeout=60)
    h = harness(saga)
    h.send(Begin())
    with Harness(saga) as copy:
        copy.load(h.instances.export(saga, "k")), copy.advance(60)
        assert "no outcome within 60 s" in copy.state(saga, "k").told[0]


@pytest.mark.parametrize("data", [b"", b"[]", "file.json", b'{"celery_sagas_format": 9}'])
def test_what_is_no_export_is_refused(data):
    with Harness(flow_of(pipeline)) as h, pytest.raises(InvalidArgument, match="export"):
        h.load(data)
