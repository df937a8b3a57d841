"""What the engine relies on, the same on every database and driver."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from celery_sagas.api.history import Change
from celery_sagas.api.ids import new_id
from celery_sagas.api.times import utc_now
from celery_sagas.core.rows import Address, CallRow, MessageRow, OutboxRow, TimeoutRow
from celery_sagas.store.faults import fault_of
from celery_sagas.store.timeouts import TimeoutQuery

T0 = datetime(2031, 3, 30, 1, 30, 0, 999_999, tzinfo=timezone.utc)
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
on_servers = pytest.mark.parametrize("url", ["postgresql", "mysql", "psycopg2"], indirect=True)


def at(seconds):
    return T0 + timedelta(seconds=seconds)


def message(name, seconds=0, **fields):
    row = MessageRow(name, "message", "T", b"{}", {}, {}, at(seconds), at(seconds))
    return replace(row, **fields)


def timeout(seconds, saga_id="s", **fields):
    row = TimeoutRow(
        new_id(), "S", "k", saga_id, None, "T", b"{}", "j", {}, 1, new_id(), at(seconds)
    )
    return replace(row, **fields)


def claim(store, token="t", most=10, now=100):
    rows = store.messages.claim(token, most, at(now), at(now + 1))
    return sorted(rows, key=lambda row: row.seq)


def ids(rows):
    return [row.message_id for row in rows]


def test_the_clock_is_utc(runtime):
    before = utc_now()
    with runtime.transaction() as store:
        now = store.now()
    assert now.utcoffset() == timedelta(0)
    assert abs(now - before) < timedelta(minutes=1)


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_text_bytes_and_microseconds_come_back_exactly(runtime, text):
    row = message(text, key=text, headers={text: text}, meta={"a": [text]}, body=bytes(range(256)))
    with runtime.transaction() as store:
        store.messages.add([row])
        [stored] = claim(store)
        store.failed.park(stored, text * 20_000, T0)
        [failed] = store.failed.with_ids([text])
    assert all(
        getattr(stored, name) == getattr(row, name) for name in ("key", "headers", "meta", "body")
    )
    assert (failed.message_id, failed.error, failed.ordered_at) == (text, text * 20_000, T0)


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_a_message_added_alone_is_ready_now_and_comes_back_exactly(runtime, text):
    row = message(text, type=text, headers={text: text}, meta={"a": [text]}, body=bytes(range(256)))
    with runtime.connect() as store:
        before = store.now()
        store.messages.add_now(row)
    with runtime.transaction() as store:
        [stored] = store.messages.claim_now("t", 10, timedelta(minutes=1))
        assert before <= stored.ordered_at <= store.now()
    for name in ("message_id", "kind", "type", "body", "headers", "meta", "routed", "held"):
        assert getattr(stored, name) == getattr(row, name)


def test_a_transaction_rolls_back_on_a_connection_that_was_last_used_briefly(runtime):
    with pytest.raises(KeyError), runtime.connect() as store:
        driver = store.connection.connection.dbapi_connection
        raise KeyError
    with pytest.raises(KeyError), runtime.transaction() as store:
        assert store.connection.connection.dbapi_connection is driver
        store.messages.add([message("undone")])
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
        assert store.messages.lock_mine("one", [row.seq for row in first]) == {first[1].seq}
        store.messages.hand_back([first[1].seq])
        assert [(row.message_id, row.claims) for row in claim(store)] == [("b", 1)]


def test_a_deleted_rows_number_is_never_used_again(runtime):
    with runtime.transaction() as store:
        store.messages.add([message("a")])
        [old] = claim(store)
        store.messages.delete([old])
        store.messages.add([message("b")])
        assert claim(store)[0].seq > old.seq


@on_servers
def test_locked_rows_are_skipped_and_their_neighbours_can_be_finished(runtime):
    with runtime.transaction() as store:
        store.messages.add([message("a", 1), message("b", 2), message("c", 3)])
        [mine] = claim(store, most=1)
    with runtime.transaction() as busy, runtime.transaction() as other, other.bounded(0.2, 60):
        assert busy.messages.lock_mine("t", [mine.seq]) == {mine.seq}
        rest = claim(other, now=500)
        other.messages.delete(rest)
    assert ids(rest) == ["b", "c"]


def test_an_id_is_new_once_and_a_repeat_leaves_the_transaction_usable(runtime):
    with runtime.transaction() as store:
        assert [store.messages.first_sight(text, T0) for text in TEXTS] == [True] * len(TEXTS)
        assert [store.messages.first_sight(text, T0) for text in TEXTS] == [False] * len(TEXTS)
        store.messages.add([message("after")])
    with runtime.transaction() as store:
        assert ids(claim(store)) == ["after"]


def test_locking_a_key_makes_its_row_and_never_changes_an_existing_one(runtime):
    refs = [Address(name, text) for text in TEXTS for name in "AB"]
    with runtime.transaction() as store:
        rows = store.sagas.lock(refs)
        assert {row.status for row in rows} == {"new"} and len(rows) == len(refs)
        live = [replace(row, status="live", state=b"{}") for row in rows if row.saga_type == "A"]
        store.sagas.save(live)
        store.sagas.delete([ref for ref in refs if ref.saga_type == "B"])
    with runtime.transaction() as store:
        assert len(store.sagas.read(refs)) == len(live)
        assert [row for row in store.sagas.lock(refs) if row.status == "live"] == live
        assert store.sagas.locate(live[0].id) == ("A", live[0].key)


@on_servers
@pytest.mark.parametrize("exists", [True, False])
def test_a_second_locker_of_a_key_meets_a_conflict_and_other_keys_stay_free(runtime, exists):
    ref = Address("S", "k")
    if exists:
        runtime.transact(lambda store: store.sagas.lock([ref]))
    with runtime.transaction() as holder:
        holder.sagas.lock([ref])
        with runtime.transaction() as other, other.bounded(0.05, 60):
            assert len(other.sagas.lock([Address("S", "j"), Address("S", "l")])) == 2
        with (
            pytest.raises(sa.exc.DBAPIError) as raised,
            runtime.transaction() as other,
            other.bounded(0.05, 60),
        ):
            other.sagas.lock([ref])
    assert fault_of(raised.value) == "conflict"


@on_servers
def test_the_bounds_do_not_outlast_their_transaction(runtime):
    mysql = runtime.database.backend == "mysql"
    query = "SELECT @@wait_timeout" if mysql else "SHOW idle_in_transaction_session_timeout"

    def setting(store):
        return store.connection.exec_driver_sql(query).scalar()

    before = runtime.transact(setting)
    with pytest.raises(RuntimeError), runtime.transaction() as store, store.bounded(1, 7):
        assert setting(store) in (7, "7s")
        raise RuntimeError
    assert runtime.transact(setting) == before


def test_a_bad_statement_is_neither_a_conflict_nor_an_outage(runtime):
    with pytest.raises(sa.exc.DBAPIError) as raised, runtime.transaction() as store:
        store.connection.exec_driver_sql("SELECT nothing FROM nowhere")
    assert fault_of(raised.value) is None


def test_held_rows_are_released_at_their_original_time_for_their_own_saga(runtime):
    held = {"held": True, "available_at": at(3600), "key": "k"}
    with runtime.transaction() as store:
        store.messages.add([message(name, 1, saga_type=name, **held) for name in "AB"])
        assert claim(store) == []
        assert store.messages.release({Address("A", "k")})
        assert [(row.message_id, row.available_at) for row in claim(store)] == [("A", at(1))]


def test_timeouts_are_staged_once_soonest_first_and_listed_across_statuses(runtime):
    rows = [timeout(3), timeout(1, name="n"), timeout(2, new_id()), timeout(900)]
    with runtime.transaction() as store:
        store.timeouts.add(rows)
        assert store.timeouts.stage(at(5), 2) == [rows[1], rows[2]]
        assert store.timeouts.stage(at(5), 2) == [rows[0]]
        assert store.timeouts.set_status(rows[2].id, rows[2].trigger_id, "failed")
        assert not store.timeouts.set_status(rows[0].id, "an old trigger", "failed")
        page = store.timeouts.page(TimeoutQuery(after=(at(1), rows[1].id)), 3)
        assert [row.status for row in page] == ["failed", "staged", "waiting"]
        assert store.timeouts.named("s", "n").id == rows[1].id
        assert store.timeouts.delete_of_sagas(["s", rows[2].saga_id]) == [rows[2].trigger_id]
        assert store.timeouts.page(TimeoutQuery(), None) == []


def test_the_outbox_replaces_a_pending_key_and_leases_what_is_due(runtime):
    def row(name, key, seconds):
        return OutboxRow(name, "task", "t", None, b"", {}, {}, key, at(seconds), at(seconds))

    with runtime.transaction() as store:
        store.outbox.add(
            [row("a", None, 1), row("b", None, 2), row("old", "k", 3), row("x", "j", 4)]
        )
        store.outbox.add([row("new", "k", 5)])
        assert (store.outbox.unschedule("j"), store.outbox.unschedule("j")) == (True, False)
        claimed = store.outbox.claim(10, at(9), at(20))
        assert ids(claimed) == ["a", "b", "new"]
        assert (store.outbox.claim(10, at(9), at(20)), store.outbox.unschedule("k")) == ([], False)
        assert store.outbox.delete([each.seq for each in claimed]) == 3


def test_the_newest_call_is_the_last_to_have_succeeded(runtime):
    saga_id = new_id()
    calls = [CallRow(new_id(), saga_id, "running", 1, b"s", b"u", {}, {}) for _ in range(3)]
    with runtime.transaction() as store:
        for call in calls:
            store.calls.save(call)
        for position, call in zip((2, 1), calls, strict=False):
            call.status, call.position = "succeeded", position
            store.calls.save(call)
        assert store.calls.newest(saga_id, "succeeded") == calls[0]
        assert store.calls.newest(saga_id, "running", "undoing") == calls[2]


def test_pruning_is_bounded_and_takes_only_what_has_expired(runtime):
    timeout_id = new_id()
    changes = [Change("requested", at(n), "S", "k", None, timeout_id=timeout_id) for n in range(4)]
    with runtime.transaction() as store:
        store.history.add(changes)
        assert store.upkeep.prune(at(3), 2)
        assert store.history.of_timeout(timeout_id) == changes[2:]
        assert not store.upkeep.prune(at(3), 2)
        assert store.history.of_timeout(timeout_id) == changes[3:]


def test_a_claim_by_the_databases_clock_takes_what_is_ready_and_leases_it(runtime):
    lease = timedelta(minutes=5)
    with runtime.transaction() as store:
        before = store.now()
        later = before + lease / 2
        store.messages.add(
            [message("ready", available_at=before), message("later", available_at=later)]
        )
        assert [row.message_id for row in store.messages.claim_now("a", 10, lease)] == ["ready"]
        assert [row.message_id for row in store.messages.claim("b", 10, later, T0)] == ["later"]
        ended = store.now() + lease
        assert [row.message_id for row in store.messages.claim("c", 10, ended, T0)] == ["ready"]
