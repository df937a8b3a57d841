"""No turn of events leaves a workflow waiting for something that cannot come."""

import pytest

from celery_sagas import (
    Abort,
    AskFailed,
    InvalidArgument,
    ReceiveTimeout,
    Rejected,
    Saga,
    Sleep,
    Unrecoverable,
    starts,
    workflow,
)
from celery_sagas.testing import Harness, explore
from celery_sagas.workflows import records
from tests.calls.parts import names, status
from tests.support.servers import unique_name
from tests.workflows.test_flow import Approved, Placed, Said, checkout, flow_of, said


@pytest.fixture
def declined(harness):
    """The charge fails, and the code does not catch that."""
    h = harness(flow_of(checkout), raise_errors=False, sagas_retry_delays=[])
    h.stub("reserve"), h.stub("release"), h.stub("charge", raises=ValueError("declined"), after=1)
    return h


def test_an_uncaught_failure_is_listed_and_told_and_does_not_hold_up_an_abort(declined):
    with pytest.raises(AskFailed, match="declined"):
        declined.ask(Placed(), Said)
    assert [(each.task, each.status) for each in declined.calls] == [("charge", "failed")]
    assert declined.calls.list(status="failed") == declined.calls.list()
    declined.instances.abort("wf", "k")
    assert (status(declined, "wf"), names(declined)[-1]) == ("aborted", "release")
    assert declined.failed == []


def test_what_a_workflow_awaits_cannot_be_discarded(declined):
    declined.send(Placed()), declined.advance(1)
    with pytest.raises(InvalidArgument, match="would wait for ever"):
        declined.failed.discard(declined.failed[0])
    declined.instances.terminate("wf", "k")
    declined.failed.discard(declined.failed[0])
    assert declined.failed == []


def test_nor_can_the_news_that_its_sleep_was_cancelled(harness):
    async def code(flow, placed):
        await flow.sleep(5)

    h = harness(flow_of(code), raise_errors=False, sagas_retry_delays=[])
    h.send(Placed()), h.timeouts.cancel(h.timeouts[0])
    with pytest.raises(InvalidArgument, match="would wait for ever"):
        h.failed.discard(h.failed[0])


@pytest.mark.every_database
def test_a_child_that_aborted_can_be_run_anew(harness):
    async def child(flow, approved: Approved):
        await flow.sleep(5)

    async def parent(flow, placed):
        await flow.call(Approved())

    code = flow_of(parent, receives=[]), workflow(key="order")(child)
    h = harness(*code, raise_errors=False, sagas_retry_delays=[])
    h.send(Placed()), h.instances.abort("child", "k")
    h.calls.retry(h.calls[0]), h.advance(5)
    assert (status(h, "wf"), h.failed) == ("completed", [])


@pytest.mark.parametrize("cold", [False, True])
def test_rejecting_an_early_message_refuses_that_one_and_not_what_woke_the_workflow(harness, cold):
    def note(ctx, text):
        ctx.publish(Said(what=text))

    async def code(flow, placed):
        await flow.sleep(5)
        await flow.step(note, "open")
        while True:
            await flow.step(note, by := (await flow.receive(Approved)).by)
            if by == "nobody":
                raise Rejected("who?")

    h = harness(flow_of(code))
    h.send(Placed()), h.send(Approved())
    with pytest.raises(Rejected, match="who"):
        h.ask(Approved(by="nobody"), Said)
    if cold:
        records.cache.clear()
    h.send(Approved(by="bob"))
    assert (said(h), h.failed) == (["open", "ann", "bob"], [])
    assert [e.type for e in h.instances.journal("wf", "k") if e.event == "rejected"] == ["Approved"]


def test_its_attempts_hold_when_a_call_has_woken_it():
    with Harness(flow_of(checkout, attempts=1), raise_errors=False) as h:
        h.stub("reserve", raises=ValueError), h.send(Placed())
        assert [each.attempts for each in h.failed] == [1]


def test_messages_that_it_never_took_are_listed_when_it_ends():
    async def code(flow, placed):
        await flow.sleep(1)

    with Harness(flow_of(code)) as h:
        h.send(Placed()), h.send(Approved()), h.advance(1)
        assert h.failed[0].error.startswith("Approved was never taken: wf 'k' ended first.")


def test_a_workflow_stands_wherever_a_saga_class_does():
    with Harness(code := flow_of(checkout)) as h:
        h.send(Placed())
        assert [each.task for each in h.calls.list(saga=code, key="k")] == ["reserve"]
        h.stub("reserve"), h.stub("charge")
        assert [each.name for each in h.timeouts.list(saga=code, key="k")] == ["approval"]
        assert h.instances.list(saga=code)[0].state == h.state(code, "k") is not None
        assert h.sagas.reindex(code) == 1


def test_a_class_sagas_instance_is_not_taken_for_a_workflows(harness):
    class Old(Saga, key="order", name="wf"):
        order: str

        @starts
        def placed(self, message: Placed, ctx):
            pass

    harness(Old, sagas_endpoint=(name := unique_name())).send(Placed())
    with pytest.raises(Unrecoverable, match="was started by a saga class"):
        harness(flow_of(checkout), sagas_endpoint=name).send(Approved())


def test_the_explorer_orders_a_workflows_waits():
    async def code(flow, placed):
        if await flow.receive(Approved, timeout=5) is None:
            raise Abort
        await flow.sleep(1)

    def ended(h):
        endings.add(status(h, "wf"))

    endings = set()
    options = {"at_end": ended, "duplicates": 0, "retries": 0, "losses": 0}
    messages, timeouts = [Placed(), Approved()], [Sleep, ReceiveTimeout]
    explore(flow_of(code), messages=messages, timeouts=timeouts, **options)
    assert endings == {"completed", "aborted"}
