"""What the engine relies on, the same on every database and driver."""

from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from celery_sagas.api.events import Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.times import EARLIEST, utc_now
from celery_sagas.engine.effects import Log
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.rows import Address, SlowRow
from celery_sagas.events.pruning import EventPruner
from celery_sagas.operations.names import Names
from celery_sagas.store.faults import fault_of
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.timeouts.search import TimeoutSearch
from celery_sagas.worker.upkeep import Upkeep
from tests.store.rows import (
    SECOND,
    T0,
    at,
    call,
    claim,
    column,
    ids,
    message,
    on_servers,
    outgoing,
    set_clock,
    stored,
    timeout,
)

LAST_LANE = 2**63 - 1
TEXTS = [
    "plain",
    "Plain",
    "plain ",
    "😀é'\"\\%s:x",
    "nul\x00",
    "half\ud83d",
    "\uffff0041",
    "\\u0000",
    '{"a",b}',
    "NULL",
]


def test_the_clock_is_utc(runtime):
    before = utc_now()
    with runtime.transaction() as store:
        now = store.now()
    assert now.utcoffset() == timedelta(0)
    assert abs(now - before) < timedelta(minutes=1)


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_text_bytes_and_microseconds_come_back_exactly(runtime, text):
    row = message(
        text, key=text, headers={text: text}, meta=MessageMeta(problem=text), body=bytes(range(256))
    )
    with runtime.transaction() as store:
        store.messages.add([row])
        [found] = claim(store)
        store.failed.park(replace(found, error=text * 20_000, failed_at=T0))
        [failed] = store.failed.with_ids([text])
    assert all(
        getattr(found, name) == getattr(row, name) for name in ("key", "headers", "meta", "body")
    )
    assert (failed.message_id, failed.error, failed.ordered_at) == (text, text * 20_000, T0)


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_a_message_added_alone_is_ready_now_and_comes_back_exactly(runtime, text):
    row = message(
        text,
        type=text,
        headers={text: text},
        meta=MessageMeta(problem=text),
        body=bytes(range(256)),
    )
    with runtime.connect() as store:
        before = store.now()
        store.messages.add_now(row, 7)
    with runtime.transaction() as store:
        [found] = store.messages.claim("t", timedelta(minutes=1), 10, EARLIEST, 7)
        assert before <= found.ordered_at <= store.now()
    for name in ("message_id", "kind", "type", "body", "headers", "meta", "routed", "held"):
        assert getattr(found, name) == getattr(row, name)


def test_a_transaction_rolls_back_on_a_connection_that_was_last_used_briefly(runtime):
    with pytest.raises(KeyError), runtime.connect() as store:
        driver = store.sql.connection.connection.dbapi_connection
        raise KeyError
    with pytest.raises(KeyError), runtime.transaction() as store:
        assert store.sql.connection.connection.dbapi_connection is driver
        store.messages.add([message("undone")])
        store.sql.flush()
        raise KeyError
    with runtime.transaction() as store:
        assert claim(store) == []


def test_a_claim_takes_the_oldest_ready_rows_until_its_lease_ends(runtime):
    with runtime.transaction() as store:
        store.messages.add([message("c", 3), message("a", 1), message("b", 2), message("z", 999)])
        first = claim(store, "one", 2)
        assert ids(first) == ["a", "b"]
        assert ids(claim(store, "two")) == ["c"]
        again = claim(store, "three", 1, now=101)
        assert [(row.message_id, row.claims) for row in again] == [("a", 2)]
        assert column(store.messages.lock_mine("one", [row.seq for row in first])) == [first[1].seq]
        store.messages.hand_back([first[1].seq])
        assert [(row.message_id, row.claims) for row in claim(store)] == [("b", 1)]


def test_a_deleted_rows_number_is_never_used_again(runtime):
    with runtime.transaction() as store:
        store.messages.add([message("a")])
        [old] = claim(store)
        store.messages.delete([old.seq])
        store.messages.add([message("b")])
        assert claim(store)[0].seq > old.seq


@on_servers
def test_locked_rows_are_skipped_and_their_neighbours_can_be_finished(runtime):
    with runtime.transaction() as store:
        store.messages.add([message("a", 1), message("b", 2), message("c", 3)])
        [mine] = claim(store, most=1)
    with runtime.transaction() as busy, runtime.transaction() as other, other.sql.bounded(0.2, 60):
        assert column(busy.messages.lock_mine("t", [mine.seq])) == [mine.seq]
        rest = claim(other, now=500)
        other.messages.delete([row.seq for row in rest])
    assert ids(rest) == ["b", "c"]


def test_an_id_is_new_once_and_a_repeat_leaves_the_transaction_usable(runtime):
    with runtime.transaction() as store:
        assert [store.messages.unseen({text: T0}) for text in TEXTS] == [{text} for text in TEXTS]
        assert [store.messages.unseen({text: T0}) for text in TEXTS] == [set()] * len(TEXTS)
        assert store.messages.unseen({"plain": T0, "new": T0}) == {"new"}
        store.messages.add([message("after")])
    with runtime.transaction() as store:
        assert ids(claim(store)) == ["after"]


def test_locking_a_key_makes_its_row_and_never_changes_an_existing_one(runtime):
    refs = [Address(name, text) for text in TEXTS for name in "AB"]
    with runtime.transaction() as store:
        rows = store.lock_sagas(refs)
        assert {row.status for row in rows} == {"new"} and len(rows) == len(refs)
        live = [replace(row, status="live", state=b"{}") for row in rows if row.saga_type == "A"]
        store.sagas.save(live)
        store.sagas.delete([ref for ref in refs if ref.saga_type == "B"])
    with runtime.transaction() as store:
        assert len(store.sagas.read(refs)) == len(live)
        assert [row for row in store.lock_sagas(refs) if row.status == "live"] == live
        assert store.sagas.locate(live[0].id) == ("A", live[0].key)


@on_servers
@pytest.mark.parametrize("exists", [True, False])
def test_a_second_locker_of_a_key_meets_a_conflict_and_other_keys_stay_free(runtime, exists):
    ref = Address("S", "k")
    if exists:
        runtime.transact(lambda store: store.lock_sagas([ref]))
    with runtime.transaction() as holder:
        holder.lock_sagas([ref])
        with runtime.transaction() as other, other.sql.bounded(0.05, 60):
            assert len(other.lock_sagas([Address("S", "j"), Address("S", "l")])) == 2
        with (
            pytest.raises(sa.exc.DBAPIError) as raised,
            runtime.transaction() as other,
            other.sql.bounded(0.05, 60),
        ):
            other.lock_sagas([ref])
    assert fault_of(raised.value) == "conflict"


@on_servers
def test_the_bounds_do_not_outlast_their_transaction(runtime):
    mysql = runtime.database.engine.name == "mysql"
    query = "SELECT @@wait_timeout" if mysql else "SHOW idle_in_transaction_session_timeout"

    def setting(store):
        return store.sql.execute(sa.text(query)).scalar()

    before = runtime.transact(setting)
    with pytest.raises(RuntimeError), runtime.transaction() as store, store.sql.bounded(1, 7):
        assert setting(store) in (7, "7s")
        raise RuntimeError
    assert runtime.transact(setting) == before


def test_a_bad_statement_is_neither_a_conflict_nor_an_outage(runtime):
    with pytest.raises(sa.exc.DBAPIError) as raised, runtime.transaction() as store:
        store.sql.connection.exec_driver_sql("SELECT nothing FROM nowhere")
    assert fault_of(raised.value) is None


def test_held_rows_are_released_at_their_original_time_for_their_own_saga(runtime):
    held = {"held": True, "available_at": at(3600), "key": "k"}
    with runtime.transaction() as store:
        store.messages.add([message(name, 1, saga_type=name, **held) for name in "AB"])
        assert claim(store) == []
        assert [len(list(rows)) for rows in store.messages.release({Address("A", "k")})] == [1]
        assert [(row.message_id, row.available_at) for row in claim(store)] == [("A", at(1))]


def test_timeouts_are_staged_once_soonest_first_and_listed_across_statuses(runtime):
    rows = [timeout(3), timeout(1, name="n"), timeout(2, new_id()), timeout(900)]
    with runtime.transaction() as store:
        store.timeouts.add(rows)
        staged = [replace(row, status="staged") for row in rows]
        assert store.timeouts.stage(at(5), 2) == [staged[1], staged[2]]
        assert store.timeouts.stage(at(5), 2) == [staged[0]]
        store.timeouts.set_status(rows[2].id, rows[2].trigger_id, "failed")
        store.timeouts.set_status(rows[0].id, "an old trigger", "failed")
        search = TimeoutSearch(Names(runtime.registry), TimeoutFilter(), T0)
        page = search.page(store.sql, (at(1), rows[1].id), 3)
        assert [row.status for row in page] == ["failed", "staged", "waiting"]
        assert [row.id for row in store.timeouts.named("s", "n")] == [rows[1].id]
        [trigger] = stored(store, rows[2].trigger())
        store.failed.park(replace(trigger, failed_at=T0))
        assert ids(store.failed.page(0, None)) == [rows[2].trigger_id]
        store.timeouts.end(["s", rows[2].saga_id], at(9))
        assert store.failed.page(0, None) == []
        for row in rows:
            assert [(c.event, c.at) for c in store.events.of_timeout(row.id)] == [("ended", at(9))]
        assert search.page(store.sql, None, None) == []


def test_a_pending_key_is_replaced_and_what_is_due_is_leased(runtime):
    with runtime.transaction() as store:
        keyed = {"k": outgoing("old", "k", 3), "j": outgoing("x", "j", 4)}
        store.tasks.add([outgoing("a", None, 1), outgoing("b", None, 2)])
        store.tasks.replace_keyed(keyed)
        assert store.tasks.lock_keyed(["j"])
        store.tasks.replace_keyed({"k": outgoing("new", "k", 5), "j": None})
        assert not store.tasks.lock_keyed(["j"])
        set_clock(store, 9)
        claimed = store.tasks.claim(10, SECOND)
        assert ids(claimed) == ["a", "b", "new"]
        assert (store.tasks.claim(10, SECOND), store.tasks.lock_keyed(["k"])) == ([], [])
        store.tasks.delete([each.id for each in claimed[1:]])
        assert ids(store.tasks.get([each.id for each in claimed])) == ["a"]


def test_the_newest_call_is_the_last_to_have_succeeded(runtime):
    saga_id = new_id()
    calls = [call(saga_id) for _ in range(3)]
    with runtime.transaction() as store:
        store.calls.save(calls)
        for position, each in zip((2, 1), calls, strict=False):
            each.status, each.position = "succeeded", position
            store.calls.save([each])
        assert store.calls_of(saga_id, ["succeeded"], 1) == [calls[0]]
        assert store.calls_of(saga_id, ["running", "undoing"], 1) == [calls[2]]
        assert len(store.calls_of(saga_id, ["succeeded", "running"], None)) == 3


def test_pruning_is_bounded_and_takes_only_what_has_expired(runtime):
    timeout_id = new_id()
    changes = [Event("requested", at(n), "S", "k", None, timeout_id=timeout_id) for n in range(4)]
    with runtime.transaction() as store:
        store.events.add([Log(each, in_journal=False) for each in changes])
        assert EventPruner(store.sql).prune(at(9), at(3), 2)
        assert [each.at for each in store.events.of_timeout(timeout_id)] == [at(2), at(3)]
        assert not EventPruner(store.sql).prune(at(9), at(3), 2)
        assert [each.at for each in store.events.of_timeout(timeout_id)] == [at(3)]


def test_a_claim_by_the_databases_clock_takes_what_is_ready_and_leases_it(runtime):
    lease = timedelta(minutes=5)
    with runtime.transaction() as store:
        before = store.now()
        later = before + lease / 2
        store.messages.add(
            [message("ready", available_at=before), message("later", available_at=later)]
        )
        assert ids(store.messages.claim("a", lease, 10, EARLIEST)) == ["ready"]
        ended = store.now() + lease
        store.sql.clock = lambda: later
        assert ids(store.messages.claim("b", lease, 10, EARLIEST)) == ["later"]
        store.sql.clock = lambda: ended
        assert ids(store.messages.claim("c", lease, 10, EARLIEST)) == ["ready"]


def test_a_claim_from_a_floor_leaves_what_is_below_it(runtime):
    with runtime.transaction() as store:
        store.messages.add([message("below", 1.999_999), message("on", 2), message("above", 3)])
        set_clock(store, 100)
        assert Upkeep(store.sql).survey(at(2)).message == at(2)
        assert ids(claim(store, floor=at(2))) == ["on", "above"]
        assert Upkeep(store.sql).survey(at(2)).message is None
        assert Upkeep(store.sql).survey().message == at(1.999_999)
        assert ids(claim(store)) == ["below"]


def test_a_claim_in_one_lane_takes_its_oldest_rows_from_the_floor_on(runtime):
    with runtime.transaction() as store:
        store.messages.add([message("zero", 5), message("other", 0, lane=LAST_LANE - 1)])
        store.messages.add([message(str(n), n, lane=LAST_LANE) for n in (4, 3, 2, 1, 999)])
        assert ids(claim(store, most=2, floor=at(2), lane=LAST_LANE)) == ["3", "2"]
        assert ids(claim(store, lane=LAST_LANE)) == ["4", "1"]
        assert ids(claim(store, lane=0)) == ["zero"]
        assert ids(claim(store)) == ["other"]


def test_a_claim_of_named_rows_takes_only_those_that_are_ready_and_not_leased(runtime):
    with runtime.transaction() as store:
        rows = stored(
            store, message("leased"), message("free", 1), message("later", 999), message("other", 2)
        )
        claim(store, most=1)
        seqs = [row.seq for row in rows if row.message_id != "other"]
        assert ids(store.messages.claim_these("mine", SECOND, seqs)) == ["free"]


def test_each_lane_is_listed_once_with_its_earliest_time_for_its_own_endpoint(runtime):
    with runtime.transaction() as store:
        store.sql.endpoint += "-neighbour"
        store.messages.add([message("theirs", lane=lane) for lane in (0, 3, 5)])
    with runtime.transaction() as store:
        assert list(store.sql.lanes()) == []
        store.messages.add(
            [message("m", n, lane=lane) for lane, n in [(5, 9), (0, 2), (5, 4), (LAST_LANE, 999)]]
        )
        store.messages.add([message("failed", available_at=None, lane=lane) for lane in (5, 6)])
        assert dict(list(store.sql.lanes())) == {0: at(2), 5: at(4), 6: None, LAST_LANE: at(999)}


@pytest.mark.parametrize("clock", [None, lambda: T0], ids=["database", "given"])
def test_a_lane_is_waiting_once_a_row_has_been_ready_for_long_enough(runtime, clock):
    runtime.clock, hour = clock, timedelta(hours=1)
    with runtime.transaction() as store:
        now = store.now()
        times = {1: now - 2 * hour, 2: now - hour, 3: now - hour / 2, 4: now + hour, 5: None}
        store.messages.add([message("m", available_at=t, lane=lane) for lane, t in times.items()])
    with runtime.connect() as store, store.sql.for_queue(60):
        waiting = Upkeep(store.sql).waiting_lanes(hour)
    assert dict(waiting) == {1: times[1], 2: times[2]}


def slow(seq, token, since, until, stack="stack"):
    return SlowRow(seq, token, "m", "T", "worker", stack, at(since), at(until))


def test_a_slow_report_is_renewed_in_place_and_withdrawn_only_by_its_own_claim(runtime):
    runtime.clock, seq = lambda: at(10), uuid4().int >> 65
    renewed, other = slow(seq, "a", 2, 30, "".join(TEXTS)), slow(seq, "b", 1, 20)
    for row in (slow(seq, "a", 2, 20), other, renewed):
        with runtime.connect() as store:
            store.workers.report_slow(row)
    with runtime.connect() as store:
        assert store.workers.slow_handlers() == [other, renewed]
        store.workers.withdraw_slow(seq, "b")
        assert store.workers.slow_handlers() == [renewed]
        store.sql.endpoint += "-neighbour"
        assert store.workers.slow_handlers() == []


def test_a_slow_report_that_is_not_renewed_runs_out_and_is_pruned(runtime):
    old, new = slow(1, new_id(), 0, 10), slow(2, new_id(), 1, 20)
    with runtime.transaction() as store:
        store.workers.report_slow(old)
        store.workers.report_slow(new)
        set_clock(store, 10)
        assert store.workers.slow_handlers() == [new]
        store.workers.prune(at(15))
        set_clock(store, 5)
        assert store.workers.slow_handlers() == [new]
