"""Children and workflows that hold a limit's places."""

import pytest

from celery_sagas import (
    CallFailed,
    Flow,
    InstanceFilter,
    InvalidArgument,
    Message,
    Rejected,
    workflow,
)
from tests.calls.parts import task


class Branch(Message):
    """Calls a child for each but the last of its places, and then a task."""

    id: str
    places: list[tuple[str | None, str | None]]


@workflow(key="id")
async def branch(flow: Flow, start: Branch) -> None:
    (limit, share), *rest = start.places
    await flow.sleep(1)
    calls = [Branch(id=f"{start.id}.", places=rest)] if rest else [task("fetch"), task("fetch")]
    await flow.gather(*(flow.call(each, limit=limit, share=share) for each in calls))


A, B, FREE = ("a", None), ("b", None), (None, None)
X, Y = ("a", "x"), ("a", "y")


@pytest.mark.parametrize(
    ("ceiling", "paths"),
    [
        ("concurrency", [[A, A]] * 3),
        ("concurrency", [[A, FREE, A, A]] * 2),
        ("concurrency", [[A, B], [B, A]] * 2),
        ("concurrency", [[A, B, A, B], [B, A, B, A]]),
        ("concurrency_per_share", [[X, X], [X, X]]),
        ("concurrency_per_share", [[X, Y], [Y, X]]),
        ("concurrency_per_share", [[X, Y, X], [Y, Y]]),
    ],
)
def test_sagas_that_hold_every_place_do_not_starve_their_own_calls(harness, ceiling, paths):
    h = harness(branch, sagas_limits={"a": {ceiling: 1}, "b": {ceiling: 1}})
    h.stub("fetch", after=10)
    for number, places in enumerate(paths):
        h.send(Branch(id=str(number), places=places))
    for _ in range(6 * len(paths)):
        running = [
            (e.limit, e.share) for e in h.calls if (e.task, e.status) == ("fetch", "running")
        ]
        assert len(running) == len(set(running))
        h.advance(5)
    assert {h.instances.get(branch, str(n)).status for n in range(len(paths))} == {"completed"}
    assert (len(h.tasks), h.failed) == (2 * len(paths), [])


def test_a_saga_lends_only_to_what_it_waits_for(harness):
    h = harness(branch, sagas_limits={"a": {"concurrency": 1}, "b": {"concurrency": 1}})
    h.send(Branch(id="1", places=[A, B])), h.send(Branch(id="2", places=[("b", None), FREE]))
    h.send(Branch(id="3", places=[A])), h.advance(60)
    assert [(each.name, each.running + each.queued) for each in h.limits.list()] == [
        ("a", 1),
        ("b", 1),
    ]


broken = set()


@workflow(key="name")
async def sync(flow: Flow, name: str, seconds: int = 10) -> str:
    if name == "rejected":
        raise Rejected("no")
    if name in broken:
        raise ValueError("broken")
    await flow.call(task("fetch", name), limit="crm")
    await flow.sleep(seconds)
    return name


@pytest.fixture
def h(harness):
    limits = {"crm": {"concurrency": 1}}
    h = harness(sync, sagas_limits=limits, raise_errors=False, sagas_retry_delays=[])
    h.stub("fetch")
    broken.clear()
    return h


def start(*args, **options):
    return sync.apply_async(args, limit="crm", **options)


def test_a_limited_start_holds_its_place_until_the_run_ends(h):
    began = h.now
    handles = [start("a"), start("b"), start("urgent", priority=9), start("c", countdown=100)]
    assert [each.status for each in handles] == ["live"] + ["pending"] * 3
    assert [each.get(200) for each in handles] == ["a", "b", "urgent", "c"]
    starts = [(each.args[0], (each.at - began).total_seconds()) for each in h.tasks]
    assert starts == [("a", 0), ("urgent", 10), ("b", 20), ("c", 100)]


@pytest.mark.parametrize("ending", ["abort", "terminate", "erase"])
def test_every_ending_frees_the_place(h, ending):
    _, second = start("a"), start("b")
    getattr(h.instances, ending)(sync, "a")
    assert second.status == "live"


def test_a_start_that_begins_no_run_frees_its_place(h):
    sync.delay("live", 1000)
    start("first", task_id="known"), start("expired", expires=5)
    joined, refused = start("live", 1000), start("live", 5)
    start("rejected"), start("again", task_id="known")
    assert start("last").get(30) == "last"
    assert (joined.status, refused.status) == ("live", "failed")
    assert [each.args[0] for each in h.tasks] == ["live", "first", "last"]


def test_a_waiting_start_can_be_aborted_or_erased(h):
    h.limits.pause("crm")
    aborted, erased = start("a"), start("b")
    aborted.abort("no"), h.instances.erase(sync, "b")
    assert (aborted.status, erased.status) == ("aborted", "failed")
    assert h.limits.get("crm").waiting == 0
    h.limits.resume("crm")
    assert h.tasks == []


@workflow(key="name")
async def parent(flow: Flow, name: str, countdown: int | None = None) -> str:
    child = sync.s(name).set(countdown=countdown) if countdown else sync.s(name)
    try:
        return await flow.call(child, limit="jobs")
    except CallFailed as error:
        return str(error)


@pytest.fixture
def family(harness):
    h = harness(sync, parent, sagas_limits={"crm": {"concurrency": 1}, "jobs": {"concurrency": 1}})
    h.stub("fetch")
    return h


@pytest.mark.parametrize("countdown", [None, 1])
def test_erasing_a_waiting_child_fails_its_parents_call(family, countdown):
    family.limits.pause("jobs")
    erased, other = parent.delay("a", countdown), parent.delay("b", countdown)
    family.advance(2), family.instances.erase(sync, "a")
    assert "was erased" in erased.get(1)
    assert family.limits.get("jobs").waiting == 1
    family.limits.resume("jobs")
    assert other.get(60) == "b"
    assert [each.args for each in family.tasks if each.name == "fetch"] == [("b",)]


def test_erasing_a_workflow_removes_its_waiting_signature(harness):
    h = harness(sync, sagas_limits={"crm": {"concurrency": 1}, "slow": {"concurrency": 1}})
    h.stub("fetch"), h.limits.pause("slow")
    for name in "ab":
        h.sagas.enqueue(sync.s(name), limit="slow", unique=name)
    h.instances.erase(sync, "a"), h.limits.resume("slow"), h.advance(60)
    assert [each.args for each in h.tasks if each.name == "fetch"] == [("b",)]


@pytest.mark.parametrize("is_in_chain", [False, True])
def test_an_enqueued_signature_lends_its_place_to_its_workflows_calls(h, is_in_chain):
    h.stub("notify")
    for name in "ab":
        h.sagas.enqueue(
            sync.si(name) | task("notify") if is_in_chain else sync.si(name), limit="crm"
        )
    h.advance(5)
    assert [each.args for each in h.tasks if each.name == "fetch"] == [("a",)]
    h.advance(60)
    assert [h.instances.get(sync, name).status for name in "ab"] == ["completed"] * 2
    assert (h.calls, h.failed) == ([], [])


@pytest.mark.parametrize("limit", [None, "crm"])
def test_a_saga_lends_its_place_through_a_canvas_that_it_has_called(harness, limit):
    @workflow(key="name")
    async def outer(flow: Flow, name: str) -> None:
        await flow.call(sync.si(name) | task("notify"), limit=limit)

    h = harness(sync, outer, sagas_limits={"crm": {"concurrency": 1}})
    h.stub("fetch"), h.stub("notify")
    handles = [outer.apply_async([name], limit="crm") for name in "ab"]
    h.advance(60)
    assert [each.status for each in handles] == ["completed"] * 2
    assert [each.args for each in h.tasks if each.name == "fetch"] == [("a",), ("b",)]


def test_failing_a_signatures_call_aborts_its_workflow(h):
    id = h.sagas.enqueue(sync.s("a", 1000), unique="a")
    assert h.instances.get(sync, "a").status == "live"
    h.sagas.calls.fail(id), h.advance(1)
    assert (h.instances.get(sync, "a").status, h.calls, h.failed) == ("aborted", [], [])


def test_the_call_of_a_child_that_holds_a_place_cannot_be_failed(family):
    handle = parent.delay("a")
    [call] = family.calls
    with pytest.raises(InvalidArgument, match="Abort sync 'a' instead"):
        family.sagas.calls.fail(call.id)
    assert handle.get(60) == "a"


@pytest.mark.every_database
def test_starts_that_wait_for_a_place_are_listed_as_pending(h):
    start("b"), start("b"), start("a"), start("d", countdown=100)
    sync.apply_async(["c"], countdown=100)
    listed = [(each.key, each.status) for each in h.instances.page(InstanceFilter()).items]
    assert listed == [("a", "pending"), ("b", "live"), ("c", "pending"), ("d", "pending")]
    first = h.instances.page(InstanceFilter(status="pending"), limit=2)
    rest = h.instances.page(InstanceFilter(status="pending"), after=first.next)
    assert [each.key for each in first.items + rest.items] == ["a", "c", "d"]


@pytest.mark.parametrize("has_run_before", [False, True])
@pytest.mark.parametrize(("ending", "status"), [("abort", "aborted"), ("terminate", "terminated")])
def test_an_operator_stops_a_start_that_waits_for_a_place(h, ending, status, has_run_before):
    if has_run_before:
        start("a").get(60)
    h.limits.pause("crm")
    first, same, different = start("a", link_error=task("alarm")), start("a"), start("a", 5)
    other, before = start("b"), len(h.tasks)

    assert getattr(h.instances, ending)(sync, "a").status == status

    assert (first.status, same.status, different.status) == (status, status, "failed")
    assert (h.limits.get("crm").waiting, len(h.failed)) == (1, 1)
    h.limits.resume("crm")
    assert other.get(60) == "b"
    ran = [each for each in h.tasks[before:] if each.name in ("alarm", "fetch")]
    assert [each.name for each in ran] == ["alarm", "fetch"]
    assert (ran[-1].args, h.limits.get("crm").running) == (("b",), 0)


@pytest.mark.parametrize("cause", ["refused", "broken"])
def test_a_failed_start_waits_for_a_place_again_when_it_is_retried(h, cause):
    broken.add("a") if cause == "broken" else sync.delay("a", 5)
    handle = start("a")
    h.advance(6), broken.clear(), h.limits.pause("crm")
    [entry] = h.failed
    h.failed.retry(entry)
    assert (handle.status, h.limits.get("crm").running) == ("pending", 0)
    h.limits.resume("crm")
    assert (handle.get(60), h.limits.get("crm").running) == ("a", 0)


def test_an_unknown_limit_is_refused(h):
    with pytest.raises(InvalidArgument, match="no limit named"):
        sync.apply_async(["a"], limit="crn")
    with pytest.raises(InvalidArgument, match="needs limit="):
        sync.apply_async(["a"], share="acme")


def test_a_limited_starts_link_runs_when_its_run_ends(h):
    h.stub("notify")
    start("a"), start("b", link=task("notify")), h.advance(60)
    assert (h.tasks[-1].name, h.tasks[-1].args) == ("notify", ("b",))


@pytest.mark.every_database
def test_a_workflows_signature_under_a_rate_runs_once_and_frees_its_place(harness):
    h = harness(sync, sagas_limits={"crm": {"concurrency": 1}, "slow": {"rate": "1/m"}})
    h.stub("fetch"), h.stub("notify")
    for name in "ab":
        h.sagas.enqueue(sync.si(name) | task("notify"), limit="slow")
    h.advance(600)
    assert [each.args for each in h.tasks if each.name == "fetch"] == [("a",), ("b",)]
    assert (h.calls, h.failed) == ([], [])
