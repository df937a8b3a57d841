"""An outcome is unknown just when some run of the call may have had its effect."""

import asyncio
import threading
from contextlib import suppress

import pytest
from celery import chain
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

from celery_sagas import Abort, CallFailed, Flow, RetryPolicy, workflow
from celery_sagas.worker import awaiting
from celery_sagas.worker.running import Cancellation, cancellation
from tests.calls.parts import Begin, Do, calling, names, status, task

REFUND = task("refund", immutable=True)


def raising(*errors):
    """A stub that raises each of these in turn."""
    left = list(errors)

    def run(*_):
        raise left.pop(0)

    return run


@pytest.mark.parametrize("target", [task("charge"), chain(task("charge"), task("mail"))])
@pytest.mark.parametrize("seconds", [15, 3600], ids=["between attempts", "after the last"])
@pytest.mark.parametrize("first", ["fails", "meets its hard limit", "is lost"])
def test_later_failures_do_not_erase_an_unknown_run(harness, target, first, seconds):
    policy = RetryPolicy(3, delay=10, backoff=10)
    h = harness(calling(target, retry=policy, undo=REFUND, if_unknown="undo"))
    error = TimeLimitExceeded if first == "meets its hard limit" else OSError
    h.stub("charge", returns=raising(error, OSError, OSError)), h.stub("refund")
    h.lose("charge", times=first == "is lost")
    h.send(Begin()), h.advance(30 + seconds), h.send(Do(what="abort"))
    assert names(h).count("refund") == (first != "fails")


@pytest.mark.parametrize("first", [OSError, TimeLimitExceeded])
def test_an_operators_retry_that_fails_does_not_erase_an_unknown_run(harness, first):
    h = harness(calling(task("charge"), undo=REFUND, if_unknown="undo", on_failure=None))
    h.stub("charge", returns=raising(first, OSError)), h.stub("refund")
    h.send(Begin()), h.failed.retry(h.failed[0]), h.send(Do(what="abort"))
    assert names(h).count("refund") == (first is TimeLimitExceeded)


@pytest.mark.every_database
def test_a_member_that_succeeded_after_it_was_lost_leaves_no_doubt(harness):
    h = harness(calling(chain(task("reserve"), task("charge")), undo=REFUND))
    h.stub("reserve"), h.lose("reserve"), h.stub("charge", raises=OSError)
    h.send(Begin()), h.advance(60), h.send(Do(what="abort"))
    assert h.failed == []


@pytest.mark.parametrize("if_unknown", ["park", "undo"])
@pytest.mark.parametrize("limit", [None, "one"])
@pytest.mark.parametrize("ending", ["completed", "aborted"])
def test_a_task_that_timed_out_and_was_barred_in_its_queue_had_no_effect(
    harness, ending, limit, if_unknown
):
    @workflow(key="key")
    async def pay(flow: Flow, begin: Begin) -> None:
        with suppress(CallFailed):
            options = {"undo": REFUND, "limit": limit, "if_unknown": if_unknown}
            await flow.call(task("charge"), timeout=1, **options)
        if ending == "aborted":
            raise Abort

    h, runs = harness(pay, sagas_limits={"one": {"concurrency": 1}}), []
    h.send(Begin()), h.advance(5)
    h.stub("charge", returns=lambda: runs.append(1))
    assert (runs, names(h), h.failed, status(h, pay)) == ([], ["charge"], [], ending)


@pytest.mark.parametrize("ending", [asyncio.CancelledError, SoftTimeLimitExceeded])
@pytest.mark.parametrize("is_loop_running", [False, True])
def test_an_async_task_ends_only_after_its_threads(ending, is_loop_running):
    has_begun, effects = threading.Event(), []

    def charge(loop, is_stopped):
        has_begun.set()
        asyncio.run_coroutine_threadsafe(is_stopped.wait(), loop).result(60)
        # These finish only if the loop goes on after the task's own code has ended.
        for _ in range(20):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(60)
        effects.append("charged")

    async def code():
        loop, is_stopped = asyncio.get_running_loop(), asyncio.Event()
        charging = asyncio.ensure_future(asyncio.to_thread(charge, loop, is_stopped))
        try:
            while ending is SoftTimeLimitExceeded and not has_begun.is_set():
                await asyncio.sleep(0.001)
            if ending is SoftTimeLimitExceeded:
                raise ending
            await charging
        finally:
            is_stopped.set()

    def run():
        token = cancellation.set(Cancellation(has_begun.is_set))
        with pytest.raises(ending):
            awaiting.complete(None, code())
        cancellation.reset(token)

    async def run_in_loop():
        run()

    asyncio.run(run_in_loop()) if is_loop_running else run()
    assert effects == ["charged"]
