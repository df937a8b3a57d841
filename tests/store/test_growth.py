"""Work that must cost the same, in rows or blocks, with ten times as much stored beside it."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
import sqlalchemy as sa
from celery import signature

from celery_sagas import Message, Saga, TaskSucceeded, handles, on_timeout, starts
from celery_sagas.api.ids import new_id
from celery_sagas.broker import inbox
from celery_sagas.engine.route import route
from celery_sagas.messages import order
from celery_sagas.worker.loop import Loop
from tests.store.costs import BLOCKS, cost_of, on_each_table
from tests.store.rows import SECOND, message
from tests.support.driven import Driven, migrated_database
from tests.support.servers import DATABASES

pytestmark = pytest.mark.slow


class Fan(Message):
    k: int
    calls: int


class Remind(Message):
    k: int


class Ping(Message):
    k: int


class Computed(Message):
    number: int


class Due(Message):
    pass


class Grown(Saga, key="k"):
    k: int
    handled: int = 0

    @starts
    def fan(self, message: Fan, ctx):
        for _ in range(message.calls):
            ctx.call(signature("work"), on_success=self.worked, timeout=3600)

    def worked(self, outcome: TaskSucceeded[None], ctx):
        self.handled += 1

    @starts
    def remind(self, message: Remind, ctx):
        ctx.request_timeout(Due(), delay=1)

    @starts
    def ping(self, message: Ping, ctx):
        self.handled += 1

    @handles(key=lambda message: message.number)
    def computed(self, message: Computed, ctx):
        self.handled += 1

    @on_timeout
    def due(self, timeout: Due, ctx):
        self.handled += 1


@pytest.fixture
def endpoint(tmp_path):
    """Each size gets a database of its own."""

    @contextmanager
    def opened(kind):
        with migrated_database(kind, tmp_path) as url:
            driven = Driven(url, Grown)
            # With the stopwatch stopped, batches are the same each run and no watchdog reports.
            driven.runtime.stopwatch = lambda: 0.0
            if kind == "postgresql":
                on_each_table(driven.runtime, "ALTER TABLE {} SET (autovacuum_enabled = false)")
            try:
                yield driven
            finally:
                driven.sagas.close()

    return opened


def analyse(driven):
    command = {"postgresql": "ANALYZE {}", "mysql": "ANALYZE TABLE {}"}.get(driven.engine.name)
    if command:
        on_each_table(driven.runtime, command)


def assert_level(cost, size, slack=1.1):
    small, large = cost(size), cost(10 * size)
    print(f"{small} at {size}, {large} at {10 * size}")
    # An index that is one level deeper costs one block more.
    assert 0 < large <= slack * small + 1


@pytest.mark.parametrize("kind", DATABASES)
def test_an_outcome_does_not_read_its_sagas_other_deadlines(endpoint, kind):
    def cost(outstanding):
        with endpoint(kind) as driven:
            driven.send(Fan(k=1, calls=outstanding))
            loop = Loop(driven.runtime)
            loop.step()
            deadline = driven.rows("messages")[outstanding // 2]
            saga = {"saga_type": deadline.saga_type, "key": "1", "saga_id": deadline.saga_id}
            address = (
                saga
                | deadline.meta.dump()
                | {"task": "work", "task_id": new_id(), "keep_result": False}
            )
            analyse(driven)
            inbox.accept_result(driven.runtime, address, None, "null")
            found = cost_of(driven.runtime, loop.step)
            assert driven.state(Grown, 1).handled == 1
            assert len(driven.rows("messages")) == outstanding - 1
            return found

    assert_level(cost, 300)


@pytest.mark.parametrize("kind", DATABASES)
@pytest.mark.parametrize("backlog", ["hinted", "to be decoded"])
def test_a_timeouts_order_check_does_not_read_a_backlog_for_other_keys(endpoint, kind, backlog):
    hinted = backlog == "hinted"

    def cost(waiting):
        with endpoint(kind) as driven:
            runtime, others = driven.runtime, range(1, waiting + 1)
            driven.run(Remind(k=0))
            driven.send_many([Ping(k=k) if hinted else Computed(number=k) for k in others])
            driven.now += 2 * SECOND
            [seq] = driven.sql("SELECT seq FROM celery_sagas_messages WHERE kind = 'timeout'")
            [row] = runtime.transact(lambda store: store.messages.claim_these("t", SECOND, [seq]))
            analyse(driven)
            batch, verdicts = [route(runtime.registry, row)], []
            found = cost_of(
                runtime, lambda: verdicts.append(order.check(runtime, batch, in_turn=True))
            )
            # A check decodes only so many rows, and leaves the timeout to be checked again.
            assert verdicts == [order.Verdict(early=set() if hinted else {seq})]
            return found

    assert_level(cost, 300 if hinted else order._MOST_DECODED)


def test_listing_the_lanes_does_not_read_one_lanes_backlog_to_reach_anothers(endpoint):
    def cost(waiting):
        with endpoint("postgresql") as driven:
            driven.sagas.send_many([Ping(k=k) for k in range(waiting)])
            driven.now += SECOND
            driven.sagas.send_many([Remind(k=k) for k in range(waiting)])
            analyse(driven)

            def list_lanes():
                with driven.runtime.connect_for_queue() as store:
                    assert len(list(store.sql.lanes())) == 2

            return cost_of(driven.runtime, list_lanes)

    assert_level(cost, 1000)


def lone_message_cost(endpoint, finished, seconds):
    """Blocks read for one message, with another transaction open for that many seconds."""
    with endpoint("postgresql") as driven:
        runtime, elapsed = driven.runtime, 0.0
        runtime.clock, runtime.stopwatch = None, lambda: elapsed
        loop = Loop(runtime)
        other = sa.create_engine(driven.engine.url, poolclass=sa.NullPool)
        with other.connect() as held_open:
            held_open.exec_driver_sql("SELECT txid_current()")
            loop.work()
            elapsed = seconds
            with runtime.transaction() as store:
                past = store.now() - timedelta(minutes=1)
                times = {"ordered_at": past, "available_at": past}
                store.messages.add([message("m", kind="event", **times)] * finished)
            loop.work()
            driven.send(Ping(k=1))
            loop.work()
            driven.send(Ping(k=2))
            found = cost_of(runtime, loop.work, BLOCKS)
        assert driven.state(Grown, 2).handled == 1
        assert driven.rows("messages") == []
        return found


def test_a_lone_message_does_not_read_the_rows_that_an_open_transaction_keeps(endpoint):
    # Each index may be a level deeper.
    assert_level(lambda finished: lone_message_cost(endpoint, finished, 60), 500, slack=1.5)


def test_those_rows_are_read_until_the_open_transaction_counts_as_old(endpoint):
    small, large = (lone_message_cost(endpoint, finished, 0) for finished in (500, 5000))
    print(f"{small} at 500, {large} at 5000")
    assert large > 3 * small
