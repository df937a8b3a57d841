"""Unique and debounced tasks, and rules whose runs may not overlap."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from threading import Barrier

import pytest
from celery import signature
from sqlalchemy.orm import Session

from celery_sagas import Flow, InvalidArgument, workflow
from celery_sagas.broker import signatures
from celery_sagas.tasks import admission
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.testing import Harness
from tests.engine.parts import Note, Open, diary

pytestmark = pytest.mark.every_database


def index(*args):
    return signature("index", args)


@pytest.fixture
def e(endpoint):
    e = endpoint(limits={"crm": {"concurrency": 1}}, retention=1000)
    e.now = datetime(2031, 1, 1, tzinfo=timezone.utc)
    return e


def published(e):
    """Each as its id and arguments."""
    sent = (signatures.load(e.app, row.body) for row in e.publisher.published)
    return [(each.options["task_id"], *each.args) for each in sent]


def finish(e, *ids):
    e.runtime.transact(lambda store: TaskRows(store.sql).end(dict.fromkeys(ids, "done")))


def test_a_key_has_one_unfinished_task(e):
    first = e.enqueue(index(1), unique="a")
    assert e.enqueue(index(2), unique="a") == first
    other = e.enqueue(index(3), unique="A")
    e.run()
    assert e.enqueue(index(4), unique="a") == first
    assert [call.id for call in e.calls.list(unique="a")] == [first]
    finish(e, first)
    later = e.enqueue(index(5), unique="a")
    e.run()
    assert published(e) == [(first, 1), (other, 3), (later, 5)]


def test_each_call_replaces_and_puts_off_the_task_but_not_past_max_wait(e):
    ids = set()
    for n in range(5):
        ids.add(e.enqueue(index(n), unique="a", debounce=30, max_wait=90))
        e.advance(20 if n < 4 else 9)
    [task] = e.schedules.list()
    assert (published(e), task.unique, task.arguments) == ([], "a", "index(4)")
    e.advance(1)
    assert published(e) == [(*ids, 4)]


def test_calls_during_a_run_cause_one_more_after_it(e):
    first = e.enqueue(index(0), unique="a", debounce=5)
    e.advance(5)
    [second] = {e.enqueue(index(n), unique="a", debounce=5) for n in (1, 2)}
    e.advance(100)
    assert published(e) == [(first, 0)] and e.calls.get(second).is_behind
    finish(e, first)
    e.advance(30)
    assert published(e) == [(first, 0), (second, 2)]


def test_cancelling_the_waiting_task_does_not_free_the_running_ones_key(e):
    first = e.enqueue(index(0), unique="a")
    e.run()
    e.schedules.cancel(e.enqueue(index(1), unique="a", debounce=5))
    assert e.enqueue(index(2), unique="a") == first


def test_a_debounced_task_past_max_wait_keeps_its_turn_in_its_limit(e):
    running = e.enqueue(signature("running"), limit="crm")
    options = {"unique": "a", "debounce": 5, "max_wait": 5, "limit": "crm"}
    first = e.enqueue(index(0), **options)
    e.advance(6)
    e.enqueue(signature("later"), limit="crm")
    e.advance(1)
    assert e.enqueue(index(1), **options) == first
    finish(e, running), e.run()
    assert published(e) == [(running,), (first, 1)]


@pytest.mark.parametrize("options", [{}, {"debounce": 5}])
@pytest.mark.parametrize("in_session", [False, True])
def test_senders_at_the_same_moment_store_one_task(e, options, in_session):
    together = Barrier(4)

    def send(n):
        together.wait()
        with Session(e.engine) as session, session.begin():
            given = session if in_session else None
            return e.enqueue(index(n), unique=f"key-{n // 4}", session=given, **options)

    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(send, range(20)))
    assert len(ids) == 5 and {call.id for call in e.calls.list()} == ids


@pytest.mark.parametrize("options", [{}, {"debounce": 5}])
def test_a_call_that_is_rolled_back_leaves_no_trace(e, options):
    kept = e.enqueue(index("kept"), unique="a", **options)
    with Session(e.engine) as session:
        for key in "ab":
            e.enqueue(index("undone"), unique=key, session=session, **options)
    new = e.enqueue(index("new"), unique="b", **options)
    e.advance(5)
    assert published(e) == [(kept, "kept"), (new, "new")]


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_a_callers_old_snapshot_neither_doubles_nor_drops_a_task(e):
    """Only MySQL's callers read from a snapshot by default."""
    ended = e.enqueue(index(), unique="ends")
    with Session(e.engine.execution_options(isolation_level="REPEATABLE READ")) as session:
        session.connection().exec_driver_sql("SELECT count(*) FROM celery_sagas_tasks")
        begun = e.enqueue(index(), unique="begins")
        finish(e, ended)
        assert e.enqueue(index(), unique="begins", session=session) == begun
        assert e.enqueue(index(), unique="ends", session=session) != ended


def test_the_handlers_of_a_batch_see_each_others_tasks_but_not_a_rolled_back_one(endpoint):
    ids = []

    def edit(saga, message, ctx):
        ids.append(ctx.enqueue(index(message.text), unique="a", debounce=5))
        with ctx.session.begin_nested() as savepoint:
            ctx.enqueue(index("undone"), unique="a", debounce=5)
            savepoint.rollback()

    e = endpoint(diary(on_note=edit))
    e.batch(Open(), Note(text="one"), Note(text="two"))
    e.advance(5)
    assert published(e) == [(ids[0], "two")] and ids[0] == ids[1]


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_waiting_for_a_key_that_a_caller_has_locked_spends_no_attempt(endpoint):
    def edit(saga, message, ctx):
        ctx.enqueue(index("handler"), unique="a")

    e = endpoint(diary(on_note=edit), immediate_retries=0, retry_delays=[])
    e.run(Open())
    with Session(e.engine) as session:
        e.enqueue(index("caller"), unique="a", session=session)
        e.run(Note())
    e.advance(5)
    assert (e.failed.list(), [args for _, args in published(e)]) == ([], ["handler"])


def test_a_workflow_enqueues_a_unique_task(e):
    @workflow(key="key")
    async def editing(flow: Flow, start: Open):
        flow.enqueue(index(start.key), unique="a", debounce=5)

    e.register(editing)
    e.run(Open(key="one"), Open(key="two"))
    e.advance(5)
    assert e.failed.list() == [] and [args for _, args in published(e)] == ["two"]


def senders(endpoint, keys, **options):
    """Each saga enqueues a task with its own data, under one key."""

    def opened(saga, message, ctx):
        ctx.enqueue(index(f"data of {saga.key}"), unique="a", **options)

    e = endpoint(diary(on_open=opened), limits={"crm": {"concurrency": 1}})
    e.now = datetime(2031, 1, 1, tzinfo=timezone.utc)
    e.limits.pause("crm")
    for key in keys:
        e.run(Open(key=key)), e.advance(1)
    return e


def stored(e):
    return {key for key in "xyz" for row in e.rows("tasks") if f"of {key}".encode() in row.body}


@pytest.mark.parametrize("options", [{"limit": "crm"}, {"debounce": 30}])
@pytest.mark.parametrize("erased", ["xz", "zy", "yx", "xyz"])
def test_erasing_senders_keeps_only_the_work_of_the_others(endpoint, options, erased):
    e, left = senders(endpoint, "xyz", **options), set("xyz") - set(erased)
    [call] = e.calls.list()
    for key in erased:
        e.instances.erase("Diary", key)
    assert stored(e) == left
    e.limits.resume("crm"), e.advance(30)
    assert published(e) == [(call.id, f"data of {key}") for key in left]


def test_erasing_the_sender_of_a_published_task_publishes_anothers(endpoint):
    e = senders(endpoint, "x")
    first = e.enqueue(index("from outside"), unique="a")
    e.instances.erase("Diary", "x"), e.run()
    [call] = e.calls.list(unique="a")
    assert published(e) == [(first, "data of x"), (call.id, "from outside")]
    assert call.id != first and stored(e) == set()


def test_a_later_task_stands_for_the_calls_of_an_erased_one(endpoint):
    e = senders(endpoint, "xy", debounce=5)
    e.advance(5), e.run(Open(key="z"))
    e.instances.erase("Diary", "y")
    assert len(e.calls.list()) == 1
    e.instances.erase("Diary", "z"), e.advance(30)
    assert [args for _, args in published(e)] == ["data of y", "data of x"]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_calls_that_a_task_stands_for_go_with_it(endpoint, is_cancelled):
    e = senders(endpoint, "xy", debounce=30)
    [call] = e.calls.list()
    assert stored(e) == {"x", "y"}
    e.schedules.cancel(call.id) if is_cancelled else finish(e, call.id)
    assert stored(e) == set()


def test_the_call_that_passes_a_result_on_is_as_old_as_the_workflows_end(e, monkeypatch):
    @workflow(key="key")
    async def slow(flow: Flow, key: str):
        await flow.sleep(500)

    e.register(slow)
    slow.apply_async(["k"], link=index())
    e.run()
    monkeypatch.setattr(TaskRows, "claim", lambda *_: [])
    e.advance(500)
    [call] = e.calls.list()
    assert (call.task, call.since) == ("sagas.result.slow", e.now)


def test_a_key_is_pruned_only_once_its_task_has_ended(e):
    first = e.enqueue(index(), unique="a")
    e.advance(1001), e.dispatcher.prune()
    assert e.enqueue(index(), unique="a") == first
    finish(e, first)
    e.advance(1001), e.dispatcher.prune()
    assert e.rows("receipts") == []


def test_a_task_from_the_failed_list_waits_for_the_one_that_has_its_key_now(endpoint, monkeypatch):
    e = endpoint(retry_delays=())
    failed = e.enqueue(index(1), unique="a")
    monkeypatch.setattr(e.publisher, "publish", lambda row: 1 / 0)
    e.run(), e.advance(1), monkeypatch.undo()
    newer = e.enqueue(index(2), unique="a")
    e.failed.retry(failed), e.advance(1)
    assert published(e) == [(newer, 2)]
    finish(e, newer), e.advance(1)
    assert published(e) == [(newer, 2), (failed, 1)]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"debounce": 5}, "needs unique="),
        ({"unique": "a", "max_wait": 5}, "needs debounce="),
        ({"unique": "a", "debounce": -1}, "negative"),
        ({"unique": ""}, "empty"),
        ({"unique": True}, "unique"),
        ({"unique": "a", "debounce": 5}, "countdown"),
    ],
)
def test_bad_options_are_refused(e, options, advice):
    with pytest.raises(InvalidArgument, match=advice):
        e.enqueue(index().set(countdown=1), **options)


@pytest.mark.parametrize(
    ("overlap", "minutes"),
    [("allow", [10, 20, 30, 40, 50, 60]), ("skip", [10, 40]), ("queue", [10, 35, 60])],
)
def test_a_rule_whose_task_outlasts_its_interval(overlap, minutes):
    with Harness(diary(), now=(start := datetime(2031, 1, 1, tzinfo=timezone.utc))) as h:
        h.stub("index", after=timedelta(minutes=24.6))
        h.sagas.schedule(index(), cron="*/10 * * * *", key="k", overlap=overlap)
        h.advance(timedelta(minutes=61))
        assert [round((task.at - start).total_seconds() / 60) for task in h.tasks] == minutes
        skipped = [each for each in h.sagas.schedules.history("k") if each.event == "skipped"]
        assert bool(skipped) == (overlap != "allow")


def test_an_extra_run_of_a_rule_that_may_not_overlap_waits(e):
    e.schedule(index(), cron="@daily", key="k", overlap="skip")
    first, second, third = (e.schedules.run_now("k") for _ in range(3))
    e.run()
    assert published(e) == [(first,)] and second == third
    finish(e, e.calls.get(first).id), e.advance(1)
    assert published(e) == [(first,), (second,)]


@pytest.mark.parametrize("when", [{"cron": "@daily"}, {"delay": 86_400}])
def test_a_scheduled_task_waits_for_its_limit(e, when):
    running = e.enqueue(signature("running"), limit="crm")
    id = e.schedule(index(), key="k", limit="crm", share="acme", **when)
    e.advance(days=1)
    call = e.calls.get(id)
    assert (call.status, call.limit, call.share) == ("waiting", "crm", "acme")
    finish(e, running), e.run()
    assert published(e) == [(running,), (id,)]


def test_a_task_that_has_its_place_is_neither_unscheduled_nor_replaced(endpoint):
    e = endpoint(limits={"crm": {"concurrency": 2}})
    e.schedule(index(), key="k", limit="crm")
    placed = e.enqueue(index(), unique="a", debounce=0, limit="crm")
    assert admission.admit(e.runtime).placed == 2
    assert e.unschedule("k") is False
    assert e.enqueue(index(), unique="a", debounce=0, limit="crm") != placed
