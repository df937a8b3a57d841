"""When a task counts as gone from its queue, and what a row that cannot be processed does."""

from datetime import datetime, timedelta

import pytest
import sqlalchemy as sa
from celery import chain

from celery_sagas.admin.operations.status import read_status
from celery_sagas.api.times import UTC
from celery_sagas.engine.rows import WorkerRow
from celery_sagas.store.dialects.base import Sql
from celery_sagas.store.tables import tasks
from celery_sagas.tasks import losses, runs
from tests.calls.parts import Begin, Do, caller, calling, names, status, task

LEASE = 30


class Broker:
    """Lets a harness's calls be searched for, in queues whose lengths the test chooses."""

    def __init__(self, harness, *consumed):
        self.harness, self.runtime = harness, harness._runtime
        self.depths = {}
        self.search = losses.QueueSearch(self.runtime, lambda queue: self.depths.get(queue, 0))
        self.consume(*consumed)

    def consume(self, *queues):
        times = self.harness.now, self.harness.now + timedelta(days=1)
        with self.runtime.transaction() as store:
            store.workers.check_in(WorkerRow("w", queues, True, *times))

    def copies_after(self, seconds):
        self.harness.advance(seconds)
        for _ in range(4):
            self.search.round()
        self.harness.run()
        return self.harness.timeline().count(" again")


def problems(harness):
    return read_status(harness._runtime, timedelta(seconds=1), None, UTC).problems


def test_a_task_is_published_again_only_when_its_queue_is_empty_and_it_is_old(harness):
    broker = Broker(h := harness(calling(task("a", queue="q"))), "q")
    h.send(Begin())
    assert broker.copies_after(LEASE - 1) == 0
    broker.depths["q"] = 1
    assert broker.copies_after(3600) == 0
    broker.depths["q"] = 0
    assert broker.copies_after(0) == 1


@pytest.mark.parametrize(("priority", "copies"), [(None, 1), (5, 0)])
def test_the_start_of_a_later_task_of_its_priority_shows_that_it_is_gone(harness, priority, copies):
    broker = Broker(h := harness(calling(task("a", queue="q"))), "q")
    broker.depths["q"] = 10_000
    h.stub("later")
    h.send(Begin()), h.advance(1)
    h.sagas.enqueue(task("later", queue="q", priority=priority))
    assert broker.copies_after(2 * LEASE) == copies


@pytest.mark.every_database
def test_a_task_that_a_worker_has_reserved_is_not_published_again(harness):
    broker = Broker(h := harness(calling(task("a", queue="q"))), "q")
    h.send(Begin())
    with broker.runtime.transaction() as store:
        [call] = store.calls.find(h.tasks[0].id)
        store.leases.hold("w", [call.job_id], timedelta(hours=2))
    assert broker.copies_after(3600) == 0


@pytest.mark.every_database
def test_a_canvas_is_looked_for_in_the_queue_of_its_next_task(harness):
    broker = Broker(
        h := harness(calling(chain(task("a", queue="q"), task("b", queue="r")))), "q", "r"
    )
    h.stub("a")
    h.send(Begin())
    broker.depths["r"] = 1
    assert broker.copies_after(3600) == 0
    broker.depths = {"q": 1}
    assert broker.copies_after(0) == 1


@pytest.mark.every_database
def test_the_search_costs_the_same_however_long_the_queue_is(harness, monkeypatch):
    def statements(count):
        broker = Broker(h := harness(calling(*[task("a", queue="q")] * count)), "q")
        broker.depths["q"] = count
        h.send(Begin())
        assert broker.copies_after(3600) == 0
        made, complete = [], Sql._complete
        with monkeypatch.context() as patch:
            patch.setattr(Sql, "_complete", lambda *given: made.append(1) or complete(*given))
            broker.search.round()
        return len(made)

    assert 0 < statements(1) == statements(300)


def test_without_a_consumer_that_takes_leases_a_lost_call_makes_status_fail(harness):
    broker = Broker(h := harness(calling(task("a", queue="unread"))))
    h.send(Begin())
    assert (broker.copies_after(2 * LEASE), h.calls[0].status) == (0, "lost")
    [problem] = problems(h)
    assert "The queue unread no longer has 1 of its tasks" in problem
    broker.consume("unread")
    assert (broker.copies_after(0), problems(h)) == (1, [])


@pytest.mark.every_database
@pytest.mark.parametrize("options", [{}, {"unique": "key"}])
@pytest.mark.parametrize("is_chain", [False, True])
def test_an_enqueued_task_that_stays_lost_goes_to_the_failed_list(harness, options, is_chain):
    broker = Broker(h := harness(calling(), sagas_retention=3600))
    # Otherwise an enqueued task that has no stub would count as done.
    h._recorder.has_stub = lambda name: True
    last, ran = task("a", 7, queue="idle", immutable=True), []
    id = h.sagas.enqueue(task("first", queue="idle") | last if is_chain else last, **options)
    broker.copies_after(2 * LEASE), h.advance(3599)
    assert (h.calls[0].status, h.failed) == ("lost", [])
    h.advance(2)
    [entry] = h.failed
    assert (entry.id, "may have run" in entry.error, h.calls) == (id, True, [])
    h.stub("first"), h.stub("a", returns=ran.append)
    h.failed.retry(entry), h.advance(2 * 3600)
    assert (ran, h.failed) == ([7], [])


@pytest.mark.every_database
def test_a_lost_task_that_a_saga_or_a_limit_waits_for_stays_lost(harness):
    limits = {"crm": {"concurrency": 1}}
    h = harness(calling(task("a", queue="idle")), sagas_retention=3600, sagas_limits=limits)
    h.send(Begin()), h.sagas.enqueue(task("b", queue="idle"), limit="crm")
    Broker(h).copies_after(2 * LEASE), h.advance(2 * 3600)
    assert ([each.status for each in h.calls], h.failed) == (["lost"] * 2, [])


@pytest.mark.parametrize(("listed", "copies"), [(None, 0), (["q"], 1)])
def test_a_report_from_a_run_without_a_lease_stops_copies_on_its_queue(harness, listed, copies):
    h = harness(calling(task("a", queue="q"), task("b", queue="q")), sagas_leased_queues=listed)
    broker = Broker(h, "q")
    h.send(Begin())
    first, address = h._recorder.calls[0]
    runs.accept_success(broker.runtime, address, first.id, is_eager=False)
    h.calls.resolve(first.id)
    assert broker.copies_after(2 * LEASE) == copies


@pytest.mark.every_database
def test_a_lost_call_that_nothing_waits_for_is_cancelled(harness):
    broker = Broker(h := harness(calling(task("a", queue="q"), timeout=5)), "q")
    h.send(Begin())
    assert broker.copies_after(2 * LEASE) == 0
    h.stub("a")
    assert "a was not started" in h.timeline()


def change(harness, type_name, **values):
    with harness._runtime.transaction() as store:
        this = tasks.c.type == type_name, tasks.c.endpoint == store.sql.endpoint
        store.sql.connection.execute(sa.update(tasks).where(*this).values(values))


def test_a_rule_that_cannot_be_processed_is_set_aside_and_reported(harness):
    h = harness(calling(), now=datetime(2030, 1, 1, 9, 30, tzinfo=UTC))
    for name in ("odd", "good"):
        h.sagas.schedule(task(name), cron="0 * * * *", key=name)
    change(h, "odd", zone="America/Newer")
    h.advance(3600)
    [problem] = problems(h)
    assert names(h) == ["good"] and "odd odd cannot be processed" in problem and "Newer" in problem
    change(h, "odd", zone="UTC")
    h.advance(60)
    assert (names(h), problems(h)) == (["good", "odd"], [])


@pytest.mark.every_database
def test_a_damaged_row_goes_to_the_failed_list_and_holds_up_no_other(harness):
    h = harness(calling())
    for name in ("odd", "good"):
        h.sagas.schedule(task(name), delay=10)
    change(h, "odd", headers=sa.literal("{", sa.Text))
    h.advance(10)
    assert names(h) == ["good"]
    h.advance(3600)
    assert [(each.type, "not valid JSON" in each.error) for each in h.failed] == [("odd", True)]


@pytest.mark.every_database
def test_a_damaged_row_does_not_stop_the_recovery_of_others(harness):
    h = harness(calling(task("odd"), task("good")))
    h.lose("odd"), h.lose("good")
    h.send(Begin())
    change(h, "odd", meta=sa.literal("{", sa.Text))
    h.advance(LEASE)
    assert "published good again" in h.timeline() and "odd" in problems(h)[0]


@pytest.mark.every_database
def test_erasing_finds_a_sagas_tasks_without_its_journal(harness):
    def begin(saga, ctx):
        ctx.enqueue(task("later", "secret", countdown=60))
        h.sagas.schedule(task("nightly", "secret"), cron="0 3 * * *", key="n")

    h = harness(cls := caller(begin))
    h.send(Begin()), h.send(Do(what="complete"))
    with h._runtime.transaction() as store:
        store.events.erase(["Caller"], "k")
    h.instances.erase(cls, "k")
    h.advance(2 * 86_400)
    assert (names(h), h.sagas.schedules.list(), status(h, cls)) == ([], [], "completed")
