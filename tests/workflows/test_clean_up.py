"""An abort lets clean-up that is under way finish, and stops everything else."""

import linecache
from contextlib import asynccontextmanager, suppress

import pytest

from celery_sagas import CallFailed, Cancelled, workflow
from celery_sagas.workflows import records
from tests.calls.parts import names, status, task
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said


@pytest.fixture
def run(harness):
    """Start the code. "stop" stays in its queue until a test gives it a stub."""

    def run(code):
        h = harness(flow_of(code), raise_errors=False)
        h.stub("start"), h.stub("release"), h.stub("ship"), h.stub("bad", raises=ValueError)
        h.send(Placed())
        return h

    return run


def abort(h):
    h.instances.abort("wf", "k"), records.cache.clear()


async def tidy(flow):
    flow.publish(Said(what=await flow.call(task("stop"))))
    await flow.call(task("release"))


async def after_an_error(flow):
    try:
        await flow.call(task("bad"))
    finally:
        await tidy(flow)


async def after_a_success(flow):
    try:
        await flow.call(task("start"))
    finally:
        await tidy(flow)


async def before_raising_again(flow):
    try:
        await flow.call(task("bad"))
    except CallFailed:
        await tidy(flow)
        raise


async def before_wrapping(flow):
    try:
        await flow.call(task("bad"))
    except CallFailed as failure:
        await tidy(flow)
        raise RuntimeError from failure


async def before_a_catch(flow):
    with suppress(CallFailed):
        await after_an_error(flow)


async def in_a_context_manager(flow):
    @asynccontextmanager
    async def rented():
        yield
        await tidy(flow)

    async with rented():
        await flow.call(task("start"))


async def in_a_part(flow):
    await flow.gather(after_a_success(flow), flow.sleep(999))


async def in_a_part_whose_error_is_caught(flow):
    with suppress(CallFailed):
        await flow.gather(after_an_error(flow), flow.sleep(999))


async def around_a_race(flow):
    try:
        await flow.call(task("start"))
    finally:
        await flow.first(tidy(flow), flow.sleep(999))


@pytest.mark.parametrize("then", ["a call", "a message", "the end"])
@pytest.mark.parametrize(
    "work",
    [
        after_an_error,
        after_a_success,
        before_raising_again,
        before_wrapping,
        before_a_catch,
        in_a_context_manager,
        in_a_part,
        in_a_part_whose_error_is_caught,
        around_a_race,
    ],
)
def test_clean_up_finishes_and_nothing_after_it_is_done(run, work, then):
    async def code(flow, placed):
        await work(flow)
        if then == "a call":
            await flow.call(task("ship"))
        elif then == "a message":
            flow.publish(Said(what="shipped"))

    h = run(code)
    abort(h)
    assert status(h, "wf") == "aborting"
    h.stub("stop", returns="stopped")
    assert (names(h)[1:], said(h)) == (["stop", "release"], ["stopped"])
    assert (status(h, "wf"), h.failed) == ("aborted", [])


def test_cancelled_is_raised_once_after_it_and_the_undos_come_last(run):
    async def code(flow, placed):
        await flow.call(task("start"), undo=task("ship"))
        try:
            await after_a_success(flow)
            await flow.sleep(999)
        except Cancelled:
            await flow.sleep(1)
            flow.publish(Said(what="cancelled"))

    h = run(code)
    abort(h), h.stub("stop", returns="stopped"), records.cache.clear(), h.advance(1)
    assert (said(h), names(h)[2:]) == (["stopped", "cancelled"], ["stop", "release", "ship"])


def test_its_outcome_waits_until_the_other_tasks_have_stopped(run):
    async def code(flow, placed):
        await flow.gather(after_a_success(flow), flow.call(task("slow")))

    h = run(code)
    h.stub("slow", after=10), abort(h), h.stub("stop", returns="stopped"), h.advance(9)
    assert (said(h), status(h, "wf")) == ([], "aborting")
    h.advance(1)
    assert (said(h), status(h, "wf"), h.failed) == (["stopped"], "aborted", [])


def test_an_outcome_that_came_before_the_abort_is_still_given(run):
    async def code(flow, placed):
        await after_a_success(flow)

    h = run(code)
    h.instances.pause("wf", "k"), h.stub("stop", returns="stopped"), abort(h)
    assert (said(h), names(h)[1:], status(h, "wf")) == (["stopped"], ["stop", "release"], "aborted")


def test_a_failure_of_that_clean_up_is_listed(run):
    async def code(flow, placed):
        await after_an_error(flow)

    h = run(code)
    abort(h), h.stub("stop", raises=ValueError("stuck"))
    [entry] = h.failed
    assert ("The clean-up of" in entry.error, status(h, "wf")) == (True, "aborted")


@pytest.mark.parametrize("wait", ["sleep", "receive"])
def test_its_sleep_begins_again_and_its_receive_is_cancelled(run, wait):
    async def code(flow, placed):
        try:
            await flow.call(task("start"))
        finally:
            await (flow.sleep(10) if wait == "sleep" else flow.receive(Approved))
            await flow.call(task("release"))

    h = run(code)
    h.advance(5), abort(h), h.advance(10)
    assert (names(h)[1:], status(h, "wf")) == (["release"] * (wait == "sleep"), "aborted")


def test_a_child_that_cleans_up_is_not_aborted(harness):
    async def child(flow, approved: Approved):
        await flow.sleep(10)

    async def code(flow, placed):
        try:
            await flow.sleep(1)
        finally:
            await flow.call(Approved())

    h = harness(flow_of(code, receives=[]), workflow(key="order")(child))
    h.send(Placed()), h.advance(2), abort(h), h.advance(10)
    assert (status(h, "child"), status(h, "wf"), h.failed) == ("completed", "aborted", [])


def test_a_fallback_is_no_clean_up(run):
    async def code(flow, placed):
        try:
            await flow.call(task("bad"))
        except CallFailed:
            await tidy(flow)

    h = run(code)
    abort(h)
    assert (names(h), status(h, "wf")) == (["bad", "stop"], "aborted")


@pytest.mark.parametrize("source", ["missing", "changed", "broken"])
def test_code_whose_source_cannot_be_read_is_cancelled(run, monkeypatch, source):
    text = "async def code(flow, placed):\n try: pass\n finally: await tidy(flow)\n"
    file, names_in_it = f"{source}.py", {"tidy": tidy}
    exec(compile(text, file, "exec"), names_in_it)
    if found := {"changed": text.replace("code", "other"), "broken": "("}.get(source):
        monkeypatch.setitem(linecache.cache, file, (0, None, found.splitlines(True), file))
    h = run(names_in_it["code"])
    abort(h)
    assert (names(h), status(h, "wf")) == (["stop"], "aborted")
