"""A handle, and what is sent through it, stay with one run of a key."""

import pytest
from celery import signature

from celery_sagas import ChangeRejected, Flow, InvalidArgument, Message, NotFound, workflow
from celery_sagas.testing import Harness

DAY = 86_400


class Approved(Message):
    order: int
    by: str


class Opened(Message):
    order: int


def approval(**options):
    @workflow(key="order", receives=[Approved], lookups="label", **options)
    async def job(flow: Flow, order: int, label: str = "") -> str:
        flow.set(label=label)
        return label + (await flow.receive(Approved)).by

    return job


class Done(Message):
    order: int


@workflow(key="order", receives=[Done], lookups="stage")
async def opened(flow: Flow, start: Opened) -> int:
    flow.set(stage="open")
    await flow.receive(Done)
    return start.order


@pytest.mark.parametrize("if_running", ["queue", "replace"])
def test_a_message_for_a_second_start_waits_for_its_own_run(harness, if_running):
    job = approval(if_running=if_running)
    h = harness(job)
    first = job.delay(1, "a")
    with h.outage(1):
        second = job.delay(1, "b")
        second.send(Approved(order=1, by="2"))
    if if_running == "queue":
        assert (first.status, second.status) == ("live", "pending")
        first.send(Approved(order=1, by="1"))
        assert first.get(0) == "a1"
    assert (second.get(0), list(h.failed)) == ("b2", [])


def test_a_message_for_a_start_that_joins_reaches_the_joined_run(harness):
    job = approval()
    h = harness(job)
    first = job.delay(1, "a")
    with h.outage(1):
        job.delay(1, "a").send(Approved(order=1, by="1"))
    assert first.get(0) == "a1"


def test_a_message_for_a_refused_start_is_listed_and_can_be_retried(harness):
    job = approval()
    h = harness(job, raise_errors=False)
    first = job.delay(1, "a")
    with h.outage(1):
        sent = job.delay(1, "b").send(Approved(order=1, by="2"))
    assert first.status == "live"
    assert "began no run" in h.failed.get(sent).error
    h.failed.retry(sent)
    assert first.get(0) == "a2"


def test_a_message_for_an_aborted_start_does_not_reach_the_next_run(harness):
    job = approval()
    h = harness(job, raise_errors=False)
    first = job.apply_async([1, "a"], countdown=60)
    sent = first.send(Approved(order=1, by="1"))
    first.abort()
    assert job.delay(1, "b").status == "live"
    assert "began no run" in h.failed.get(sent).error


@pytest.mark.every_database
def test_a_message_waits_as_long_as_its_start_does(harness):
    job = approval()
    h = harness(job)
    later = job.apply_async([1, "a"], countdown=3 * 3600 + 5)
    later.send(Approved(order=1, by="1"))
    sooner = job.delay(1, "b")
    sooner.send(Approved(order=1, by="2"))
    assert (sooner.get(0), later.get(DAY), list(h.failed)) == ("b2", "a1", [])


def test_a_waiting_message_does_not_hold_up_the_live_runs_calls_and_timers(harness):
    @workflow(key="order", receives=[Done], if_running="queue")
    async def slow(flow: Flow, order: int, label: str) -> str:
        await flow.sleep(5)
        await flow.call(signature("work"))
        await flow.receive(Done, timeout=5)
        return label

    h = harness(slow)
    h.stub("work", after=5)
    first = slow.delay(1, "a")
    with h.outage(1):
        second = slow.delay(1, "b")
        second.send(Done(order=1))
    h.instances.pause(slow, 1)
    h.instances.resume(slow, 1)
    assert (first.get(20), second.get(20)) == ("a", "b")
    assert h.instances.steps(slow, 1)[-1].status == "succeeded"


def test_a_handle_that_has_outlived_its_retention_sends_to_no_later_run():
    job = approval()
    with Harness(job, raise_errors=False) as h:
        first = job.delay(1, "a")
        first.abort()
        h.advance(8 * DAY)
        second = job.delay(1, "b")
        sent = first.send(Approved(order=1, by="1"))
        h.advance(DAY)
        assert (second.status, h.failed[0].id) == ("live", sent)


@pytest.mark.parametrize("options", [{}, {"link": signature("notify")}])
def test_a_known_task_id_gives_the_first_starts_key_or_is_refused(harness, options):
    job = approval()
    harness(job, opened)
    job.apply_async([1], task_id="hook", **options)
    assert job.apply_async([2], task_id="hook", **options).key == 1
    with pytest.raises(InvalidArgument, match="that of another start"):
        opened.apply_async([Opened(order=1)], task_id="hook", **options)


@pytest.mark.every_database
@pytest.mark.parametrize("as_child", [False, True])
def test_a_run_that_delay_did_not_start_is_found_by_its_id(harness, as_child):
    @workflow
    async def parent(flow: Flow) -> int:
        return await flow.call(Opened(order=1))

    job = approval()
    h = harness(opened, parent, job)
    parent.delay() if as_child else h.send(Opened(order=1))
    handle = opened.handle(id=opened.handle(1).id)
    assert (handle.key, handle.status) == (1, "live")
    for other in (job.handle(id=handle.id), opened.handle(id="é😀")):
        with pytest.raises(NotFound):
            other.ready()
    handle.send(Done(order=1))
    assert handle.get(0) == 1
    with pytest.raises(ChangeRejected):
        handle.abort()


def test_a_found_handle_stays_with_the_run_that_was_found(harness):
    job = approval()
    h = harness(job, opened)
    job.delay(1, "a")
    h.send(Opened(order=1))
    [found], [sent] = h.find(job, label="a"), h.find(opened, stage="open")
    found.send(Approved(order=1, by="1"))
    sent.abort()
    assert sent.status == "aborted"
    job.delay(1, "b")
    h.send(Opened(order=1))
    assert found.get(0) == "a1"
    with pytest.raises(ChangeRejected):
        found.abort()
    with pytest.raises(NotFound):
        sent.abort()
    assert job.handle(1).status == opened.handle(1).status == "live"


def test_a_loaded_run_is_found_by_its_handles_id():
    job = approval()
    with Harness(job) as h:
        id, export = job.delay(1, "a").id, h.instances.export(job, 1)
    with Harness(job) as h:
        h.load(export)
        [found] = h.find(job, label="a")
        found.send(Approved(order=1, by="1"))
        assert (found.id, found.get(0), job.handle(id=id).get(0)) == (id, "a1", "a1")


def test_a_result_that_json_lacks_is_passed_on():
    @workflow
    async def ids(flow: Flow) -> dict[str, set[int]]:
        return {"ids": {7}}

    with Harness(ids) as h:
        h.stub("notify", returns=(got := []).append)
        h.sagas.enqueue(ids.s() | signature("notify"))
        assert got == [{"ids": [7]}]


def test_an_untaken_early_message_still_starts_the_next_run():
    class Ping(Message):
        order: int
        n: int

    @workflow(key="order", receives=[Ping])
    async def pinged(flow: Flow, ping: Ping) -> int:
        await flow.sleep(5)
        return ping.n

    with Harness(pinged) as h:
        first = pinged.apply_async([Ping(order=1, n=1)], countdown=5)
        first.send(Ping(order=1, n=2))
        h.advance(60)
        assert (first.get(), pinged.handle(1).get()) == (1, 2)
