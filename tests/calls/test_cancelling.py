"""What a cancel reaches, and how a call is run again while its earlier run is unfinished."""

import pytest
from celery import chord

from celery_sagas import Flow, cancelled, workflow
from celery_sagas.tasks.queues import note_unleased
from tests.calls.parts import Begin, Do, caller, calling, names, status, task
from tests.calls.test_queues import LEASE, Broker

REFUND = task("refund", immutable=True)


def end(harness, cls, how):
    getattr(harness.instances, how)(cls, "k")


@pytest.mark.parametrize("how", ["abort", "terminate"])
@pytest.mark.parametrize("timeout", [None, 10])
def test_a_queued_task_never_starts_once_its_saga_is_ended(harness, how, timeout):
    h, runs = harness(cls := calling(task("a"), timeout=timeout)), []
    h.send(Begin()), h.advance(10), end(h, cls, how)
    h.stub("a", returns=lambda: runs.append(1))
    assert (runs, "a was not started" in h.timeline()) == ([], True)


def test_an_abort_is_seen_by_a_running_task_whose_call_timed_out(harness):
    h, seen = harness(calling(task("a"), timeout=10)), []
    h.stub("a", returns=lambda: seen.append(cancelled()), after=60)
    h.send(Begin(key="kept")), h.send(Begin()), h.advance(10), h.send(Do(what="abort"))
    h.advance(50)
    assert sorted(seen) == [False, True]


def test_an_abort_leaves_the_calls_of_an_earlier_saga_with_its_key_alone(harness):
    h, runs = harness(calling(task("a"))), []
    h.send(Begin()), h.send(Do(what="complete")), h.send(Begin()), h.send(Do(what="abort"))
    h.stub("a", returns=lambda: runs.append(1))
    assert (len(h.tasks), runs) == (2, [1])


def unleased(harness, evidence):
    """Make the queue "q" one whose consumer takes no leases."""
    if evidence == "an earlier report":
        with harness._runtime.transaction() as store:
            note_unleased(store, ["q"], harness.now)
    else:
        Broker(harness).copies_after(2 * LEASE)


@pytest.mark.parametrize("evidence", ["an earlier report", "an empty queue"])
def test_an_abort_does_not_wait_for_a_task_that_may_run_unseen_but_lists_its_undo(
    harness, evidence
):
    h = harness(cls := calling(task("charge", queue="q"), undo=task("refund")))
    h.stub("refund")
    h.send(Begin()), h.send(Begin(key="other")), unleased(h, evidence), h.send(Do(what="abort"))
    assert ["not known whether charge" in each.error for each in h.failed] == [True]
    h.calls.resolve(h.tasks[0].id, result="receipt")
    assert (h.tasks[-1].args, h.failed, status(h, cls)) == (("receipt",), [], "aborted")


@pytest.mark.every_database
def test_an_abort_ends_at_once_if_a_task_that_may_run_unseen_has_no_undo(harness):
    h = harness(cls := calling(task("charge", queue="q")))
    h.send(Begin()), unleased(h, "an empty queue"), h.send(Do(what="abort"))
    assert (status(h, cls), h.calls, h.failed) == ("aborted", [], [])


def test_cancel_call_does_not_promise_that_a_task_which_may_run_unseen_never_starts(harness):
    def cancel(saga, ctx):
        saga.told.append(ctx.cancel_call(saga.ids[0]))

    cls = caller(lambda saga, ctx: saga.call(ctx, task("a", queue="q")), cancel=cancel)
    h = harness(cls)
    h.send(Begin()), unleased(h, "an earlier report"), h.send(Do(what="cancel"))
    assert h.state(cls, "k").told == [
        False,
        "failed: The task was cancelled before it had an outcome.",
    ]


def timing_out(kind):
    """A saga whose call of "slow" goes to the failed list after ten seconds."""

    @workflow(key="key")
    async def waits(flow: Flow, begin: Begin) -> None:
        try:
            await flow.call(task("slow"), timeout=10)
        finally:
            if kind == "workflow that cleans up":
                await flow.sleep(1)

    return calling(task("slow"), timeout=10, on_failure=None) if kind == "class" else waits


KINDS = pytest.mark.parametrize("kind", ["class", "workflow", "workflow that cleans up"])


@KINDS
def test_a_call_runs_again_only_when_its_cancelled_earlier_run_has_stopped(harness, kind):
    h, ends = harness(timing_out(kind), raise_errors=False), []
    began = h.now
    h.stub("slow", after=15), h.send(Begin()), h.advance(12)
    h.failed.retry(h.failed[0], force=True)
    h.stub("slow", returns=lambda: ends.append(cancelled()), after=15), h.advance(2)
    assert names(h) == ["slow"]
    h.advance(2)
    first, second = h.tasks
    assert (ends, second.id, (second.at - began).seconds >= 15) == ([True], first.id, True)


@KINDS
def test_a_queued_earlier_run_never_starts_once_its_call_runs_again(harness, kind):
    h, runs = harness(timing_out(kind), raise_errors=False), []
    h.send(Begin()), h.advance(12)
    h.failed.retry(h.failed[0], force=True)
    h.stub("slow", returns=lambda: runs.append(1))
    assert (names(h), runs) == (["slow"] * 2, [1])


def test_an_undo_that_timed_out_does_not_overlap_its_retry(harness):
    h = harness(calling(task("charge"), undo=REFUND, timeout=10))
    h.stub("charge"), h.stub("refund", after=15)
    h.send(Begin()), h.send(Do(what="abort")), h.advance(12)
    h.failed.retry(h.failed[0]), h.advance(2)
    assert names(h) == ["charge", "refund"]
    h.advance(2)
    assert names(h) == ["charge", "refund", "refund"]


@pytest.mark.every_database
def test_a_chord_runs_again_only_when_the_members_beside_its_failure_have_stopped(harness):
    joined = chord([task("bad"), task("slow")], task("sum"))
    h = harness(calling(joined, on_failure=None))
    h.stub("bad", raises=ValueError, after=1), h.stub("slow", after=15)
    h.send(Begin()), h.advance(1)
    h.failed.retry(h.failed[0]), h.advance(13)
    assert names(h) == ["sum"]
    h.advance(2)
    assert names(h) == ["sum"] * 2
