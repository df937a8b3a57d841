"""The harness runs the stubbed members of a called chain or chord."""

import pytest
from celery import chain, chord, group, signature

from celery_sagas import CallFailed, Flow, Message, workflow
from celery_sagas.testing import Harness, explore
from tests.testing.shop import DAY, START


def s(name, *args, **kwargs):
    return signature(name, args, kwargs)


CANVASES = {
    "chain": lambda: s("a", 1) | s("b", 2) | s("c"),
    "immutable": lambda: s("a", 1) | s("b", 2).set(immutable=True) | s("c"),
    "chord": lambda: chord([s("a", 1), s("b", 2)], s("c", 3)),
    "chain into chord": lambda: s("a") | group(s("b"), s("b", 2)) | s("c"),
    "chain in header": lambda: chord([s("a") | s("b"), s("a", 2)], s("c")),
    "group in header": lambda: chord([group(s("a"), s("b")), s("a", 2)], s("c")),
    "chain as body": lambda: chord([s("a")], chain(s("b"), s("c"))),
    "empty header": lambda: chord([], s("c")),
    "chord with arguments": lambda: chord([s("a"), s("b", 2)], s("c")).clone((1,)),
    "countdown": lambda: s("a") | s("b").set(countdown=100) | s("c"),
}


class Go(Message):
    shape: str


class Ended(Message):
    outcome: object
    seconds: float


@workflow(key="shape")
async def caller(flow: Flow, go: Go) -> None:
    try:
        outcome = await flow.call(CANVASES[go.shape]())
    except CallFailed as error:
        outcome = "failed" if "no stock" in str(error) else str(error)
    flow.publish(Ended(outcome=outcome, seconds=(flow.now - START).total_seconds()))


@pytest.fixture
def harness(saga_harness):
    return saga_harness(caller, now=START)


def stub(harness, names, **after):
    """Each task returns its name and arguments, so the outcome shows all that was passed on."""
    ran = []
    for name in names:

        def run(*args, name=name):
            ran.append(name)
            return f"{name}({', '.join(map(str, args))})".replace("'", "")

        harness.stub(name, returns=run, after=after.get(name, 0))
    return ran


def ending(harness, shape=None):
    if shape:
        harness.send(Go(shape=shape))
    harness.advance(DAY)
    (ended,) = harness.messages(Ended)
    return ended


@pytest.mark.parametrize(
    ("shape", "order", "outcome"),
    [
        ("chain", "abc", "c(b(a(1), 2))"),
        ("immutable", "abc", "c(b(2))"),
        ("chord", "abc", "c([a(1), b(2)], 3)"),
        ("chain into chord", "abbc", "c([b(a()), b(a(), 2)])"),
        ("chain in header", "aabc", "c([b(a()), a(2)])"),
        ("group in header", "baac", "c([b(), a(), a(2)])"),
        ("chain as body", "abc", "c(b([a()]))"),
        ("empty header", "c", "c([])"),
        ("chord with arguments", "abc", "c([a(1), b(1, 2)])"),
    ],
)
def test_members_run_in_order_and_pass_their_results_on(harness, shape, order, outcome):
    ran = stub(harness, "abc")

    assert ending(harness, shape).outcome == outcome
    assert "".join(ran) == order


@pytest.mark.parametrize(
    ("shape", "seconds"),
    [("chain", 3021), ("chord", 3001), ("chain in header", 3021), ("countdown", 3121)],
)
def test_times_add_up_in_a_chain_and_overlap_in_a_header(harness, shape, seconds):
    ran = stub(harness, "abc", a=3000, b=20, c=1)

    assert ending(harness, shape).seconds == seconds
    assert ran.count("c") == 1


def test_a_headers_results_keep_their_places_whichever_ends_first(harness):
    ran = stub(harness, "abc", a=10)

    assert ending(harness, "chord").outcome == "c([a(1), b(2)], 3)"
    assert ran == ["b", "a", "c"]


def test_a_result_is_passed_on_as_the_broker_would_deliver_it(harness):
    harness.stub("a", returns={1: (2, 3)})
    stub(harness, "bc")

    assert ending(harness, "chain").outcome == "c(b({1: [2, 3]}, 2))"


@pytest.mark.parametrize(
    ("shape", "others"), [("chain", ""), ("chord", "b"), ("chain in header", "")]
)
def test_the_first_failure_fails_the_call_and_only_a_headers_others_go_on(harness, shape, others):
    ran = stub(harness, "bc", b=60)
    harness.stub("a", raises=OSError("no stock"), after=5)

    assert ending(harness, shape) == Ended(outcome="failed", seconds=5)
    assert "".join(ran) == others


@pytest.mark.parametrize(
    ("shape", "stubbed", "outcome"),
    [
        ("chain", "c", "c()"),
        ("chord", "c", "c(3)"),
        ("countdown", "c", "c()"),
        ("chain", "bc", "c(b(2))"),
        ("chord", "bc", "c([None, b(2)], 3)"),
    ],
)
def test_a_member_with_no_stub_is_passed_over(harness, shape, stubbed, outcome):
    stub(harness, stubbed, c=7)

    assert ending(harness, shape) == Ended(outcome=outcome, seconds=7)


def test_a_member_waits_for_its_stub_while_no_later_one_has_any(harness):
    harness.send(Go(shape="chain"))
    assert stub(harness, "a") == ["a"]
    harness.advance(60)
    assert harness.messages(Ended) == []

    stub(harness, "bc")

    assert ending(harness) == Ended(outcome="c(b(a(1), 2))", seconds=60)


def test_a_waiting_canvas_is_answered_by_a_stub_of_its_last_task(harness):
    harness.send(Go(shape="chain"))
    stub(harness, "c")

    assert stub(harness, "a") == []
    assert ending(harness).outcome == "c()"


@pytest.mark.parametrize("shape", ["chain", "chord"])
@pytest.mark.parametrize("lost", "abc")
def test_only_the_lost_member_runs_again(harness, shape, lost):
    ran = stub(harness, "abc")
    harness.lose(lost)

    ended = ending(harness, shape)

    assert sorted(ran) == ["a", "b", "c"]
    assert "a(1)" in ended.outcome
    assert ended.seconds > 0
    assert f"{lost} was lost" in harness.timeline()


def test_explore_orders_the_members_of_a_header():
    runs = []

    def ends_with_every_result(harness: Harness) -> bool:
        return all(each.outcome == "c([a(1), b(2)], 3)" for each in harness.messages(Ended))

    explore(
        caller,
        setup=lambda harness: runs.append(stub(harness, "abc")),
        messages=[Go(shape="chord")],
        invariant=ends_with_every_result,
        duplicates=0,
        retries=0,
        limit=60,
    )

    assert {"abc", "bac"} <= {"".join(ran) for ran in runs}
