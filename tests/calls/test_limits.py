"""Limits and shares."""

from contextlib import suppress

import pytest

from celery_sagas import ConfigurationError
from celery_sagas.api.settings import read_settings
from tests.calls.parts import Begin, Do, caller, calling, names, status, task


def limited(harness, *code, **limit):
    return harness(*code, sagas_limits={"crm": limit})


def starts(h, began):
    return [(each.at - began).total_seconds() for each in h.tasks]


@pytest.mark.every_database
def test_concurrency_holds_across_sagas_and_plain_tasks(harness):
    h = limited(harness, calling(task("fetch"), task("fetch"), limit="crm"), concurrency=2)
    h.stub("fetch", after=10)
    began = h.now
    h.send(Begin(key="a")), h.send(Begin(key="b"))
    plain = h.sagas.enqueue(task("fetch"), limit="crm")
    assert [each.status for each in h.calls] == ["running"] * 2 + ["waiting"] * 3
    assert h.calls.get(plain).saga_type is None
    h.advance(60)
    assert (starts(h, began), h.tasks[-1].id, h.calls) == ([0, 0, 10, 10, 20], plain, [])


def test_a_rate_spaces_the_starts(harness):
    h = limited(harness, calling(*[task("fetch")] * 4, limit="crm"), rate="30/m")
    h.stub("fetch")
    began = h.now
    h.send(Begin()), h.advance(60)
    assert starts(h, began) == [0, 2, 4, 6]


def test_a_rate_does_not_fill_a_queue_that_nobody_reads(harness):
    saga = calling(*[task("fetch")] * 9, limit="crm")
    h = harness(saga, sagas_limits={"crm": {"rate": "2/s"}}, sagas_leased_queues="*")
    h.send(Begin()), h.advance(60)
    assert len(h.tasks) == 2


@pytest.mark.every_database
def test_shares_take_turns_and_have_their_own_ceiling(harness):
    def begin(saga, ctx):
        for _ in range({"big": 6}.get(saga.key, 2)):
            saga.call(ctx, task("fetch", saga.key), limit="crm", share=saga.key)

    h = limited(harness, caller(begin), concurrency=3, concurrency_per_share=2)
    h.stub("fetch", after=10)
    began = h.now
    h.send(Begin(key="big")), h.send(Begin(key="small")), h.advance(60)
    assert [each.args[0] for each in h.tasks][:5] == ["big", "big", "small", "big", "small"]
    assert max(map(starts(h, began).count, starts(h, began))) == 3 and len(h.tasks) == 8


def test_a_dead_workers_place_comes_back(harness):
    h = limited(harness, cls := calling(task("bad"), task("good"), limit="crm"), concurrency=1)
    h.stub("good", returns=1), h.lose("bad", times=3)
    h.send(Begin()), h.advance(89)
    assert names(h) == ["bad"]
    h.advance(1)
    assert 1 in h.state(cls, "k").told


def test_a_plain_task_that_kills_its_workers_can_be_retried_from_the_failed_list(harness):
    h = limited(harness, calling(), concurrency=1)
    h.stub("bad", returns=lambda: runs.append(1)), h.lose("bad", times=3)
    runs = []
    h.sagas.enqueue(task("bad"), limit="crm"), h.advance(90)
    [entry] = h.failed
    assert "died 3 times" in entry.error and h.calls == []
    h.failed.retry(entry)
    assert (runs, h.failed, h.calls) == ([1], [], [])


def test_aborting_withdraws_the_calls_that_wait(harness):
    saga = calling(*[task("fetch")] * 40, limit="crm", undo=task("drop"), timeout=500)
    h = limited(harness, saga, concurrency=3)
    h.stub("fetch", after=10), h.stub("drop")
    h.send(Begin()), h.send(Do(what="abort")), h.advance(1000)
    assert (names(h), status(h, saga), h.failed) == (["fetch"] * 3 + ["drop"] * 3, "aborted", [])


@pytest.mark.every_database
def test_a_cancelled_call_gives_up_its_place_or_its_turn(harness):
    def begin(saga, ctx):
        for name in "abcd":
            saga.call(ctx, task(name), limit="crm")
        saga.told.append(ctx.cancel_call(saga.ids[3]))

    def cancel(saga, ctx):
        with suppress(KeyError), ctx.session.begin_nested():
            ctx.cancel_call(saga.ids[2])
            raise KeyError
        saga.told += [ctx.cancel_call(each) for each in (*saga.ids[:2], saga.ids[1], "unknown")]

    h = limited(harness, cls := caller(begin, cancel=cancel), concurrency=1)
    h.send(Begin()), h.send(Do(what="cancel"))
    assert h.state(cls, "k").told == [True, True, True, False, False]
    h.stub("a")
    assert names(h) == ["a", "c"]


def test_a_call_that_times_out_gives_up_its_place_and_is_not_doubted_if_it_never_started(harness):
    options = {"limit": "crm", "undo": task("drop", immutable=True), "if_unknown": "undo"}

    def begin(saga, ctx):
        for name, timeout in (("queued", 20), ("waiting", 10), ("last", None)):
            saga.call(ctx, task(name), timeout=timeout, **options)

    h = limited(harness, caller(begin), concurrency=1)
    h.stub("last", raises=ValueError), h.stub("drop")
    h.send(Begin()), h.advance(20), h.send(Do(what="abort"))
    assert names(h) == ["queued", "last"]


def test_a_countdown_holds_no_place(harness):
    saga = calling(task("later", countdown=50), task("now"), limit="crm")
    h = limited(harness, saga, concurrency=1)
    h.stub("now"), h.stub("later")
    began = h.now
    h.send(Begin()), h.advance(60)
    assert (names(h), starts(h, began)) == (["now", "later"], [0, 50])


@pytest.mark.parametrize(
    ("rate", "per_second"),
    [("5/s", 5), (" 5 / Second ", 5), ("120/m", 2), ("20/10s", 2), ("36 per hour", 0.01), (3, 3)],
)
def test_a_rate_is_read_as_people_write_it(rate, per_second):
    settings = read_settings({"sagas_limits": {"crm": {"rate": rate}}}, "app")
    assert settings.limits["crm"].rate == per_second


@pytest.mark.parametrize(
    "limit",
    [{}, {"rate": "fast"}, {"rate": "0/s"}, {"rate": "5/0s"}, {"concurrency": 0}, {"rat": 1}, 5],
)
def test_a_bad_limit_is_refused_by_name(limit):
    with pytest.raises(ConfigurationError, match=r"sagas_limits cannot be .*: crm: "):
        read_settings({"sagas_limits": {"crm": limit}}, "app")
