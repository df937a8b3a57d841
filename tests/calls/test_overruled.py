"""An operator's decision about a call stands, whatever its task does afterwards."""

import pytest

from celery_sagas import InvalidArgument, cancelled
from tests.calls.parts import Begin, Do, calling, names, status, task
from tests.workflows.test_flow import Placed, Said, flow_of, said

LIMITS = {"crm": {"concurrency": 1}}


def export():
    return "part" if cancelled() else "whole"


def undone(h):
    return [each.args for each in h.tasks if each.name == "undo"]


@pytest.fixture
def run(harness):
    def run(**options):
        async def code(flow, placed):
            flow.publish(Said(what=await flow.call(task("export"), **options)))

        h = harness(flow_of(code), raise_errors=False, sagas_limits=LIMITS)
        h.stub("export", returns=export, after=9), h.stub("undo"), h.send(Placed())
        return h

    return run


@pytest.mark.every_database
@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("then", ["retry", "resolve", "abort"])
def test_a_workflow_stays_failed_and_the_late_success_is_undone_once(run, inline, then):
    h = run(undo=task("undo"), inline=inline)
    h.calls.fail(id := h.calls[0].id, error="no"), h.advance(60)
    assert (status(h, "wf"), said(h), undone(h), len(h.failed)) == ("failed", [], [("part",)], 1)

    if then == "retry":
        h.failed.retry(h.failed[0])
    elif then == "resolve":
        h.calls.resolve(id, result="given")
    else:
        h.instances.abort("wf", "k")
    h.advance(60)
    results = {"retry": ["whole"], "resolve": ["given"], "abort": []}[then]
    assert status(h, "wf") == ("completed" if results else "aborted")
    assert (said(h), undone(h), h.failed) == (results, [("part",)], [])
    assert len({each.id for each in h.tasks}) == len(h.tasks)


@pytest.fixture(params=["workflow", "class"])
def slow(request, harness):
    """Gives a harness whose saga has called a slow task, and the saga's name."""

    def slow(**options):
        async def code(flow, placed):
            await flow.call(task("export"), undo=task("undo"), **options)

        cls = calling(task("export"), undo=task("undo"), on_failure=None, **options)
        is_workflow = request.param == "workflow"
        h = harness(flow_of(code) if is_workflow else cls, raise_errors=False)
        h.stub("export", returns=export, after=9), h.stub("undo", after=100)
        h.send(Placed() if is_workflow else Begin())
        return h, "wf" if is_workflow else "Caller"

    return slow


@pytest.mark.every_database
@pytest.mark.parametrize("undo_fails", [False, True])
def test_a_call_has_no_other_success_before_its_late_success_is_undone(slow, undo_fails):
    h, _ = slow()
    h.stub("undo", after=100, raises=ValueError("down") if undo_fails else None)
    h.calls.fail(id := h.calls[0].id), h.advance(1)
    [entry] = h.failed
    with pytest.raises(InvalidArgument, match="Let that task stop first"):
        h.failed.retry(entry, force=True)
    h.advance(200 if undo_fails else 20)

    advice = "Retry or discard that undo first" if undo_fails else "Let that undo end first"
    with pytest.raises(InvalidArgument, match=advice):
        h.failed.retry(entry, force=True)
    with pytest.raises(InvalidArgument, match=advice):
        h.calls.retry(id)
    with pytest.raises(InvalidArgument, match=advice):
        h.calls.resolve(id, result="given")
    assert names(h) == ["export", "undo"]

    h.advance(200)
    for other in [each for each in h.failed if each.id != entry.id]:
        h.failed.discard(other)
    h.failed.retry(entry), h.advance(60)
    assert (names(h), h.failed) == (["export", "undo", "export"], [])


@pytest.mark.every_database
def test_a_success_that_came_during_a_pause_is_undone_before_a_retry(slow):
    h, saga = slow()
    h.calls.fail(h.calls[0].id), h.advance(1), h.instances.pause(saga, "k"), h.advance(20)
    with pytest.raises(InvalidArgument, match="Resume the saga first"):
        h.failed.retry(h.failed[0])
    h.instances.resume(saga, "k"), h.advance(200), h.failed.retry(h.failed[0]), h.advance(60)
    assert (names(h), h.failed) == (["export", "undo", "export"], [])


def test_a_retry_keeps_the_id_of_a_timed_out_task_that_succeeded_during_a_pause(slow):
    h, saga = slow(timeout=5)
    h.advance(6), h.instances.pause(saga, "k"), h.advance(20)
    h.stub("export", returns=export)
    h.failed.retry(h.failed[0], force=True), h.instances.resume(saga, "k"), h.advance(200)
    assert (len({each.id for each in h.tasks}), undone(h), h.failed) == (1, [], [])


def test_an_abort_does_not_forget_a_run_that_a_retry_was_waiting_for(slow):
    h, saga = slow(timeout=5)
    h.advance(6), h.failed.retry(h.failed[0], force=True), h.instances.abort(saga, "k")
    h.advance(200)
    assert (status(h, saga), undone(h), h.failed) == ("aborted", [("part",)], [])


def test_every_retry_keeps_the_id_of_a_task_that_may_have_succeeded(slow):
    h, _ = slow(timeout=5)
    h.advance(6), h.stub("export", raises=ValueError("no"), after=9)
    h.failed.retry(h.failed[0], force=True), h.advance(60), h.stub("export")
    h.failed.retry(h.failed[0], force=True), h.advance(60)
    assert (names(h), len({each.id for each in h.tasks}), h.failed) == (["export"] * 3, 1, [])


def test_with_no_undo_a_retry_after_the_late_success_needs_force(run):
    h = run()
    h.calls.fail(h.calls[0]), h.advance(60)
    assert (status(h, "wf"), said(h)) == ("failed", [])
    with pytest.raises(InvalidArgument, match="the task may have succeeded"):
        h.failed.retry(h.failed[0])
    h.failed.retry(h.failed[0], force=True), h.advance(60)
    assert (said(h), h.failed) == (["whole"], [])


def test_a_limited_task_whose_time_out_fails_its_workflow_is_not_cut_short(run):
    h = run(undo=task("undo"), timeout=5, limit="crm")
    h.advance(6)
    assert status(h, "wf") == "failed"
    h.advance(60)
    assert (said(h), undone(h), h.failed) == (["whole"], [], [])


def test_the_success_of_an_earlier_run_leaves_a_later_runs_failure_listed(run):
    h = run(timeout=2)
    h.advance(3), h.failed.retry(h.failed[0], force=True), h.advance(7)
    assert (status(h, "wf"), len(h.failed)) == ("failed", 1)


@pytest.mark.parametrize("options", [{}, {"inline": True}, {"timeout": 5, "limit": "crm"}])
@pytest.mark.parametrize("then", ["retry", "abort"])
def test_a_class_saga_is_not_given_what_a_cancelled_task_returns_late(harness, options, then):
    cls = calling(task("export"), undo=task("undo"), on_failure=None, **options)
    h = harness(cls, raise_errors=False, sagas_limits=LIMITS)
    h.stub("export", returns=export, after=9), h.stub("undo"), h.send(Begin())
    if "limit" not in options:
        h.calls.fail(h.calls[0])
    h.advance(60)
    assert (h.state(cls, "k").told, undone(h), len(h.failed)) == ([], [("part",)], 1)

    if then == "retry":
        h.stub("export", returns=export), h.failed.retry(h.failed[0])
        assert h.state(cls, "k").told == ["whole"]
    else:
        h.failed.discard(h.failed[0]), h.send(Do(what="abort"))
        assert status(h, cls) == "aborted"
    assert (names(h).count("undo"), h.failed) == (1, [])
