"""An abort or a lost race lets clean-up that is under way finish, and stops everything else."""

import linecache
from contextlib import asynccontextmanager, suppress

import pytest

from celery_sagas import CallFailed, Cancelled, workflow
from celery_sagas.workflows import machine, records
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


# A part that loses a race


def cold(h, seconds):
    records.cache.clear(), h.advance(seconds), records.cache.clear()


@pytest.mark.parametrize("then", ["a call", "a message", "the end"])
@pytest.mark.parametrize(
    "work",
    [
        after_an_error,
        after_a_success,
        before_wrapping,
        before_a_catch,
        in_a_context_manager,
        in_a_part,
        around_a_race,
    ],
)
def test_a_loser_finishes_its_clean_up_and_does_nothing_after_it(run, work, then):
    async def part(flow):
        await work(flow)
        if then == "a call":
            await flow.call(task("ship"))
        elif then == "a message":
            flow.publish(Said(what="too late"))

    async def code(flow, placed: Placed):
        await flow.first(part(flow), flow.sleep(10, name="deadline"))
        flow.publish(Said(what="over"))

    h = run(code)
    cold(h, 10)
    assert said(h) == []

    h.stub("stop", returns="stopped"), h.advance(0)

    assert (said(h), names(h)[1:]) == (["stopped", "over"], ["stop", "release"])
    assert (status(h, "wf"), h.failed.list()) == ("completed", [])


async def race(flow):
    await flow.first(after_a_success(flow), flow.sleep(10))


async def only_a_race(flow, placed: Placed):
    await race(flow)


def test_a_race_inside_clean_up_still_stops_its_loser(run):
    async def part(flow):
        await after_a_success(flow)
        await flow.call(task("ship"))

    async def code(flow, placed: Placed):
        try:
            pass
        finally:
            await flow.first(part(flow), flow.sleep(10), flow.call(task("unstubbed")))

    h = run(code)
    cold(h, 10), h.stub("stop", returns="stopped"), h.advance(0)
    assert (said(h), "ship" in names(h), status(h, "wf")) == (["stopped"], False, "completed")


def test_a_failure_of_a_losers_clean_up_fails_the_workflow(run):
    h = run(only_a_race)
    cold(h, 10), h.stub("stop", raises=ValueError), h.advance(0)
    [entry] = h.failed.list()
    assert status(h, "wf") == "failed"

    h.stub("stop", returns="stopped"), h.failed.retry(entry.id), h.advance(0)
    assert (said(h), status(h, "wf")) == (["stopped"], "completed")


def test_an_abort_spares_a_losers_clean_up_too(run):
    h = run(only_a_race)
    cold(h, 10), abort(h), h.stub("stop", returns="stopped"), h.advance(0)
    assert (said(h), names(h)[-1], status(h, "wf")) == (["stopped"], "release", "aborted")


@pytest.mark.parametrize("source", ["a call", "a step"])
def test_a_gather_raises_after_that_clean_up_and_can_be_retried(run, source):
    faults = [ValueError()]

    def check(ctx):
        if faults:
            raise faults[0]

    async def failing(flow):
        await flow.sleep(10)
        await (flow.call(task("bad")) if source == "a call" else flow.step(check))

    async def code(flow, placed: Placed):
        await flow.gather(after_a_success(flow), failing(flow))

    h = run(code)
    cold(h, 600)
    assert status(h, "wf") == "live"
    h.stub("stop", returns="stopped"), cold(h, 600)
    [entry] = h.failed.list()
    assert (said(h), status(h, "wf")) == (["stopped"], "failed")

    faults.clear(), h.stub("bad"), h.failed.retry(entry.id, force=True), cold(h, 0)
    assert (names(h).count("stop"), status(h, "wf")) == (1, "completed")


def test_a_rewind_to_a_losers_clean_up_keeps_the_decision(run):
    async def code(flow, placed: Placed):
        await race(flow)
        await flow.sleep(999)

    h = run(code)
    cold(h, 10), h.stub("stop", returns="stopped"), cold(h, 0)
    h.instances.rewind("wf", "k", to=4), cold(h, 999)
    assert (names(h), status(h, "wf")) == (["start", "stop", "release", "release"], "completed")


def test_a_record_in_which_that_clean_up_was_cancelled_replays_as_it_ran(run, monkeypatch):
    async def code(flow, placed: Placed):
        await race(flow)
        await flow.sleep(999)

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(machine, "is_clean_up", lambda frames: False)
        h = run(code)
        h.advance(10)

    h.stub("stop", returns="stopped"), cold(h, 999)
    assert (said(h), status(h, "wf"), h.failed.list()) == ([], "completed", [])
