"""Calls that are lost, calls that never report, and operators who settle them."""

import pytest

from celery_sagas import InvalidArgument, NotFound
from celery_sagas.testing import InvariantBroken, explore
from tests.calls.parts import Begin, Do, caller, calling, names, status, task

REFUND = task("refund", "order", immutable=True)


@pytest.mark.every_database
def test_a_lost_task_runs_again_under_its_id_when_its_lease_runs_out(harness):
    h = harness(cls := calling(task("charge")))
    h.stub("charge", returns="paid")
    h.lose("charge")
    h.send(Begin())
    h.advance(29)
    [call] = h.calls
    assert (call.status, call.id, h.state(cls, "k").told) == ("running", h.tasks[0].id, [])
    h.advance(1)
    assert (h.state(cls, "k").told, names(h), h.calls) == (["paid"], ["charge"], [])


def test_a_call_that_kills_three_workers_fails_with_that_cause(harness):
    h = harness(cls := calling(task("charge")))
    h.lose("charge", times=5)
    h.send(Begin())
    h.advance(3600)
    [told] = h.state(cls, "k").told
    assert "died 3 times while running charge" in told


def test_a_slow_task_runs_once(harness):
    h, runs = harness(cls := calling(task("charge")), sagas_leased_queues="*"), []
    h.stub("charge", returns=lambda: runs.append(1), after=3600)
    h.send(Begin())
    h.advance(7200)
    assert (runs, h.state(cls, "k").told) == ([1], [None])


def test_a_lost_undo_runs_again(harness):
    h = harness(cls := calling(task("charge"), undo=REFUND))
    h.stub("charge"), h.stub("refund"), h.lose("refund")
    h.send(Begin()), h.send(Do(what="abort"))
    assert (status(h, cls), h.calls[0].status) == ("aborting", "undoing")
    h.advance(30)
    assert status(h, cls) == "aborted"


def test_a_call_that_timed_out_is_not_published_again(harness):
    h = harness(calling(task("charge"), timeout=10))
    h.stub("charge"), h.lose("charge")
    h.send(Begin())
    h.advance(3600)
    assert "again" not in h.timeline()


@pytest.mark.parametrize(("if_unknown", "ran"), [("ignore", []), ("undo", ["refund"])])
def test_a_charge_that_never_reported_is_refunded_if_asked(harness, if_unknown, ran):
    h = harness(cls := calling(task("charge"), undo=REFUND, timeout=60, if_unknown=if_unknown))
    h.stub("refund"), h.lose("charge", times=2)
    h.send(Begin()), h.advance(60), h.send(Do(what="abort"))
    assert (names(h), status(h, cls)) == (["charge", *ran], "aborted")


@pytest.mark.parametrize("ending", ["succeeds", "fails", "dies"])
def test_an_abort_waits_out_a_live_lease_before_it_undoes(harness, ending):
    h = harness(cls := calling(task("charge"), undo=REFUND, timeout=10, if_unknown="undo"))
    h.stub("charge", raises=ValueError if ending == "fails" else None, after=20)
    h.stub("refund"), h.lose("charge", times=ending == "dies")
    h.send(Begin()), h.advance(10), h.send(Do(what="abort"))
    assert (names(h), status(h, cls)) == (["charge"], "aborting")
    h.advance(20)
    assert (names(h)[1:], status(h, cls)) == (["refund"] * (ending != "fails"), "aborted")


def test_a_success_after_the_undo_is_undone_again(harness):
    h = harness(calling(task("charge"), undo=REFUND, timeout=10, if_unknown="undo"))
    h.stub("refund"), h.lose("charge")
    h.send(Begin()), h.advance(30), h.send(Do(what="abort"))
    h.calls.resolve(h.tasks[0].id)
    assert names(h) == ["charge", "refund", "refund"]


def test_a_late_failure_removes_the_doubt(harness):
    h = harness(calling(task("charge"), undo=REFUND, timeout=10, if_unknown="undo"))
    h.stub("charge", raises=ValueError, after=20)
    h.send(Begin()), h.advance(20), h.send(Do(what="abort"))
    assert names(h) == ["charge"]


def test_doubtful_calls_are_undone_in_their_turn(harness):
    def begin(saga, ctx):
        for name, timeout in (("a", 99), ("b", 2), ("c", 99)):
            undo = task(f"undo {name}", immutable=True)
            saga.call(ctx, task(name), undo=undo, timeout=timeout, if_unknown="undo")

    h = harness(caller(begin))
    for name, after in (("a", 1), ("c", 3), ("undo a", 0), ("undo b", 0), ("undo c", 0)):
        h.stub(name, after=after)
    h.lose("b")
    h.send(Begin()), h.advance(30), h.send(Do(what="abort"))
    assert names(h)[3:] == ["undo c", "undo b", "undo a"]


@pytest.mark.parametrize(
    ("decision", "undone"),
    [("retry", [(None,)]), ("discard", []), ("resolve", [("receipt",)]), ("fail", [])],
)
def test_park_leaves_the_decision_to_an_operator(harness, decision, undone):
    h = harness(cls := calling(task("charge"), undo=task("refund"), timeout=10, if_unknown="park"))
    h.stub("refund"), h.lose("charge")
    h.send(Begin()), h.advance(30), h.send(Do(what="abort"))
    [entry] = h.failed
    assert "not known whether charge" in entry.error and status(h, cls) == "aborting"
    if decision in ("retry", "discard"):
        getattr(h.failed, decision)(entry)
    else:
        getattr(h.calls, decision)(h.tasks[0].id, **{"result": "receipt"} if undone else {})
    assert ([each.args for each in h.tasks[1:]], status(h, cls), h.failed) == (
        undone,
        "aborted",
        [],
    )


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"if_unknown": "undo"}, "needs an undo="),
        ({"if_unknown": "undo", "undo": task("refund")}, "immutable"),
        ({"if_unknown": "refund", "undo": REFUND}, "is not known"),
        ({"limit": "cmr"}, 'no limit named .cmr.. Did you mean "crm"'),
        ({"share": "ann"}, "needs limit="),
    ],
)
def test_options_that_cannot_work_are_refused(harness, options, advice):
    h = harness(calling(task("charge"), **options), sagas_limits={"crm": {"concurrency": 1}})
    with pytest.raises(InvalidArgument, match=advice):
        h.send(Begin())


@pytest.mark.every_database
def test_calls_are_listed_by_saga_key_status_and_age(harness):
    h = harness(cls := calling(task("a"), task("b"), undo=REFUND))
    h.send(Begin(key="old")), h.advance(100), h.send(Begin(key="new"))
    h.stub("b")

    def listed(**query):
        return [(each.key, each.task, each.status) for each in h.calls.list(**query)]

    assert listed() == listed(saga=cls) == [("old", "a", "queued"), ("new", "a", "queued")]
    assert listed(older_than=50) == listed(key="old") == listed(limit=1) == listed()[:1]
    assert listed(after=h.calls[0]) == listed()[1:]
    assert listed(status="succeeded", key="new") == [("new", "b", "succeeded")]
    assert listed(saga="Other") == [] and h.calls.get("no such\x00") is None
    with pytest.raises(InvalidArgument, match='"running"'):
        h.calls.list(status="runing")


def test_an_operator_resolves_or_fails_a_call_which_then_never_starts(harness):
    h = harness(cls := calling(task("a"), task("b", task_id="own id")))
    h.send(Begin())
    h.calls.resolve(h.tasks[0].id, result={"n": 1}, actor="ann", reason="paid by phone")
    h.calls.fail("own id", error="no")
    h.stub("a", returns="late")
    assert h.state(cls, "k").told == [{"n": 1}, "failed: no"]
    entry = h.instances.journal(cls, "k")[1]
    assert (entry.event, entry.actor, entry.reason) == ("call resolved", "ann", "paid by phone")
    with pytest.raises(NotFound):
        h.calls.retry("own id")


def test_an_abort_is_brought_to_an_end_by_failing_what_it_waits_for(harness):
    h = harness(cls := calling(task("a")))
    h.stub("a", after=60), h.send(Begin()), h.send(Do(what="abort"))
    assert status(h, cls) == "aborting"
    h.calls.fail(h.calls[0])
    assert status(h, cls) == "aborted"


def test_retrying_publishes_a_queued_call_again_and_runs_a_failed_one_anew(harness):
    h = harness(cls := calling(task("a"), on_failure=None))
    h.send(Begin())
    h.calls.retry(first := h.calls[0].id)
    assert "published a again" in h.timeline()
    h.stub("a", raises=ValueError)
    assert (h.calls[0].status, len(h.failed)) == ("failed", 1)
    h.stub("a", returns=1, after=5)
    h.calls.retry(first)
    with pytest.raises(InvalidArgument, match="is running"):
        h.calls.retry(first)
    h.advance(5)
    assert (h.state(cls, "k").told, h.failed) == ([1], [])


def test_the_explorer_finds_a_task_that_is_not_safe_to_run_twice():
    charges = []

    def setup(harness):
        charges.clear()
        harness.stub("charge", returns=lambda: charges.append(1))

    options = {"messages": [Begin()], "setup": setup, "duplicates": 0}
    with pytest.raises(InvariantBroken, match="charge runs and is lost"):
        explore(calling(task("charge")), at_end=lambda _: len(charges) == 1, **options)
    explore(calling(task("charge")), at_end=lambda _: len(charges) == 1, losses=0, **options)
