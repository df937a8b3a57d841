"""Whatever may have had its effect is undone or listed; and what an abort lets the code do."""

from contextlib import suppress

import pytest
from celery import signature

from celery_sagas import Abort, CallFailed, Cancelled, workflow
from tests.calls.parts import Begin, Do, calling, names, status, task
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said


def immutable(name, *args):
    return signature(name, args, immutable=True)


@pytest.fixture
def run(harness):
    """Start the code. The task "a" takes 1 s, "b" 5 s, "bad" fails after 2 s, and others none."""

    def run(code, *others, **options):
        h = harness(flow_of(code, receives=[] if others else [Approved]), *others, **options)
        h.stub("a", returns="A", after=1), h.stub("b", returns="B", after=5)
        h.stub("bad", raises=ValueError, after=2)
        for each in ("undo a", "undo b", "tidy"):
            h.stub(each)
        h.send(Placed())
        return h

    return run


def undone(h):
    return [(each.name, *each.args) for each in h.tasks if each.name.startswith("undo")]


@pytest.mark.every_database
def test_the_loser_of_a_race_is_undone_after_the_workflow_has_completed(run):
    async def code(flow, placed):
        await flow.first(*(flow.call(task(each), undo=task(f"undo {each}")) for each in "ab"))

    h = run(code)
    h.advance(60)
    assert (undone(h), status(h, "wf"), h.failed, h.calls) == (
        [("undo b", "B")],
        "completed",
        [],
        [],
    )


def test_an_undo_that_fails_after_the_end_is_listed_and_can_be_retried(run):
    async def code(flow, placed):
        await flow.first(flow.sleep(1), flow.call(task("b"), undo=task("undo b")))

    h = run(code)
    h.stub("undo b", raises=ValueError), h.advance(60), h.stub("undo b")
    h.failed.retry(h.failed[0])
    assert (len(undone(h)), status(h, "wf"), h.failed, h.calls) == (2, "completed", [], [])


def test_the_calls_of_a_gather_that_raised_are_undone(run):
    async def code(flow, placed):
        calls = [flow.call(task(each), undo=task(f"undo {each}")) for each in "ab"]
        with suppress(CallFailed):
            await flow.gather(*calls, flow.call(task("bad")))
        await flow.receive(Approved)

    h = run(code)
    h.advance(60)
    assert (undone(h), status(h, "wf")) == ([("undo a", "A"), ("undo b", "B")], "live")


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize(
    ("undo", "again", "listed"), [(task, 1, 0), (immutable, 0, 0), (immutable, 1, 1)]
)
def test_a_late_success_is_undone_unless_the_undo_could_hit_a_later_call(
    run, undo, again, listed, ends
):
    async def code(flow, placed):
        with suppress(CallFailed):
            await flow.call(task("b", 1), undo=undo("undo b"), timeout=1)
        if again:
            await flow.first(flow.call(task("b", 2)), flow.sleep(1))
        await flow.sleep(0 if ends else 999)

    h = run(code)
    h.advance(60)
    assert (len(undone(h)), len(h.failed)) == (1 - listed, listed)
    for entry in h.failed:
        assert "could not tell the two apart" in entry.error
        h.failed.retry(entry)
    assert (len(undone(h)), h.failed) == (1, [])


@pytest.mark.parametrize("aborts", [False, True])
def test_a_call_that_never_reports_has_its_undo_parked_by_default(run, aborts):
    async def code(flow, placed):
        with suppress(CallFailed):
            await flow.call(task("silent"), undo=immutable("undo a"), timeout=5)
        if aborts:
            raise Abort

    h = run(code)
    h.lose("silent"), h.advance(60)
    assert "not known whether silent" in h.failed[0].error
    h.failed.retry(h.failed[0])
    assert (undone(h), status(h, "wf")) == ([("undo a",)], "aborted" if aborts else "completed")


def test_a_class_sagas_late_success_is_undone_too(harness):
    h = harness(cls := calling(task("b"), undo=task("undo b"), timeout=1))
    h.stub("b", returns="B", after=5), h.stub("undo b")
    h.send(Begin()), h.advance(2), h.send(Do(what="complete")), h.advance(60)
    assert (undone(h), status(h, cls), h.failed) == ([("undo b", "B")], "completed", [])


@pytest.mark.every_database
@pytest.mark.parametrize("aborts", [False, True])
@pytest.mark.parametrize(("undo", "listed"), [(immutable, 0), (task, 1)])
def test_a_result_that_is_too_large_fails_the_call_and_is_a_success_to_undo(
    run, undo, listed, aborts
):
    async def code(flow, placed):
        try:
            await flow.call(task("large"), undo=undo("undo a"))
        except CallFailed as failure:
            flow.publish(Said(what="cannot be stored" in failure.error))
        if aborts:
            raise Abort
        await flow.receive(Approved)

    h = run(code, sagas_max_bytes=10_000)
    h.stub("large", returns="x" * 20_000)
    assert (said(h), len(undone(h)), len(h.failed)) == ([True], 1 - listed, listed)


@pytest.mark.parametrize(("keep", "undos"), [(None, 1), (True, 1), (False, 0)])
def test_restart_must_be_told_what_to_do_with_outstanding_undos(run, keep, undos):
    async def code(flow, placed):
        if not placed.n:
            await flow.call(task("a"), undo=task("undo a"))
            flow.restart(Placed(n=1), keep_undos=keep)
        await flow.receive(Approved)

    h = run(code, raise_errors=False)
    h.advance(1)
    assert ["keep_undos=True" in each.error for each in h.failed] == [True] * (keep is None)
    h.instances.abort("wf", "k")
    assert (len(undone(h)), status(h, "wf"), h.failed) == (undos, "aborted", [])


def test_an_abort_stops_the_calls_then_lets_the_code_clean_up_and_then_undoes(run):
    async def code(flow, placed):
        await flow.call(task("a"), undo=task("undo a"))
        try:
            await flow.gather(flow.call(task("b"), undo=task("undo b")), flow.call(task("queued")))
        except Cancelled:
            flow.publish(Said(what=(flow.now - began).seconds))
            await flow.sleep(10), await flow.step(lambda ctx: None), await flow.call(task("tidy"))
            await flow.receive(Approved)
            flow.publish(Said(what="received"))

    h = run(code)
    began = h.now
    h.advance(2), h.instances.abort("wf", "k"), h.stub("queued"), h.advance(10)
    assert (status(h, "wf"), undone(h)) == ("aborting", [])
    h.advance(10)
    assert (said(h), names(h)[-3:], status(h, "wf")) == (
        [6],
        ["tidy", "undo b", "undo a"],
        "aborted",
    )
    assert "queued returned" not in h.timeline()


@pytest.mark.every_database
@pytest.mark.parametrize("how", ["has failed", "fails in its clean-up"])
def test_the_undos_run_without_code_that_fails(run, how):
    async def code(flow, placed):
        await flow.call(task("a"), undo=task("undo a"))
        with suppress(Cancelled):
            await flow.sleep(0 if how == "has failed" else 999)
        await flow.call(task("bad"))

    h = run(code, raise_errors=False)
    h.advance(5), h.instances.abort("wf", "k"), h.advance(5)
    assert (undone(h), status(h, "wf")) == ([("undo a", "A")], "aborted")
    assert "no clean-up" in [each.event for each in h.instances.journal("wf", "k")]
    assert ["The clean-up of" in each.error for each in h.failed] == [True] * (how != "has failed")


def test_an_abort_reaches_a_paused_child_which_cleans_up(run):
    async def child(flow, approved: Approved):
        try:
            await flow.sleep(999)
        finally:
            await flow.call(task("tidy"))

    async def code(flow, placed):
        await flow.call(task("a"), undo=task("undo a")), await flow.call(Approved())

    h = run(code, workflow(key="order")(child))
    h.advance(1), h.instances.pause("child", "k"), h.instances.abort("wf", "k")
    assert (names(h), status(h, "wf"), status(h, "child")) == (
        ["a", "tidy", "undo a"],
        *["aborted"] * 2,
    )
