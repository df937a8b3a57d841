"""Retry policies, expected exceptions, cancelling and async tasks, in the harness."""

import asyncio

import pytest
from celery import Celery, chain

from celery_sagas import (
    CallFailed,
    Flow,
    InvalidArgument,
    RetryPolicy,
    cancelled,
    workflow,
)
from tests.calls.parts import Begin, Do, caller, calling, names, status, task

REFUND = task("refund", immutable=True)
POLICY = RetryPolicy(attempts=4, delay=2, backoff=3, max_delay=10)


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(card)
        self.code = code


class Stolen(Declined):
    pass


def failing(harness, name="charge", times=99):
    """Stub a task to fail so many times. Returns the seconds at which it runs."""
    began, seconds = harness.now, []

    def run(*_):
        seconds.append((harness.now - began).total_seconds())
        if len(seconds) <= times:
            raise ValueError("no\nreally")
        return "paid"

    harness.stub(name, returns=run)
    return seconds


def catching(caught, **options):
    @workflow(key="key")
    async def pay(flow: Flow, begin: Begin) -> None:
        try:
            await flow.call(task("charge"), **options)
        except (CallFailed, Declined) as error:
            caught.append(error)
        await flow.sleep(86_400)

    return pay


def test_a_policy_waits_longer_each_time_and_only_the_last_attempt_has_an_outcome(harness):
    h = harness(cls := calling(task("charge"), retry=POLICY))
    seconds = failing(h)
    h.send(Begin()), h.advance(3)
    [call] = h.calls
    assert (call.status, call.failures, (call.due_at - h.now).seconds) == ("scheduled", 2, 5)
    assert h.state(cls, "k").told == []
    h.advance(3600)
    assert (seconds, len(h.state(cls, "k").told), h.calls) == ([0, 2, 8, 18], 1, [])


@pytest.mark.every_database
@pytest.mark.parametrize("limit", [None, "one"])
@pytest.mark.parametrize("target", [task("charge"), chain(task("charge"), task("mail"))])
def test_an_operator_ends_the_wait_for_the_next_attempt(harness, target, limit):
    cls = calling(target, retry=RetryPolicy(delay=3600), limit=limit)
    h = harness(cls, sagas_limits={"one": {"concurrency": 1}})
    seconds, _ = failing(h, times=1), h.stub("mail")
    h.send(Begin()), h.advance(60)
    h.calls.retry(h.calls[0].id), h.advance(7200)
    assert (seconds, len(h.state(cls, "k").told)) == ([0, 60], 1)


def test_a_policy_repeats_only_the_member_of_a_chain_that_failed(harness):
    h = harness(cls := calling(chain(task("reserve"), task("charge")), retry=POLICY))
    reserved, charged = failing(h, "reserve", 0), failing(h, "charge", 1)
    h.send(Begin()), h.advance(3600)
    assert (reserved, charged, h.state(cls, "k").told) == ([0], [0, 2], ["paid"])


def test_a_task_that_waits_for_its_next_attempt_gives_up_its_place(harness):
    saga = calling(task("charge"), task("other"), retry=POLICY, limit="one")
    h = harness(saga, sagas_limits={"one": {"concurrency": 1}})
    seconds = failing(h, times=1)
    h.stub("other", after=60)
    h.send(Begin()), h.advance(3600)
    assert seconds == [0, 60]


@pytest.mark.parametrize("where", ["handler", "caller"])
def test_an_enqueued_task_is_retried_and_its_last_failure_is_not_listed(harness, where):
    h = harness(caller(lambda saga, ctx: ctx.enqueue(task("charge"), retry=POLICY)))
    seconds = failing(h)
    h.send(Begin()) if where == "handler" else h.sagas.enqueue(task("charge"), retry=POLICY)
    h.advance(3600)
    assert (seconds, h.failed, h.calls) == ([0, 2, 8, 18], [], [])


def test_an_enqueued_task_is_listed_until_it_ends_and_runs_again_if_it_is_lost(harness):
    h = harness(calling())
    seconds = failing(h, times=0)
    h.lose("charge")
    task_id = h.sagas.enqueue(task("charge", task_id="own", countdown=5))
    assert h.calls.get(task_id).status == "scheduled"
    h.advance(5)
    assert h.calls.get(task_id).status == "running"
    h.advance(30)
    assert (seconds, h.calls) == ([35], [])


@pytest.mark.parametrize("stop", ["abort", "timeout", "cancel"])
def test_a_call_that_is_given_up_is_not_retried(harness, stop):
    def begin(saga, ctx):
        timeout = 1 if stop == "timeout" else None
        saga.call(ctx, task("charge"), retry=POLICY, undo=REFUND, timeout=timeout)

    h = harness(cls := caller(begin, cancel=lambda saga, ctx: ctx.cancel_call(saga.ids[0])))
    seconds = failing(h)
    h.send(Begin())
    h.advance(1) if stop == "timeout" else h.send(Do(what=stop))
    h.advance(3600)
    if stop != "abort":
        assert len(h.state(cls, "k").told) == 1
        h.send(Do(what="abort"))
    assert (seconds, names(h), status(h, cls)) == ([0], ["charge"], "aborted")


@pytest.mark.parametrize("cls", [Declined, Stolen])
def test_an_expected_exception_is_raised_as_itself_and_not_retried(harness, cls):
    h = harness(catching(caught := [], retry=POLICY, raises=[Declined]))
    h.stub("charge", raises=cls("visa", code=51))
    h.send(Begin())
    assert {(type(each), each.args, each.code) for each in caught} == {(cls, ("visa",), 51)}


def test_any_other_exception_is_a_call_failed_with_one_line_of_text(harness):
    h = harness(catching(caught := [], raises=[Declined]))
    failing(h)
    h.send(Begin())
    error = caught[-1]
    assert (error.error_type, error.message) == ("ValueError", "no\nreally")
    assert str(error) == "charge failed: ValueError: no really"


@pytest.mark.parametrize(
    "options",
    [{"attempts": 0}, {"attempts": 2.5}, {"delay": -1}, {"backoff": 0.5}, {"max_delay": "soon"}],
)
def test_a_policy_that_cannot_work_is_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        RetryPolicy(**options)


@pytest.mark.parametrize("options", [{"retry": 3}, {"raises": ["Declined"]}])
def test_options_of_the_wrong_type_are_refused(harness, options):
    h = harness(catching([], **options))
    with pytest.raises(InvalidArgument, match=f"{next(iter(options))}= takes"):
        h.send(Begin())


def test_a_queued_call_that_is_cancelled_never_starts(harness):
    def cancel(saga, ctx):
        saga.told.append(ctx.cancel_call(saga.ids[0]))

    h = harness(cls := caller(lambda saga, ctx: saga.call(ctx, task("a")), cancel=cancel))
    h.send(Begin()), h.send(Do(what="cancel"))
    assert (failing(h, "a"), h.state(cls, "k").told, h.calls) == ([], [True], [])


def test_a_task_that_returns_after_seeing_cancelled_is_undone(harness):
    h, seen = harness(cls := calling(task("charge"), undo=REFUND)), []
    h.stub("charge", returns=lambda: seen.append(cancelled()), after=60), h.stub("refund")
    h.send(Begin(key="kept")), h.send(Begin()), h.send(Do(what="abort")), h.advance(60)
    assert (seen, names(h)[2:], status(h, cls)) == ([False, True], ["refund"], "aborted")
    assert cancelled() is False


def test_an_abort_between_two_steps_of_a_chain_leaves_the_call_in_doubt(harness):
    h = harness(calling(chain(task("charge"), task("mail")), undo=REFUND))
    h.stub("charge")
    h.send(Begin()), h.send(Do(what="abort"))
    assert "not known whether" in h.failed[0].error


@pytest.mark.parametrize("is_aborted", [False, True])
def test_an_async_task_is_awaited_and_cancelled(harness, is_aborted):
    steps = []

    @Celery(set_as_current=False).task(name="charge", bind=True, shared=False, lazy=False)
    async def charge(self):
        try:
            await asyncio.sleep(600 if is_aborted else 0)
            return self.request.id
        finally:
            steps.append(cancelled())

    h = harness(cls := calling(task("charge"), undo=REFUND))
    h.stub(charge, returns=charge, after=60)
    h.send(Begin())
    if is_aborted:
        h.send(Do(what="abort"))
        assert "not known whether charge" in h.failed[0].error
    else:
        h.advance(60)
        assert h.state(cls, "k").told == [h.tasks[0].id]
    assert steps == [is_aborted]
