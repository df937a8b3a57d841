"""A failed workflow goes on, when its entry is retried, from the await or the code that raised."""

from datetime import timedelta

import pytest

from celery_sagas import CallFailed, InvalidArgument
from celery_sagas.workflows import records
from tests.calls.parts import names, status, task
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said


@pytest.fixture
def run(harness):
    def run(code):
        h = harness(flow_of(code), raise_errors=False)
        h.stub("a", returns="A"), h.stub("unlock"), h.stub("bad", raises=ValueError("down"))
        h.send(Placed())
        return h

    return run


@pytest.mark.every_database
def test_a_calls_failure_is_listed_at_once_and_a_retry_runs_that_call_alone(run):
    async def code(flow, placed):
        calls = [flow.call(task(each)) for each in ("a", "slow", "bad")]
        flow.publish(Said(what=await flow.gather(*calls)))

    h = run(code)
    h.stub("slow", returns="S")
    assert ([each.attempts for each in h.failed], status(h, "wf")) == ([1], "failed")
    assert [each.key for each in h.instances.list(status="failed")] == ["k"]
    h.failed.retry(h.failed[0])
    h.stub("bad", returns="B"), h.failed.retry(h.failed[0])
    assert (said(h), names(h)) == ([["A", "S", "B"]], ["a", "slow", "bad", "bad", "bad"])
    assert len({each.id for each in h.tasks}) == 5


@pytest.mark.every_database
@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_task_that_may_have_succeeded_needs_force_and_keeps_its_id(run, cleans_up):
    async def code(flow, placed):
        try:
            await flow.call(task("silent"), timeout=5, undo=task("unlock"))
        finally:
            if cleans_up:
                await flow.sleep(1)

    h = run(code)
    h.advance(6)
    with pytest.raises(InvalidArgument, match="the task may have succeeded"):
        h.failed.retry(h.failed[0])
    h.failed.retry(h.failed[0], force=True), h.stub("silent"), h.advance(5)
    assert (names(h), len({each.id for each in h.tasks})) == (["silent"] * 2, 1)
    assert (status(h, "wf"), h.failed) == ("completed", [])


def test_a_late_success_puts_right_the_failure_that_its_time_out_caused(run):
    async def code(flow, placed):
        flow.publish(Said(what=await flow.call(task("slow"), timeout=5)))

    h = run(code)
    h.stub("slow", returns="S", after=9), h.advance(6)
    assert status(h, "wf") == "failed"
    h.advance(6)
    assert (said(h), h.failed) == (["S"], [])


@pytest.mark.every_database
@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("source", ["call", "step", "code"])
def test_a_retry_after_clean_up_needs_force_and_repeats_nothing_before_the_error(run, source, cold):
    def work(ctx=None):
        if broken:
            raise ValueError("down")

    async def code(flow, placed):
        await flow.call(task("a"))
        flow.publish(Said(what="before"))
        try:
            if source == "code":
                work()
            else:
                await (flow.call(task("bad")) if source == "call" else flow.step(work))
            flow.publish(Said(what="after"))
        finally:
            await flow.call(task("unlock"))
            flow.publish(Said(what=(await flow.receive(Approved)).by))
        await flow.sleep(at=flow.now + timedelta(seconds=5))

    broken, h = [True], None
    h = run(code)
    h.send(Approved()), h.advance(600)
    [entry] = h.failed
    assert ("ValueError: down" in entry.error, status(h, "wf")) == (True, "failed")
    for decide, words in ((h.failed.retry, "clean-up has run"), (h.failed.discard, "for ever")):
        with pytest.raises(InvalidArgument, match=words):
            decide(entry)
    broken.clear(), h.stub("bad")
    if cold:
        records.cache.clear()
    h.failed.retry(entry, force=True)
    assert (said(h), status(h, "wf")) == (["before", "ann", "after", "ann"], "live")
    records.cache.clear(), h.advance(5)
    assert (names(h).count("a"), names(h).count("unlock"), status(h, "wf")) == (1, 2, "completed")


@pytest.mark.every_database
def test_a_passing_error_inside_finally_is_retried_before_any_clean_up_commits(run):
    def save(ctx):
        if blips and blips.pop():
            raise ConnectionError

    async def code(flow, placed):
        try:
            await flow.step(save)
        finally:
            await flow.call(task("unlock"))

    blips = [True] * 5
    h = run(code)
    assert names(h) == []
    h.advance(600)
    assert (names(h), status(h, "wf"), h.failed) == (["unlock"], "completed", [])


def test_a_cancelled_sleep_that_escapes_begins_again(run):
    async def code(flow, placed):
        await flow.sleep(60)

    h = run(code)
    h.timeouts.cancel(h.timeouts[0]), h.failed.retry(h.failed[0]), h.advance(60)
    assert (status(h, "wf"), h.failed) == ("completed", [])


@pytest.mark.parametrize(
    ("act", "after"), [("retry", "completed"), ("abort", "aborted"), ("discard", None)]
)
def test_a_workflow_that_fails_in_its_first_turn_shows_as_failed(run, act, after):
    async def code(flow, placed):
        assert not broken
        await flow.receive(Approved)

    broken = [True]
    h = run(code)
    h.advance(600), h.send(Approved()), broken.clear()
    assert status(h, "wf") == "failed"
    h.instances.abort("wf", "k") if act == "abort" else getattr(h.failed, act)(h.failed[0])
    assert getattr(h.instances.get("wf", "k"), "status", None) == after
    assert [each.type for each in h.failed] == ["Approved"] * (act == "abort")


def test_discarding_the_message_that_broke_it_lets_it_take_the_next(run):
    async def code(flow, placed):
        flow.publish(Said(what=int((await flow.receive(Approved)).by)))

    h = run(code)
    h.send(Approved(by="x")), h.send(Approved(by="7")), h.advance(600)
    assert (said(h), status(h, "wf")) == ([], "failed")
    h.failed.discard(h.failed[0])
    assert (said(h), status(h, "wf")) == ([7], "completed")


def with_sibling(harness, **options):
    """Return a harness whose `gather` fails after 1 s, and then cleans up."""

    async def code(flow, placed):
        try:
            calls = flow.call(task("slow", 1), **options), flow.call(task("bad", 2))
            flow.publish(Said(what=await flow.gather(*calls)))
        finally:
            await flow.sleep(5)

    h = harness(flow_of(code), raise_errors=False)
    h.stub("bad", raises=ValueError("down"), after=1)
    return h


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("takes", [0.5, 3, 8, 50], ids=["before", "cleaning", "failed", "retried"])
def test_a_forced_retry_keeps_the_success_of_a_sibling_with_no_undo(harness, takes, cold):
    h = with_sibling(harness)
    h.stub("slow", returns="S", after=takes), h.send(Placed()), h.advance(10)
    if cold:
        records.cache.clear()
    h.stub("bad", returns="B"), h.failed.retry(h.failed[0], force=True), h.advance(200)
    assert (said(h), names(h), h.failed) == ([["S", "B"]], ["slow", "bad", "bad"], [])


def test_a_forced_retry_runs_a_sibling_again_once_it_has_failed(harness):
    h = with_sibling(harness)
    h.stub("slow", raises=ValueError, after=50), h.send(Placed()), h.advance(10)
    h.stub("bad", returns="B"), h.failed.retry(h.failed[0], force=True), h.advance(39)
    assert names(h).count("slow") == 1
    h.advance(2), h.stub("slow", returns="S"), h.advance(200)
    assert (said(h), names(h).count("slow"), h.failed) == ([["S", "B"]], 2, [])


@pytest.mark.parametrize("takes", [0.5, 3, 8, 50], ids=["before", "cleaning", "failed", "retried"])
def test_a_forced_retry_runs_a_sibling_again_only_after_its_undo(harness, takes):
    done, h = [], with_sibling(harness, undo=task("refund"))
    h.stub("slow", returns=lambda _: done.append("charged"), after=takes)
    h.stub("refund", returns=lambda _: done.append("refunded"), after=100)
    h.send(Placed()), h.advance(10)
    h.stub("bad", returns="B"), h.failed.retry(h.failed[0], force=True), h.advance(600)
    assert done == ["charged", "refunded", "charged"]
    assert (said(h), h.failed) == ([[None, "B"]], [])


@pytest.mark.parametrize("act", ["retry", "discard"])
def test_a_sibling_whose_undo_is_listed_waits_for_the_operator(harness, act):
    h = with_sibling(harness, undo=task("refund"))
    h.stub("slow"), h.stub("refund", raises=ValueError), h.send(Placed()), h.advance(10)
    [error] = (each for each in h.failed if each.kind == "control")
    h.stub("bad"), h.stub("refund"), h.failed.retry(error, force=True), h.advance(600)
    assert names(h).count("slow") == 1
    getattr(h.failed, act)(*h.failed), h.advance(5)
    assert (names(h)[-1], status(h, "wf"), h.failed) == ("slow", "completed", [])


def test_a_call_of_the_clean_up_is_made_again_only_after_its_undo(harness):
    async def code(flow, placed):
        try:
            await flow.call(task("bad"))
        finally:
            await flow.call(task("close"), undo=task("open"))

    done, h = [], harness(flow_of(code), raise_errors=False)
    h.stub("bad", raises=ValueError), h.stub("close", returns=lambda: done.append("closed"))
    h.stub("open", returns=lambda _: done.append("opened"), after=10), h.send(Placed())
    h.stub("bad"), h.failed.retry(h.failed[0], force=True), h.advance(60)
    assert (done, status(h, "wf"), h.failed) == (["closed", "opened", "closed"], "completed", [])


class Unpaid(Exception):
    pass


def wrapped(failure):
    try:
        raise KeyError from failure
    except KeyError as error:
        raise Unpaid from error


@pytest.mark.parametrize("cleans_up", ["never", "before", "after"])
@pytest.mark.parametrize("how", ["cause", "context", "hidden context", "twice"])
def test_a_retry_runs_the_task_whose_failure_the_code_wrapped(run, how, cleans_up):
    async def code(flow, placed):
        try:
            flow.publish(Said(what=await flow.call(task("bad"))))
        except CallFailed as failure:
            if cleans_up == "before":
                await flow.call(task("unlock"))
            if how == "cause":
                raise Unpaid from failure
            if how == "hidden context":
                raise Unpaid from None
            if how == "twice":
                wrapped(failure)
            raise Unpaid  # noqa: B904
        finally:
            if cleans_up == "after":
                await flow.call(task("unlock"))

    h = run(code)
    [entry] = h.failed
    assert "Unpaid" in entry.error.partition("\n")[0]
    h.stub("bad", returns="B"), records.cache.clear()
    if cleans_up != "never":
        with pytest.raises(InvalidArgument, match="clean-up has run"):
            h.failed.retry(entry)
    h.failed.retry(entry, force=cleans_up != "never")
    assert (said(h), status(h, "wf"), h.failed) == (["B"], "completed", [])


def test_a_wrapped_time_out_needs_force_and_keeps_the_tasks_id(run):
    async def code(flow, placed):
        try:
            await flow.call(task("silent"), timeout=5)
        except CallFailed as failure:
            raise Unpaid from failure

    h = run(code)
    h.advance(600)
    with pytest.raises(InvalidArgument, match="the task may have succeeded"):
        h.failed.retry(h.failed[0])
    h.failed.retry(h.failed[0], force=True), h.stub("silent")
    assert (len(h.tasks), len({e.id for e in h.tasks}), status(h, "wf")) == (2, 1, "completed")


def test_a_retry_runs_the_step_whose_error_was_wrapped_after_clean_up(run):
    async def code(flow, placed):
        try:
            await flow.step(lambda ctx: 1 // divisor[0])
        except ZeroDivisionError as error:
            await flow.call(task("unlock"))
            raise Unpaid from error

    divisor = [0]
    h = run(code)
    h.advance(600), divisor.insert(0, 1), h.failed.retry(h.failed[0], force=True)
    assert (names(h), status(h, "wf")) == (["unlock"], "completed")


def test_a_bug_after_a_fallback_is_retried_without_repeating_either_task(run):
    async def code(flow, placed):
        try:
            await flow.call(task("bad"))
        except CallFailed:
            await flow.call(task("a"))
            flow.publish(Said(what=1 // divisor[0]))

    divisor = [0]
    h = run(code)
    h.advance(600), divisor.insert(0, 1), h.failed.retry(h.failed[0])
    assert (names(h), said(h)) == (["bad", "a"], [1])


def test_a_call_is_shown_as_succeeded_though_its_result_failed_the_workflow(run):
    async def code(flow, placed):
        int(await flow.call(task("a")))

    h = run(code)
    h.advance(600)
    calls, [entry] = h.sagas.calls, h.failed
    [call] = calls.list()
    assert (call.status, call.failure_id) == ("succeeded", entry.id)
    assert (calls.list(status="failed"), calls.list(status="succeeded")) == ([], [call])
    with pytest.raises(InvalidArgument, match="has succeeded"):
        calls.retry(call)
