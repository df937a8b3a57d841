"""On PostgreSQL, a batch reads about its own rows, however stale a backlog found the statistics."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from celery_sagas.api.history import Change
from celery_sagas.api.ids import new_id
from celery_sagas.core.rows import Address, OutboxRow, SagaRow
from celery_sagas.store.tables import metadata
from celery_sagas.testing.waiting import wait_until
from tests.store.test_contract import at, message, timeout
from tests.support.driven import Driven, migrated_database

ROWS = 12_000
BATCH = 50
NOW, LATER = at(100), at(1000)
SEQS = list(range(1, BATCH + 1))
KEYS = [f"k{n}" for n in range(BATCH)]
REFS = {Address("S", key) for key in KEYS}
IDS = [f"s{n}" for n in range(BATCH)]

STEPS = {
    "claim": lambda store: store.messages.claim("t", BATCH, NOW, LATER),
    "claim now": lambda store: store.messages.claim_now("t", BATCH, timedelta(seconds=1)),
    "lock messages": lambda store: store.messages.lock_mine("t", SEQS),
    "hand back": lambda store: store.messages.hand_back(SEQS),
    "delete messages": lambda store: store.messages.delete(store.messages.get(SEQS)),
    "release": lambda store: store.messages.release(REFS),
    "hasten": lambda store: store.messages.hasten(KEYS, NOW, BATCH),
    "withdraw": lambda store: store.messages.withdraw("k1", "m", NOW),
    "unrouted": lambda store: store.precedence.unrouted(["T"], NOW, SEQS, BATCH),
    "routed": lambda store: store.precedence.routed(KEYS, NOW, SEQS),
    "earlier timeouts": lambda store: store.precedence.earlier_timeouts(IDS, NOW, []),
    "lock sagas": lambda store: store.sagas.lock(REFS),
    "stage": lambda store: store.timeouts.stage(NOW, BATCH),
    "end timeouts": lambda store: store.timeouts.delete_of_sagas(IDS),
    "note ended": lambda store: store.history.add_ended(IDS, NOW),
    "outbox": lambda store: store.outbox.claim(BATCH, NOW, LATER),
    "unschedule": lambda store: store.outbox.unschedule("k1"),
    "survey": lambda store: store.upkeep.survey(),
    "announce": lambda store: store.upkeep.announce(NOW, LATER, BATCH),
    "prune": lambda store: store.upkeep.prune(NOW, BATCH),
}


def fill(runtime, count):
    each = range(count)
    with runtime.transaction() as store:
        store.messages.add([message(f"m{n}") for n in each])
        store.messages.add([message(f"d{n}", 200, key=f"k{n}", routed=True) for n in each])
        store.timeouts.add([timeout(0, f"s{n}") for n in each])
        store.sagas.save([SagaRow("S", f"k{n}", new_id(), completed_at=at(0)) for n in each])
        store.history.add([Change("started", at(0), "S", f"k{n}", None) for n in each])
        store.outbox.add(
            [OutboxRow("o", "task", "T", None, b"", {}, {}, f"k{n}", at(0), at(0)) for n in each]
        )
        seen = "INSERT INTO celery_sagas_seen (endpoint, message_id, seen_at)"
        store.execute(sa.text(f"{seen} SELECT endpoint, seq, at FROM celery_sagas_history"))


def on_each_table(runtime, *commands):
    with runtime.database.connect() as connection:
        for command in commands:
            for table in metadata.tables:
                connection.exec_driver_sql(command.format(table))


def wait_for_counts(driven):
    """A connection reports the rows that it added some time later, or when it closes."""
    driven.engine.dispose()
    full = f"SELECT relname FROM pg_stat_user_tables WHERE n_live_tup > {ROWS // 2}"
    wait_until(lambda: len(driven.sql(full)) == 6, "the six tables' row counts")


def rows_read(store):
    query = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
    return store.connection.scalar(sa.text(query))


@pytest.fixture(scope="module", params=["never", "empty", "emptied", "few", "full"])
def backlog(request, tmp_path_factory):
    """Tables that filled after an analysis in the named state, and one turn of the dispatcher."""
    with migrated_database("postgresql", tmp_path_factory.mktemp("plans")) as url:
        driven = Driven(url)
        runtime = driven.runtime
        driven.now = NOW
        on_each_table(runtime, "ALTER TABLE {} SET (autovacuum_enabled = false)")
        before = {
            "empty": ["DELETE FROM {}", "VACUUM ANALYZE {}"],
            "emptied": ["DELETE FROM {}", "ANALYZE {}"],
            "few": ["ANALYZE {}", "DELETE FROM {}"],
        }
        if request.param in before:
            fill(runtime, 3 if request.param == "few" else 200)
            driven.engine.dispose()
            on_each_table(runtime, *before[request.param])
        fill(runtime, ROWS)
        if request.param == "full":
            on_each_table(runtime, "ANALYZE {}")
        wait_for_counts(driven)
        driven.dispatcher.tick()
        yield runtime
        driven.sagas.close()


@pytest.mark.parametrize("step", STEPS)
def test_a_step_does_not_read_the_backlog(backlog, step):
    with backlog.transaction() as store, store.connection.begin_nested() as undo:
        before = rows_read(store)
        STEPS[step](store)
        read = rows_read(store) - before
        undo.rollback()
    assert read < 20 * BATCH
