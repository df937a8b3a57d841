"""On PostgreSQL, a batch reads about its own rows, however stale a backlog found the statistics."""

import math
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import sqlalchemy as sa

from celery_sagas.api.events import Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.effects import Log
from celery_sagas.engine.lanes import hash_of
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.events.pruning import EventPruner
from celery_sagas.store.dialects import plans
from celery_sagas.store.order import Question
from celery_sagas.testing.waiting import wait_until
from celery_sagas.worker.upkeep import Upkeep
from tests.store.costs import cost_of, on_each_table
from tests.store.rows import at, call, message, outgoing, timeout
from tests.support.driven import Driven, migrated_database

ROWS = 12_000
BATCH = 50
NOW, LATER = at(100), at(1000)
SEQS = list(range(1, BATCH + 1))
KEYS = [f"k{n}" for n in range(BATCH)]
REFS = {Address("S", key) for key in KEYS}
IDS = [f"s{n}" for n in range(BATCH)]
HASHES = list(map(hash_of, KEYS))
NO_LEASE = timedelta(0)
BUSY_LANE, QUIET_LANE = 1, 2
ASKED = Question(KEYS, HASHES, NOW, SEQS)
FIRING = [timeout(0, saga_id).trigger() for saga_id in IDS]


def waiting(store):
    return [replace(row, routed=True) for row in store.messages.get(SEQS)]


STEPS = {
    "claim these": lambda store: store.messages.claim_these("t", NO_LEASE, SEQS),
    "lock messages": lambda store: store.messages.lock_mine("t", SEQS),
    "hand back": lambda store: store.messages.hand_back(SEQS),
    "delete messages": lambda store: store.messages.delete(SEQS),
    "release": lambda store: store.messages.release(REFS),
    "release_stepped_back": lambda store: store.messages.release_stepped_back(KEYS, NOW, BATCH),
    "drop deadlines": lambda store: store.messages.drop_deadlines(KEYS, NOW),
    "delete failed": lambda store: store.failed.delete(KEYS),
    "lock unclaimed": lambda store: store.order.lock_unclaimed(SEQS),
    "record routes": lambda store: store.order.record([(row, None) for row in waiting(store)]),
    "forget routes": lambda store: store.order.forget(waiting(store)),
    "lock sagas": lambda store: store.sagas.lock(REFS),
    "get timeouts": lambda store: store.timeouts.get(IDS),
    "timeouts of sagas": lambda store: store.timeouts_of(IDS, ["T"]),
    "stage": lambda store: store.timeouts.stage(NOW, BATCH),
    "end timeouts": lambda store: store.timeouts.end(IDS, NOW),
    "get calls": lambda store: store.calls.get(IDS),
    "newest call": lambda store: store.calls_of("s", ["running"], 1),
    "lock schedule": lambda store: store.tasks.lock_keyed(["k1"]),
    "unschedule": lambda store: store.tasks.replace_keyed({"k1": None}),
    "survey": lambda store: Upkeep(store.sql).survey(),
    "announce": lambda store: Upkeep(store.sql).announce(NOW, LATER, BATCH),
    "prune": lambda store: Upkeep(store.sql).prune(NOW, BATCH),
    "prune events": lambda store: EventPruner(store.sql).prune(NOW, NOW, BATCH),
    "journal": lambda store: store.events.journal(["S"], "k1", 0, BATCH),
    "history": lambda store: store.events.of_timeout("k1"),
}
FOR_EVERY_MESSAGE = {
    "claim",
    "lanes",
    "order",
    "lock messages",
    "lock sagas",
    "delete messages",
    "release",
}
DISPATCHERS = ("stage", "survey", "announce", "prune", "prune events")
# Workers run these outside a transaction, with the planner's settings from ``for_queue``.
QUEUE_STEPS = {
    "claim": lambda store: store.messages.claim("t", NO_LEASE, BATCH, EARLIEST),
    "claim in a busy lane": lambda store: store.messages.claim(
        "t", NO_LEASE, BATCH, EARLIEST, BUSY_LANE
    ),
    "claim in a quiet lane": lambda store: store.messages.claim(
        "t", NO_LEASE, BATCH, EARLIEST, QUIET_LANE
    ),
    "lanes": lambda store: Upkeep(store.sql).waiting_lanes(NO_LEASE),
    "undecoded in a busy lane": lambda store: store.order.undecoded([BUSY_LANE], NOW, SEQS, BATCH),
    "undecoded in a quiet lane": lambda store: store.order.undecoded(
        [QUIET_LANE], NOW, SEQS, BATCH
    ),
    "order": lambda store: list(store.order.older(ASKED, BATCH)),
    "order of timeouts": lambda store: list(store.order.older(replace(ASKED, timed=FIRING), BATCH)),
    "hinted": lambda store: store.order.page("hinted", ASKED, BATCH),
    "outbox": lambda store: store.tasks.claim(BATCH, NO_LEASE),
    "waiting": lambda store: store.order.page("waiting", ASKED, BATCH),
    "named": lambda store: store.order.page("named", ASKED, BATCH),
}


def fill(runtime, count):
    keys = [f"k{n}" for n in range(count)]
    with runtime.transaction() as store:
        store.messages.add([message("m", lane=BUSY_LANE, key_hash=hash_of(key)) for key in keys])
        store.messages.add([message("quiet", 1, lane=QUIET_LANE)])
        store.messages.add([message(key, 200, key=key, routed=True) for key in keys])
        store.timeouts.add([timeout(0, f"s{n}") for n in range(count)])
        store.sagas.save([SagaRow("S", key, new_id(), completed_at=at(0)) for key in keys])
        logged = [Event("late", at(0), "S", key, None, timeout_id=key, payload=b"") for key in keys]
        store.events.add([Log(each, expires_at=at(0)) for each in logged])
        store.tasks.add([outgoing("o", key) for key in keys])
        store.calls.save([call("s") for _ in keys])
        for insert in (
            "receipts (endpoint, message_id, kind, at) SELECT endpoint, seq, 'seen', at",
            "waits (endpoint, message_seq, saga_type, key) SELECT endpoint, seq, saga_type, key",
        ):
            store.sql.execute(
                sa.text(f"INSERT INTO celery_sagas_{insert} FROM celery_sagas_events")
            )


def wait_for_counts(driven):
    """A connection reports the rows that it added some time later, or when it closes."""
    driven.engine.dispose()
    full = f"SELECT relname FROM pg_stat_user_tables WHERE n_live_tup > {ROWS // 2}"
    wait_until(lambda: len(driven.sql(full)) == 8, "the eight tables' row counts")


def scans_and_rows(store):
    """The server's own counts. ``execute`` first sends the statements that were kept back."""
    counts = "sum(seq_scan + idx_scan), sum(seq_tup_read + idx_tup_fetch)"
    return store.sql.execute(sa.text(f"SELECT {counts} FROM pg_stat_xact_user_tables")).one()


ANALYSED = {
    "never": [],
    "empty": ["DELETE FROM {}", "VACUUM ANALYZE {}"],
    "emptied": ["DELETE FROM {}", "ANALYZE {}"],
    "few": ["ANALYZE {}", "DELETE FROM {}"],
}


def analyse_when(state, driven):
    driven.now = NOW
    on_each_table(driven.runtime, "ALTER TABLE {} SET (autovacuum_enabled = false)")
    if commands := ANALYSED.get(state):
        fill(driven.runtime, 3 if state == "few" else 200)
        driven.engine.dispose()
        on_each_table(driven.runtime, *commands)


@pytest.fixture(scope="module", params=[*ANALYSED, "full"])
def backlog(request, tmp_path_factory):
    """Tables that filled after an analysis in the named state, and one turn of the dispatcher."""
    with migrated_database("postgresql", tmp_path_factory.mktemp("plans")) as url:
        driven = Driven(url)
        runtime = driven.runtime
        analyse_when(request.param, driven)
        fill(runtime, ROWS)
        if request.param == "full":
            on_each_table(runtime, "ANALYZE {}")
        wait_for_counts(driven)
        driven.dispatcher.tick()
        yield runtime
        driven.sagas.close()


@pytest.mark.parametrize("step", STEPS)
def test_a_step_does_not_read_the_backlog(backlog, step):
    with backlog.transaction() as store, store.sql.connection.begin_nested() as undo:
        scans_before, rows_before = scans_and_rows(store)
        STEPS[step](store)
        scans, rows = scans_and_rows(store)
        undo.rollback()
    assert scans > scans_before
    assert rows - rows_before < 20 * BATCH


@pytest.mark.parametrize("step", QUEUE_STEPS)
def test_a_search_of_the_queue_does_not_read_the_backlog(backlog, step):
    def search():
        with backlog.connect() as store, store.sql.for_queue(60):
            QUEUE_STEPS[step](store)

    # No row names a saga, so that search finds its index empty.
    assert (step != "named") <= cost_of(backlog, search) < 20 * BATCH


@pytest.fixture(params=["never", "empty", "few"])
def outgrown(request, tmp_path, monkeypatch):
    """An endpoint whose one connection made its plans before the backlog came."""
    monkeypatch.setattr(plans, "_PLAN_SECONDS", math.inf)
    with migrated_database("postgresql", tmp_path) as url, closing((driven := Driven(url)).sagas):
        analyse_when(request.param, driven)
        # The first round prepares the statements, and the second plans them.
        wasteful_steps(driven.runtime), wasteful_steps(driven.runtime)
        with closing((other := Driven(url, endpoint=driven.endpoint)).sagas):
            fill(other.runtime, ROWS // 2 + 1)
            wait_for_counts(other)
        yield driven


def wasteful_steps(runtime):
    def in_a_batch(step):
        with runtime.transaction() as store, store.sql.connection.begin_nested() as undo:
            store.sql.reuse_plans()
            _, before = scans_and_rows(store)
            step(store)
            _, after = scans_and_rows(store)
            undo.rollback()
        return after - before

    def search(step):
        with runtime.connect_for_queue() as store:
            step(store)

    costs = {name: in_a_batch(step) for name, step in STEPS.items() if name not in DISPATCHERS}
    for name, step in QUEUE_STEPS.items():
        costs[name] = cost_of(runtime, partial(search, step))
    return {name for name, rows in costs.items() if rows >= 20 * BATCH}


def test_plans_that_were_kept_from_before_a_backlog_do_not_read_it(outgrown):
    assert wasteful_steps(outgrown.runtime).isdisjoint(FOR_EVERY_MESSAGE)
    outgrown.dispatcher.tick()
    assert wasteful_steps(outgrown.runtime) == set()
    kept = "SELECT count(*) FROM pg_prepared_statements WHERE generic_plans > 1"
    assert outgrown.sql(kept)[0] >= 10


def test_plans_that_were_kept_from_one_sagas_backlog_do_not_read_it_for_others(tmp_path):
    with migrated_database("postgresql", tmp_path) as url, closing((driven := Driven(url)).sagas):
        driven.now, count = NOW, ROWS // 4
        with driven.runtime.transaction() as store:
            store.messages.add([message("m", lane=BUSY_LANE, key_hash=1)] * count)
            store.messages.add([message("m", 50, lane=BUSY_LANE, key="hot", routed=True)] * count)
            store.timeouts.add([timeout(0, "hot") for _ in range(count)])
            store.calls.save([call("hot") for _ in range(count)])
        on_each_table(driven.runtime, "ANALYZE {}")
        assert [wasteful_steps(driven.runtime) for _ in range(3)] == [set()] * 3
