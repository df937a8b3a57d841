"""Starting a workflow with ``delay``, and what its handle says of the start."""

import gc
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from celery import signature
from pydantic import BaseModel, Field

from celery_sagas import (
    Abort,
    ChangeRejected,
    ConfigurationError,
    DeclarationError,
    Flow,
    InvalidArgument,
    Message,
    NotFound,
    Rejected,
    Saga,
    Unrecoverable,
    WorkflowFailed,
    starts,
    workflow,
)
from celery_sagas.store.receipts import Answers
from celery_sagas.testing import Harness

DAY = 86_400


class Report(BaseModel):
    rows: int
    total: Decimal
    day: date


class Go(Message):
    upload: int


@workflow(key="upload")
async def importing(
    flow: Flow, upload: int, dry_run: bool = False, *, day: date = date.min
) -> Report:
    await flow.sleep(60)
    return Report(rows=0 if dry_run else upload, total=Decimal("0.10"), day=day)


@workflow
async def add(flow: Flow, x: int, y: Annotated[int, Field(ge=0)] = 1) -> int:
    return x + y


def keyed(**options):
    @workflow(key="upload", receives=[Go], **options)
    async def job(flow: Flow, upload: int, label: str = "") -> str:
        await flow.receive(Go)
        return label

    return job


def test_the_result_comes_back_as_the_annotated_type(harness):
    h = harness(importing)
    handle = importing.delay(7, day=date(2030, 1, 2))
    assert (handle.key, handle.status, handle.ready()) == (7, "live", False)
    assert handle.get() == Report(rows=7, total=Decimal("0.10"), day=date(2030, 1, 2))
    assert (handle.status, handle.ready()) == ("completed", True)
    assert importing.handle("7").id == importing.handle(id=handle.id).id == handle.id
    assert importing.handle(id=handle.id).key == 7
    assert h.sagas.handle(importing, 7).get().rows == 7


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, 0),
        (bool, False),
        (list[int], []),
        (None, None),
        (bytes, b"\xff"),
        (object, (1, {2: {3}})),
        (Point, Point(1)),
        (list[date], [date(2030, 1, 1)]),
        (Go, Go(upload=1)),
        (str, 5),
    ],
)
def test_results_of_any_shape_survive(annotation, value):
    async def give(flow: Flow):
        return value

    give.__annotations__["return"] = annotation
    with Harness(made := workflow(give)):
        found = made.delay().get()
    assert (found, type(found)) == (value, type(value))


def test_with_no_key_each_start_is_an_instance(harness):
    h = harness(add)
    first, second = add.delay(1), add.apply_async([1], {"y": 1}, queue="any")
    assert (first.get(), second.get()) == (2, 2)
    assert first.key == first.id != second.id
    assert add.handle(first.id).get() == 2
    assert len(h.instances.list(saga=add)) == 2


def test_a_keyless_workflow_also_starts_from_a_sent_message(harness):
    @workflow
    async def doubled(flow: Flow, go: Go) -> int:
        return 2 * go.upload

    h = harness(doubled)
    assert doubled.handle(h.send(Go(upload=2))).get() == 4
    assert doubled.delay(Go(upload=3)).get() == 6


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: add.delay(), "missing a required argument: 'x'"),
        (lambda: add.delay(1, 2, 3), "too many positional"),
        (lambda: add.delay("one"), "bad argument: x: Input should be a valid integer"),
        (lambda: add.delay(1, y=-1), "y: Input should be greater"),
        (lambda: importing.delay(1, dryrun=True), 'no argument "dryrun". Did you mean "dry_run"'),
        (lambda: add.apply_async(7), "a list of arguments"),
        (lambda: add.apply_async([7], count_down=1), 'Did you mean "countdown"'),
        (lambda: add.apply_async([7], countdown="1"), "countdown= takes"),
        (lambda: add.handle(), "either the key"),
        (lambda: importing.handle("seven"), "not a key of importing"),
    ],
)
def test_a_bad_call_is_refused_by_name_and_stores_nothing(call, said):
    with Harness(add, importing) as h:
        with pytest.raises(InvalidArgument, match=said):
            call()
        assert h.messages() == []


async def no_flow(upload: int): ...
async def unannotated(flow: Flow, upload): ...
async def variadic(flow: Flow, *uploads: int): ...
async def unstorable(flow: Flow, upload: Harness): ...
async def other_name(flow: Flow, file: int): ...


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (no_flow, "first takes a flow"),
        (unannotated, 'does not say what "upload" is'),
        (variadic, "Take a list or a dict"),
        (unstorable, "Pass an id"),
        (other_name, 'key "upload", but no such argument. It takes file'),
    ],
)
def test_a_bad_declaration_says_what_to_change(function, said):
    with pytest.raises(DeclarationError, match=said):
        workflow(key="upload")(function)


@pytest.mark.filterwarnings("error")
def test_arguments_may_have_any_ordinary_name():
    @workflow(key="schema")
    async def named(flow: Flow, schema: str, /, json: int, args: int, self: int) -> list:
        return [schema, json, args, self]

    with Harness(named):
        assert named.delay("a", 1, args=2, self=3).get() == ["a", 1, 2, 3]


def test_a_workflow_that_is_not_registered_says_so():
    made = keyed()
    with Harness(made):
        made.delay(1)
    gc.collect()
    with pytest.raises(ConfigurationError, match=r"job is not registered.*sagas.register\(job\)"):
        made.delay(1)


@pytest.mark.every_database
def test_a_start_with_a_countdown_is_pending(harness):
    h = harness(importing)
    handle = importing.apply_async([7], countdown=600)
    assert handle.status == importing.handle(7).status == "pending"
    assert [(e.key, e.status) for e in h.instances.list(status="pending")] == [("7", "pending")]
    with pytest.raises(TimeoutError, match="had no result in time"):
        handle.get(timeout=599)
    h.advance(1)
    assert handle.status == "live"


def test_a_known_task_id_starts_nothing(harness):
    h = harness(add)
    with h.outage(1):
        handles = [add.apply_async([n], task_id="one") for n in (1, 2)]
    handles.append(add.apply_async([3], task_id="one"))
    assert [each.get() for each in handles] == [2, 2, 2]
    assert [e.event for e in h.instances.journal(add, "one")].count("started") == 1


@pytest.mark.every_database
def test_a_start_that_loses_a_race_for_its_task_id_is_told_so(harness, monkeypatch):
    def miss_the_other_start():
        monkeypatch.setattr(Answers, "get", lambda *_: monkeypatch.undo() or [])

    job = keyed()
    harness(add, job)
    job.apply_async([1, "a"], task_id="one")

    miss_the_other_start()
    with pytest.raises(InvalidArgument, match="that of another start"):
        add.apply_async([1], task_id="one")
    miss_the_other_start()
    assert job.apply_async([2, "b"], task_id="one").key == 1


def test_a_duplicate_follows_the_run_that_it_joins(harness):
    job = keyed()
    harness(job)
    first, second = job.delay(1, "a"), job.delay(1, "a")
    second.send(Go(upload=1))
    third = job.delay(1, "b")
    assert (first.get(), second.get(), third.status) == ("a", "a", "live")
    assert job.handle(1).id == third.id


def test_each_queued_start_gets_the_result_of_its_own_run(harness):
    job = keyed(if_running="queue")
    h = harness(job)
    handles = [job.delay(1, label) for label in "abc"]
    assert [each.status for each in handles] == ["live", "pending", "pending"]
    with pytest.raises(InvalidArgument, match="waits behind another run"):
        handles[1].send(Go(upload=1))
    for _ in handles:
        h.send(Go(upload=1))
    assert [each.get() for each in handles] == ["a", "b", "c"]


def test_aborting_a_queued_start_leaves_the_other_runs_alone(harness):
    job = keyed(if_running="queue")
    h = harness(job)
    first, second, third = (job.delay(1, label) for label in "abc")
    second.abort("not wanted")
    assert (first.status, second.status) == ("live", "aborted")
    first.send(Go(upload=1))
    third.send(Go(upload=1))
    assert (first.get(), third.get()) == ("a", "c")
    with pytest.raises(WorkflowFailed, match="job '1' was aborted: not wanted"):
        second.get()
    with pytest.raises(ChangeRejected, match="is completed"):
        first.abort()
    h.advance(8 * DAY)
    for each in (first, second, third):
        with pytest.raises(NotFound):
            each.get()


@pytest.mark.parametrize("by_key", [False, True])
def test_a_start_that_is_aborted_while_pending_runs_no_code(harness, by_key):
    h = harness(importing)
    handle = importing.apply_async([7], countdown=30 * DAY)
    (importing.handle(7) if by_key else handle).abort("mistake")
    assert handle.status == importing.handle(7).status == "aborted"
    h.advance(30 * DAY + 1)
    assert (list(h.timeouts), list(h.failed)) == ([], [])
    assert h.state(importing, 7) is None


def test_a_replaced_run_is_aborted(harness):
    job = keyed(if_running="replace")
    harness(job)
    first, second = job.delay(1, "a"), job.delay(1, "b")
    assert (first.status, second.status) == ("aborted", "live")
    first.send(Go(upload=1))
    assert second.status == "live"


def test_a_refused_start_says_so_and_recovers_when_retried(harness):
    job = keyed()
    h = harness(job, raise_errors=False)
    first, second = job.delay(1, "a"), job.delay(1, "b")
    with pytest.raises(WorkflowFailed, match=r"in the failed list.*still running") as caught:
        second.get()
    assert caught.value.status == second.status == "failed"
    first.send(Go(upload=1))
    h.advance(30 * DAY)
    with h.outage(1):
        h.failed.retry(second.id)
        assert second.status == "pending"
    second.send(Go(upload=1))
    assert second.get() == "b"


@pytest.mark.parametrize(
    ("options", "has_ended", "sending", "said"),
    [
        ({"if_running": "ignore"}, False, {}, "was dropped"),
        ({"if_completed": "ignore"}, True, {}, "its key has had its run"),
        ({}, True, {"countdown": 9, "expires": 5}, "expired"),
    ],
)
def test_a_dropped_start_does_not_wait_for_ever(harness, options, has_ended, sending, said):
    job = keyed(**options)
    harness(job)
    first = job.delay(1, "a")
    if has_ended:
        first.send(Go(upload=1))
    with pytest.raises(WorkflowFailed, match=said):
        job.apply_async([1, "b"], **sending).get()


def test_a_rejected_start_gives_the_reason(harness):
    @workflow(key="n")
    async def picky(flow: Flow, n: int) -> None:
        raise Rejected("too small")

    harness(picky)
    for handle in (picky.delay(1), picky.handle(1)):
        with pytest.raises(WorkflowFailed, match="was rejected: too small"):
            handle.get()


@pytest.mark.parametrize("first_turn", [True, False])
@pytest.mark.parametrize("then", ["retry", "abort", "discard"])
def test_a_failed_run_is_ready_and_may_yet_succeed(harness, first_turn, then):
    broken = [True]

    def check(ctx) -> None:
        if broken:
            raise Unrecoverable("no such file")

    @workflow
    async def fragile(flow: Flow) -> str:
        if not first_turn:
            await flow.sleep(1)
        await flow.step(check)
        return "done"

    h = harness(fragile, raise_errors=False)
    handle = fragile.delay()
    with pytest.raises(WorkflowFailed, match=r"failed: .*no such file"):
        handle.get()
    h.advance(30 * DAY)
    assert (handle.status, handle.ready()) == ("failed", True)
    broken.clear()
    if then == "retry":
        h.failed.retry(h.failed[0])
        assert handle.get() == "done"
    elif then == "abort":
        handle.abort()
        assert handle.status == "aborted"
    elif first_turn:
        h.failed.discard(h.failed[0])
        with pytest.raises(WorkflowFailed, match="was discarded"):
            handle.get()


def test_an_abort_by_the_code_gives_its_reason(harness):
    @workflow
    async def giving_up(flow: Flow) -> None:
        await flow.call(signature("work"), undo=signature("undo", immutable=True))
        raise Abort("out of stock")

    h = harness(giving_up)
    h.stub("work")
    handle = giving_up.delay()
    assert (handle.status, handle.ready()) == ("aborting", False)
    h.stub("undo")
    with pytest.raises(WorkflowFailed, match="was aborted: out of stock"):
        handle.get()


def test_the_result_is_kept_for_the_workflows_own_retention_after_the_end(harness):
    job = keyed(retention=timedelta(days=20))
    h = harness(job)
    handle = job.delay(1, "a")
    h.advance(50 * DAY)
    handle.send(Go(upload=1))
    h.advance(19 * DAY)
    assert handle.get() == job.handle(1).get() == "a"
    h.advance(2 * DAY)
    for each in (handle, job.handle(1)):
        with pytest.raises(NotFound, match="retention"):
            each.get()


def test_a_sent_start_is_pending_rather_than_the_last_runs_result(harness):
    @workflow(key="upload")
    async def by_message(flow: Flow, go: Go) -> str:
        return flow.now.isoformat()

    h = harness(by_message)
    h.send(Go(upload=1))
    earlier = by_message.handle(1).get()
    with h.outage(1):
        h.send(Go(upload=1))
        assert by_message.handle(1).status == "pending"
    assert by_message.handle(1).get() > earlier


def test_a_class_sagas_result_is_kept(harness):
    class Once(Saga, key="upload"):
        upload: int

        @starts
        def go(self, message: Go, ctx):
            ctx.complete(result={"rows": 3})

    h = harness(Once)
    h.send(Go(upload=1))
    assert h.sagas.handle(Once, 1).get() == {"rows": 3}


@pytest.mark.every_database
def test_a_step_starts_a_workflow_in_its_own_transaction(harness):
    def start(ctx, n: int) -> str:
        handle = add.delay(n)
        if n == 1:
            raise ValueError(handle.id)
        return handle.id

    @workflow
    async def starter(flow: Flow) -> list[str]:
        try:
            await flow.step(start, 1)
        except ValueError as error:
            return [str(error), await flow.step(start, 2)]

    harness(starter, add)
    rolled_back, kept = starter.delay().get()
    assert add.handle(kept).get() == 3
    with pytest.raises(NotFound):
        add.handle(id=rolled_back).get()


def test_new_instances_start_on_the_highest_version_that_takes_their_arguments(harness):
    @workflow(name="plan", key="n")
    async def old(flow: Flow, n: int, legacy: bool = False) -> str:
        return "old"

    @workflow(name="plan", key="n", version=2)
    async def new(flow: Flow, n: int, tier: str = "new") -> str:
        return tier

    harness(old, new)
    assert (new.delay(1).get(), old.delay(2).get()) == ("new", "new")
    assert old.delay(3, legacy=True).get() == "old"


def test_a_restart_takes_arguments_and_keeps_the_handle(harness):
    @workflow
    async def counting(flow: Flow, left: int, total: int = 0) -> int:
        await flow.sleep(1)
        if left:
            flow.restart(left - 1, total=total + left)
        return total

    harness(counting)
    assert counting.delay(3).get() == 6


def test_a_handle_answers_what_callers_ask_of_a_tasks_result(harness):
    h = harness(importing)
    kept, revoked = importing.delay(1), importing.delay(2)
    assert (kept.state, kept.result, kept.successful()) == ("PENDING", None, False)
    revoked.revoke(terminate=True)
    h.advance(60)
    kept.revoke()
    assert (kept.state, kept.result.rows, kept.successful()) == ("SUCCESS", 1, True)
    assert (revoked.state, revoked.result.status, revoked.failed()) == ("FAILURE", "aborted", True)
