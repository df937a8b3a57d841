"""Each of these is the smallest form of a fault that the generated workflows can meet."""

import pytest

from celery_sagas import Unrecoverable
from tests.calls.parts import Begin, Do, caller, names, status, task
from tests.workflows.test_flow import Approved, Placed, flow_of


def listed(h):
    return [each.type for each in h.failed]


def retry_all(h, **options):
    for each in h.failed:
        h.failed.retry(each, **options)


async def nap(flow, placed):
    await flow.sleep(10)


@pytest.mark.parametrize("how", ["untaken", "kept by a pause", "second start", "failed the code"])
def test_a_listed_message_that_is_retried_with_no_run_to_take_it_stays_listed(harness, how):
    async def fussy(flow, placed):
        raise KeyError(await flow.receive(Approved))

    code = flow_of(fussy if how == "failed the code" else nap, if_completed="ignore")
    h = harness(code, raise_errors=False)
    h.send(Placed())
    if how == "kept by a pause":
        h.instances.pause(code, "k")
    h.send(message := Placed(n=1) if how == "second start" else Approved())
    h.advance(100)
    if status(h, code) != "completed":
        h.instances.abort(code, "k")
    for _ in range(2):
        retry_all(h, force=True)
        assert listed(h) == [type(message).__name__]


def test_a_message_kept_while_the_first_turn_had_failed_is_listed_if_untaken(harness):
    broken = [True]

    async def code(flow, placed):
        await flow.step(lambda ctx: 1 // (not broken))

    h = harness(flow_of(code), raise_errors=False)
    h.send(Placed())
    h.advance(100)
    h.send(Approved())
    broken.clear()
    retry_all(h)
    assert (status(h, "wf"), listed(h)) == ("completed", ["Approved"])


def test_a_start_that_replaces_a_run_but_may_not_follow_it_is_listed(harness):
    h = harness(flow_of(nap, if_running="replace", if_completed="ignore"))
    h.send(Placed())
    h.send(Placed(n=1))
    assert (status(h, "wf"), listed(h)) == ("aborted", ["Placed"])


def test_the_journal_tells_of_an_abort_that_ends_when_its_clean_up_fails(harness):
    async def code(flow, placed):
        try:
            await flow.sleep(10)
        finally:
            raise KeyError

    h = harness(flow_of(code), raise_errors=False)
    h.send(Placed())
    h.instances.abort("wf", "k")
    h.advance(100)
    assert h.instances.journal("wf", "k")[-1].event == "aborted"


@pytest.mark.parametrize(("after", "is_undone"), [(2, True), (500, False)])
def test_a_retried_call_keeps_its_id_only_if_it_has_not_been_undone(harness, after, is_undone):
    async def code(flow, placed):
        try:
            await flow.call(task("charge"), undo=task("refund"), timeout=1)
        finally:
            await flow.sleep(10)

    h = harness(flow_of(code), raise_errors=False)
    h.stub("charge", after=after), h.stub("refund")
    h.send(Placed())
    h.advance(100)
    retry_all(h, force=True)
    # The second run does not overlap the first.
    h.advance(after)
    first, second = (each.id for each in h.tasks if each.name == "charge")
    assert ("refund" in names(h), first != second) == (is_undone, is_undone)


@pytest.mark.parametrize("act", ["abort", "terminate"])
def test_messages_in_and_behind_a_retry_are_listed_if_the_workflow_is_ended(harness, act):
    async def fussy(flow, placed):
        raise KeyError(await flow.receive(Approved))

    h = harness(flow_of(fussy), raise_errors=False)
    for each in (Placed(), Approved(by="retried"), Approved(by="behind")):
        h.send(each)
    h.advance(1), getattr(h.instances, act)("wf", "k"), h.advance(600)
    h.send(Approved(by="late"))
    assert listed(h) == ["Approved"] * 2


def test_a_message_in_a_retry_is_listed_if_its_class_saga_is_aborted(harness):
    saga = caller(lambda saga, ctx: None, fail=lambda saga, ctx: 1 // 0)
    h = harness(saga, raise_errors=False)
    h.send(Begin()), h.send(Do(what="fail")), h.instances.abort(saga, "k"), h.advance(600)
    assert listed(h) == ["Do"]


def test_an_error_fails_the_workflow_that_an_earlier_input_of_its_batch_started(harness):
    async def code(flow, placed):
        raise Unrecoverable(await flow.receive(Approved))

    h = harness(flow_of(code), raise_errors=False, sagas_batch_size=100)
    with h.outage(1):
        h.send(Placed()), h.send(Approved())
    assert (status(h, "wf"), listed(h)) == ("failed", ["Approved"])


def test_a_second_forced_retry_undoes_a_call_that_the_first_had_put_off(harness):
    async def code(flow, placed):
        try:
            await flow.call(task("bad"))
        finally:
            await flow.call(task("close"), undo=task("open"))

    h = harness(flow_of(code), raise_errors=False)
    h.stub("bad", raises=ValueError), h.stub("close"), h.stub("open", after=10), h.send(Placed())
    for _ in range(2):
        retry_all(h, force=True), h.advance(60)
    assert [each for each in names(h) if each != "bad"] == ["close", "open"] * 2 + ["close"]


@pytest.mark.every_database
def test_every_input_is_put_aside_while_it_is_paused_with_several_timeouts_due(harness):
    async def code(flow, placed):
        await flow.gather(flow.sleep(1), flow.sleep(2), flow.sleep(3))
        await flow.gather(flow.receive(Approved), flow.receive(Approved))

    h = harness(flow_of(code), max_steps=50)
    h.send(Placed()), h.instances.pause("wf", "k"), h.advance(3600)
    h.send(Approved()), h.send(Approved())
    assert len(h.held) == 2
    h.instances.resume("wf", "k")
    assert (status(h, "wf"), h.failed) == ("completed", [])
