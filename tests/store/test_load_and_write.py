"""``Store.load`` and ``Store.write``, which each batch begins and ends with."""

from dataclasses import replace

import pytest
import sqlalchemy as sa

from celery_sagas.api.events import Event
from celery_sagas.api.ids import new_id
from celery_sagas.engine import lanes
from celery_sagas.engine.effects import Log
from celery_sagas.engine.meta import SagaMeta
from celery_sagas.engine.route import Fired, Outcome, Routed
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.engine.writes import Writes
from celery_sagas.store.faults import fault_of
from celery_sagas.store.order import Question
from tests.store.rows import (
    SECOND,
    T0,
    at,
    call,
    claim,
    ids,
    message,
    on_servers,
    outgoing,
    set_clock,
    stored,
    timeout,
)

HERE, ELSEWHERE = Address("S", "k"), Address("S", "j")

FOR_K = Question(["k"], [], T0, [])


def write(runtime, **parts):
    writes = Writes(at(100), **parts)
    runtime.transact(lambda store: store.write(writes))
    return writes


def added(runtime, *rows):
    return runtime.transact(lambda store: stored(store, *rows))


def remaining(runtime):
    """All but the failed rows."""
    return runtime.transact(lambda store: claim(store, most=100, now=10**6))


def test_load_gives_the_rows_still_ours_their_sagas_and_what_their_inputs_name(runtime):
    saga, gone = SagaRow(*HERE, new_id(), "live", b"{}"), new_id()
    due, running = timeout(1, saga.id), call(saga.id)
    write(
        runtime,
        sagas=[saga],
        new_timeouts=[due, timeout(2, saga.id)],
        calls=[running, call(saga.id)],
        messages=[message("taken"), message("mine", 1)],
    )
    with runtime.transaction() as store:
        taken, mine = claim(store)
        claim(store, "thief", most=1, now=101)
    inputs = [Fired(HERE, None, each) for each in (due.id, gone)]
    inputs += [
        Outcome(HERE, None, each, 1, True, False, False, False, b"", None)
        for each in (running.id, gone)
    ]
    batch = [Routed(taken, [], [ELSEWHERE], []), Routed(mine, inputs, [HERE], [])]
    with runtime.transaction() as store, store.sql.bounded(1, 60):
        before = store.now()
        loaded = store.load("t", [taken.seq, mine.seq], batch, 1)
        assert before <= loaded.moment.now <= store.now()
    assert loaded.mine == {mine.seq}
    assert (loaded.sagas[HERE], loaded.sagas[ELSEWHERE].status) == (saga, "new")
    assert loaded.timeouts == {due.id: due, gone: None}
    assert loaded.calls == {running.id: running}


@on_servers
def test_load_locks_its_rows_and_sagas_and_names_its_session(runtime):
    write(runtime, sagas=[SagaRow(*HERE, new_id(), "live")], messages=[message("m")])
    [row] = runtime.transact(claim)
    mysql = runtime.database.engine.name == "mysql"
    session = sa.text("SELECT CONNECTION_ID()" if mysql else "SELECT pg_backend_pid()")
    with runtime.transaction() as store:
        store.load("t", [row.seq], [Routed(row, [], [HERE], [])], 1)
        with runtime.transaction() as other:
            assert claim(other, now=500) == []
            assert other.sagas.locked_by_others([HERE, ELSEWHERE]) == {HERE}
        assert store.session_id == store.sql.execute(session).scalar()


@on_servers
def test_loading_a_locked_saga_is_a_conflict(runtime):
    [row] = added(runtime, message("m"))
    with runtime.transaction() as holder:
        holder.lock_sagas([HERE])
        with (
            pytest.raises(sa.exc.DBAPIError) as raised,
            runtime.transaction() as store,
            store.sql.bounded(0.05, 60),
        ):
            store.load("t", [row.seq], [Routed(row, [], [HERE], [])], 3600)
    assert fault_of(raised.value) == "conflict"


def test_write_saves_replaces_and_deletes_a_sagas_rows(runtime):
    saga, unused = runtime.transact(
        lambda store: [*store.lock_sagas([HERE]), *store.lock_sagas([ELSEWHERE])]
    )
    first, cancelled, kept, done = (
        timeout(1, saga.id),
        timeout(2, saga.id),
        call(saga.id),
        call(saga.id),
    )
    write(
        runtime,
        new_timeouts=[first, cancelled],
        calls=[kept, done],
        scheduled={"x": outgoing("x", "x")},
    )
    saga = replace(saga, status="live", state=b"{}", meta=SagaMeta(has_calls=True), started_at=T0)
    moved, kept = replace(first, version=2, due_at=at(9)), replace(kept, attempt=2, undo=None)
    change = Event("rescheduled", T0, *HERE, saga.id, timeout_id=first.id)
    write(
        runtime,
        sagas=[saga],
        unused=[Address(unused.saga_type, unused.key)],
        events=[Log(change)],
        old_timeouts=[first.id, cancelled.id],
        new_timeouts=[moved],
        calls=[kept],
        old_calls=[done.id],
        tasks=[outgoing("task", None)],
        scheduled={"x": None, "y": outgoing("keyed", "y", 1)},
    )
    with runtime.transaction() as store:
        assert store.sagas.read([HERE, ELSEWHERE]) == [saga]
        assert [replace(e, seq=0) for e in store.events.of_timeout(first.id)] == [change]
        assert store.timeouts_of([saga.id], None) == [moved]
        assert store.calls_of(saga.id, ["running"], None) == [kept]
        set_clock(store, 9)
        assert ids(store.tasks.claim(10, SECOND)) == ["task", "keyed"]


def test_write_finishes_hands_back_and_keeps_claimed_rows(runtime):
    write(runtime, messages=[message(name) for name in ("finished", "back", "kept")])
    finished, back, kept = runtime.transact(claim)
    updated = {
        (True, (("available_at", at(200)),)): [back.seq],
        (False, (("attempts", 1),)): [kept.seq],
    }
    write(runtime, finished=[finished], updated=updated, routes=[(back, [HERE])])
    with runtime.transaction() as store:
        assert [seq for (seq,) in store.messages.lock_mine("t", [back.seq, kept.seq])] == [kept.seq]
        assert [row.seq for row in store.order.page("waiting", FOR_K, 10)] == [back.seq]
    found = [(r.message_id, r.available_at, r.claims, r.attempts) for r in remaining(runtime)]
    assert found == [("back", at(200), 1, 0), ("kept", T0, 2, 1)]


def test_a_timeout_fails_and_is_staged_again_with_its_row(runtime):
    due = timeout(1, new_id(), status="staged")
    write(runtime, new_timeouts=[due], messages=[due.trigger()])
    [row] = runtime.transact(claim)

    def look(store):
        return store.read_timeouts([due.id])[0].status, store.failed.page(0, None)

    write(runtime, parked=[replace(row, attempts=3, error="No.", failed_at=at(100))])
    status, [failed] = runtime.transact(look)
    assert (status, failed.attempts, failed.error, remaining(runtime)) == ("failed", 3, "No.", [])
    write(runtime, revived=[failed])
    assert runtime.transact(look) == ("staged", [])
    assert [(r.available_at, r.attempts, r.claims) for r in remaining(runtime)] == [(at(1), 0, 1)]


def test_a_revived_message_can_have_its_sagas_recorded_again(runtime):
    [row] = added(runtime, message("m"))
    write(runtime, routes=[(row, [HERE])])
    [row] = remaining(runtime)
    write(runtime, parked=[replace(row, failed_at=T0)])
    write(runtime, revived=[row])
    [row] = remaining(runtime)
    assert (row.routed, row.lane) == (False, lanes.lane_of("T", lanes.UNROUTED))
    write(runtime, routes=[(row, [HERE])])
    found = runtime.transact(lambda store: store.order.page("waiting", FOR_K, 10))
    assert len(found) == 1


def test_a_moot_row_is_deleted_only_from_the_failed_list(runtime):
    moot, other, _ = added(runtime, message("moot"), message("other"), message("ready"))
    write(runtime, parked=[replace(row, failed_at=T0) for row in (moot, other)])
    write(runtime, old_failures={"moot", "ready"})
    assert ids(runtime.transact(lambda store: store.failed.page(0, None))) == ["other"]
    assert ids(remaining(runtime)) == ["ready"]


def test_only_a_message_marked_once_is_dropped_as_a_repeat(runtime):
    first, repeat, new = message("a", 1), message("a", 2), message("b", 3)
    write(runtime, messages=[first], once={"a": first})
    write(runtime, messages=[repeat, new, message("a", 4)], once={"a": repeat, "b": new})
    assert [row.ordered_at for row in remaining(runtime)] == [at(1), at(3), at(4)]


def test_a_deadline_is_dropped_unless_it_is_due(runtime):
    def deadline(name, seconds):
        return message(name, seconds, key="k", key_hash=lanes.hash_of(name))

    write(runtime, messages=[deadline("due", 100), deadline("early", 101), deadline("other", 101)])
    write(runtime, deadlines=["due", "early"])
    assert ids(remaining(runtime)) == ["due", "other"]


def test_a_row_held_in_the_same_write_that_opens_its_saga_is_freed(runtime):
    held = message("held", 1, saga_type="S", key="k", held=True, available_at=at(3600))
    assert not write(runtime, opened={HERE}).has_freed
    assert write(runtime, messages=[held], opened={HERE}).has_freed
    assert ids(runtime.transact(claim)) == ["held"]


def test_finishing_a_row_that_stepped_back_calls_up_the_others_but_no_retry(runtime):
    rows = [message(name, 1, key="k", available_at=at(500)) for name in ("first", "next", "retry")]
    first, following, retry = added(runtime, *rows)
    with runtime.transaction() as store:
        store.messages.update([following.seq, retry.seq], deferrals=1)
        store.messages.update([retry.seq], attempts=1)
    assert write(runtime, finished=[replace(first, deferrals=1)]).has_freed
    assert ids(runtime.transact(claim)) == ["next"]
