"""An accepted message is given to its code, starts the next run, or is listed."""

import pytest
from pydantic import model_validator

from celery_sagas import (
    AskFailed,
    AskTimeout,
    CallFailed,
    Message,
    NotFound,
    Rejected,
    workflow,
)
from tests.calls.parts import names, status, task
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said


async def brief(flow, placed):
    flow.reply(Said(what=f"began {placed.n}"))
    try:
        await flow.sleep(10)
    finally:
        flow.publish(Said(what=placed.n))


def events(h):
    return [each.event for each in h.instances.journal("wf", "k")]


def test_a_duplicate_start_joins_the_run_and_gets_its_reply(harness):
    h = harness(flow_of(brief))
    answers = [h.ask(Placed(), Said).what for _ in range(2)]
    h.advance(60)
    assert (answers, said(h), h.failed) == (["began 0"] * 2, [0], [])
    assert "duplicate" in events(h)


@pytest.mark.parametrize(
    ("policy", "ended", "listed"),
    [("fail", [0], 2), ("queue", [0, 1, 2], 0), ("replace", [0, 1, 2], 0), ("ignore", [0], 0)],
)
def test_what_another_start_does_to_a_live_key(harness, policy, ended, listed):
    h = harness(flow_of(brief, if_running=policy))
    h.send(Placed()), h.send(Placed(n=1)), h.send(Placed(n=2))
    h.advance(10 if policy == "replace" else 30)
    assert (said(h), len(h.failed), status(h, "wf")) == (ended, listed, "completed")


def test_a_refused_start_can_be_retried_after_the_end(harness):
    h = harness(flow_of(brief))
    h.send(Placed()), h.send(Placed(n=1)), h.failed.retry(h.failed[0])
    assert ("still running" in h.failed[0].error, status(h, "wf")) == (True, "live")
    h.advance(10), h.failed.retry(h.failed[0]), h.advance(10)
    assert (said(h), h.failed) == ([0, 1], [])


def test_an_equal_start_is_no_duplicate_once_another_message_has_come(harness):
    h = harness(flow_of(brief))
    h.send(Placed()), h.send(Approved()), h.send(Placed())
    assert [each.type for each in h.failed] == ["Placed"]


async def batching(flow, placed):
    await flow.sleep(10)
    approved = await flow.receive(Approved, timeout=0) if placed.n else None
    flow.publish(Said(what=[placed.n, approved and approved.by]))


def test_the_oldest_start_begins_the_next_run_and_what_is_behind_it_follows(harness):
    h = harness(flow_of(batching, receives=[Approved, Placed]))
    for each in (Placed(), Approved(by="ahead"), Placed(n=1), Approved(by="behind"), Placed(n=2)):
        h.send(each)
    h.advance(30)
    assert said(h) == [[0, None], [1, "behind"], [2, None]]
    assert [each.body for each in h.failed] == [b'{"order":"k","by":"ahead"}']


@pytest.mark.parametrize("how", ["abort", "terminate", "if_completed", "paused"])
def test_nothing_starts_after_an_end_from_outside(harness, how):
    completed = "ignore" if how == "if_completed" else "restart"
    h = harness(flow_of(batching, if_running="queue", if_completed=completed))
    h.send(Placed())
    if how == "paused":
        h.instances.pause("wf", "k")
    h.send(Placed(n=1)), h.send(Approved())
    if how != "if_completed":
        getattr(h.instances, "abort" if how == "paused" else how)("wf", "k")
    h.advance(60)
    assert [each.type for each in h.failed] == ["Placed", "Approved"]
    assert [1, "ann"] not in said(h)


def test_erasing_deletes_untaken_messages(harness):
    h = harness(flow_of(batching, if_running="queue"))
    h.send(Placed()), h.send(Placed(n=1)), h.send(Approved()), h.instances.erase("wf", "k")
    h.send(Placed(n=3)), h.advance(60)
    assert (said(h), h.failed) == ([[3, None]], [])


def test_an_untaken_question_is_not_reported_as_handled(harness):
    h = harness(flow_of(brief, if_untaken="ignore"))
    h.send(Placed())
    with pytest.raises(AskFailed, match="was never taken"):
        h.ask(Approved())
    assert (h.failed, events(h).count("untaken")) == ([], 1)


def test_a_message_that_a_failed_gather_had_taken_goes_back(harness):
    async def code(flow, placed):
        try:
            await flow.gather(flow.receive(Approved), flow.call(task("a")))
        except CallFailed:
            flow.publish(Said(what=[(await flow.receive(Approved)).by for _ in range(2)]))

    h = harness(flow_of(code))
    h.send(Placed()), h.send(Approved(by="first")), h.send(Approved(by="second"))
    h.stub("a", raises=ValueError)
    assert (said(h), h.failed) == ([["first", "second"]], [])


def test_each_of_many_askers_gets_the_answer_of_its_own_part(harness):
    async def serve(flow):
        approved = await flow.receive(Approved)
        await flow.sleep(1000 - 2 * int(approved.by))
        flow.reply(Said(what=approved.by))

    async def code(flow, placed):
        await flow.gather(*(serve(flow) for _ in range(110)))

    h = harness(flow_of(code))
    h._runtime.rehearses = False
    h.send(Placed())
    for n in range(110):
        with pytest.raises(AskTimeout):
            h.ask(Approved(by=str(n)), Said, message_id=str(n), timeout=0.01)
    h.advance(1000)
    for n in (109, 105):
        assert h.ask(Approved(by=str(n)), Said, message_id=str(n)).what == str(n)


@pytest.mark.every_database
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("shape", ["finally", "gather"])
def test_rejected_refuses_only_the_message_though_clean_up_surrounds_it(harness, shape, early):
    async def guarded(flow, wait):
        try:
            return await wait
        finally:
            await flow.call(task("unlock"))

    async def take(flow):
        if (approved := await flow.receive(Approved)).by == "nobody":
            raise Rejected("who?")
        return approved.by

    async def code(flow, placed):
        await flow.sleep(5 * early)
        if shape == "finally":
            flow.publish(Said(what=await guarded(flow, take(flow))))
        else:
            flow.publish(Said(what=await flow.first(guarded(flow, flow.sleep(99)), take(flow))))

    h = harness(flow_of(code))
    h.stub("unlock"), h.send(Placed())
    with pytest.raises(Rejected, match="who"):
        h.ask(Approved(by="nobody"), Said)
    assert names(h) == []
    h.send(Approved())
    assert (said(h), names(h), h.failed) == (["ann"], ["unlock"], [])


def test_a_rejection_that_the_code_catches_is_its_own_business(harness):
    def check(ctx):
        raise Rejected("no")

    async def code(flow, placed):
        await flow.receive(Approved)
        try:
            await flow.step(check)
        except Rejected:
            await flow.call(task("a"))
        flow.reply(Said(what="caught"))

    h = harness(flow_of(code))
    h.stub("a"), h.send(Placed())
    assert (h.ask(Approved(), Said).what, names(h)) == ("caught", ["a"])


def test_reject_refuses_a_message_at_any_time_and_needs_no_replay(harness):
    async def code(flow, placed):
        began.append(1)
        while True:
            await flow.receive(Approved), await flow.sleep(1)
            flow.reject("no")

    began, h = [], harness(flow_of(code))
    h._runtime.rehearses = False
    h.send(Placed())
    for _ in range(3):
        with pytest.raises(Rejected, match="no"):
            h.ask(Approved(), Said)
    assert (began, events(h).count("rejected")) == ([1], 3)


def test_rejected_that_comes_too_late_fails_with_advice(harness):
    async def code(flow, placed):
        await flow.receive(Approved), await flow.sleep(1)
        raise Rejected("no")

    h = harness(flow_of(code), raise_errors=False)
    h.send(Placed()), h.send(Approved()), h.advance(1)
    assert ("flow.reject" in h.failed[0].error, status(h, "wf")) == (True, "failed")


@pytest.mark.parametrize("ending", ["restart", "return"])
def test_draining_a_backlog_decodes_each_message_a_fixed_number_of_times(harness, ending):
    class Job(Message):
        order: str = "k"

        @model_validator(mode="after")
        def count(self):
            decoded.append(1)
            return self

    async def code(flow, job: Job):
        await flow.sleep(1)
        if ending == "restart":
            flow.restart(await flow.receive(Job))

    decoded, h = [], harness(workflow(key="order", name="wf", receives=[Job])(code))
    h._runtime.rehearses = False
    h.sagas.send_many([Job() for _ in range(40)]), decoded.clear(), h.advance(40)
    assert (39 <= len(decoded) <= 40 * 5, h.timeouts, h.failed) == (True, [], [])


@pytest.mark.parametrize("act", ["abort", "terminate"])
@pytest.mark.parametrize("delay", [None, 60])
def test_a_start_that_is_stopped_before_its_first_turn_runs_no_code(harness, act, delay):
    def count(placed: Placed, ctx):
        ctx.publish(Said(what="counted"))

    h = harness(flow_of(brief), count)
    with h.outage(5):
        h.send(Placed(), delay=delay), h.send(Placed(order="other"), delay=1)
        getattr(h.instances, act)("wf", "k")
        with pytest.raises(NotFound):
            h.instances.abort("wf", "absent")
    h.advance(100)
    assert status(h, "wf") == {"abort": "aborted", "terminate": "terminated"}[act]
    assert (said(h).count("counted"), said(h).count(0), h.failed) == (2, 1, [])


def test_a_rejection_is_of_its_own_message_though_clean_up_has_taken_another(harness):
    async def code(flow, placed):
        await flow.sleep(1)
        try:
            if (await flow.receive(Approved)).by == "bad":
                raise Rejected("no")
        finally:
            flow.publish(Said(what=(await flow.receive(Approved)).by))

    h = harness(flow_of(code))
    h.send(Placed())
    ids = [h.send(Approved(by=by)) for by in ("bad", "ann", "bob")]
    h.advance(1)
    rejected = [e.message_id for e in h.instances.journal("wf", "k") if e.event == "rejected"]
    assert (rejected, said(h)) == (ids[:1], ["bob"])
