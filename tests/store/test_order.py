"""``store.order``: the rows that come before another, in each place that names their sagas."""

from dataclasses import replace

import pytest

from celery_sagas.engine import lanes
from celery_sagas.engine.rows import Address
from celery_sagas.store.order import Question
from tests.store.rows import T0, at, claim, message, on_servers, stored, timeout

KEY = "k'\\\"%\x00\ud83d"
HASH, LANE = 2**63 - 1, 7


def for_key(source, store, *rows):
    """Store the rows as that source finds them. Also gives the key and the place it reports."""
    if source == "hinted":
        return stored(store, *(replace(row, key_hash=HASH, lane=LANE) for row in rows)), HASH, LANE
    if source == "named":
        named = (replace(row, saga_type="S", key=KEY, routed=True) for row in rows)
        return stored(store, *named), KEY, "S"
    found = stored(store, *rows)
    store.order.record([(row, [Address("S", KEY)]) for row in found])
    return found, KEY, "S"


def older_rows(store, source, keys, before, own, most):
    """What the check finds in one source, which is also that source's first page."""
    asked = Question(*(([], keys) if source == "hinted" else (keys, [])), before, own)
    found = [row for row in store.order.older(asked, most) if row.source == source]
    page = store.order.page(source, asked, most)
    assert sorted(found) == sorted(page)
    return [(row.key or row.key_hash, row.saga_type or row.lane, *row[-5:-1]) for row in page]


sources = pytest.mark.parametrize("source", ["hinted", "waiting", "named"])


@sources
def test_older_rows_come_oldest_first_and_say_whether_they_can_be_claimed(runtime, source):
    rows = message("free", 3), message("leased", 1), message("retry", 2, available_at=at(999))
    with runtime.transaction() as store:
        (free, leased, retry), key, place = for_key(source, store, *rows)
        claim(store, most=1)
        found = [tuple(row) for row in older_rows(store, source, [key], at(3), [], 10)]
        assert found == [
            (key, place, leased.seq, at(1), "message", 0),
            (key, place, retry.seq, at(2), "message", 0),
            (key, place, free.seq, at(3), "message", 1),
        ]
        assert [tuple(row) for row in older_rows(store, source, [key], at(3), [], 2)] == found[:2]


@sources
def test_rows_that_are_later_failed_our_own_or_anothers_are_not_older(runtime, source):
    rows = message("older"), message("own"), message("failed"), message("later", 5.000_001)
    with runtime.transaction() as store:
        (older, own, failed, _), key, _ = for_key(source, store, *rows)
        store.failed.park(replace(failed, failed_at=T0))

        def seqs(key):
            return [row[2] for row in older_rows(store, source, [key], at(5), [own.seq], 10)]

        assert seqs(key) == [older.seq]
        assert seqs(1 if source == "hinted" else "k") == []
        store.sql.endpoint += "-neighbour"
        assert seqs(key) == []


def test_undecoded_rows_are_the_unrouted_ones_of_the_given_lanes(runtime):
    with runtime.transaction() as store:
        leased, free, own, *_ = stored(
            store,
            message("leased", 0),
            message("free", 1, lane=LANE),
            message("own", 1),
            message("later", 6),
            message("routed", 1, routed=True),
            message("elsewhere", 1, lane=LANE + 1),
        )
        [leased] = claim(store, most=1)
        found = store.order.undecoded([0, LANE], at(5), [own.seq], 10)
        assert sorted(found, key=lambda each: each[0].seq) == [(leased, False), (free, True)]
        assert len(store.order.undecoded([0, LANE], at(5), [], 2)) == 2


def test_a_recorded_row_is_found_by_its_sagas_alone_until_it_is_forgotten(runtime):
    addresses = [Address("A", "a"), Address("B", "b")]
    with runtime.transaction() as store:
        known, unknown = stored(store, message("known", key_hash=1), message("unknown"))

        def waiting():
            return [tuple(row[:3]) for row in older_rows(store, "waiting", ["a", "b"], T0, [], 10)]

        store.order.record([(known, addresses), (unknown, None)])
        rows = store.messages.get([known.seq, unknown.seq])
        assert {row.message_id: row.routed for row in rows} == {"known": True, "unknown": False}
        assert {row.lane for row in rows} == {lanes.lane_of("T", lanes.RECORDED)}
        assert waiting() == [("a", "A", known.seq), ("b", "B", known.seq)]
        assert list(older_rows(store, "hinted", [1], T0, [], 10)) == []
        assert store.order.undecoded([0], T0, [], 10) == []
        store.order.forget(rows)
        assert waiting() == []


def test_only_unclaimed_and_unrouted_rows_are_locked_for_recording(runtime):
    with runtime.transaction() as store:
        rows = stored(store, message("claimed"), message("free", 1), message("r", 2, routed=True))
        claim(store, most=1)
        assert store.order.lock_unclaimed([row.seq for row in rows]) == {rows[1].seq}


@on_servers
def test_recording_skips_a_locked_row_and_the_search_still_sees_it(runtime):
    first, second = runtime.transact(lambda store: stored(store, message("a"), message("b")))
    with runtime.transaction() as busy, runtime.transaction() as store, store.sql.bounded(1, 60):
        assert busy.order.lock_unclaimed([first.seq]) == {first.seq}
        assert store.order.lock_unclaimed([first.seq, second.seq]) == {second.seq}
        assert len(store.order.undecoded([0], T0, [], 10)) == 2


def test_a_sagas_earliest_timeout_is_neither_failed_nor_firing(runtime):
    firing = timeout(1, "early-a", status="staged")
    others = timeout(0, "early-a", status="failed"), timeout(3, "early-a"), timeout(2, "early-a")
    with runtime.transaction() as store:
        store.timeouts.add([firing, *others, timeout(5, "early-b"), timeout(0, "early-c")])

        def earlier(before, *timed):
            asked = Question([], [], before, [], [each.trigger() for each in timed])
            return [(row.saga_id, row.at) for row in store.order.older(asked, 10)]

        assert earlier(at(5), firing, timeout(5, "early-b")) == [("early-a", at(2))]
        assert earlier(at(6), timeout(6, "early-b")) == [("early-b", at(5))]


def test_the_check_names_the_lanes_that_have_older_rows_of_others_and_no_hints(runtime):
    with runtime.transaction() as store:
        own, *_ = stored(
            store,
            message("own", 1, lane=1),
            message("later", 6, lane=1),
            message("other", 1, lane=2),
            message("hinted", 1, lane=3),
        )
        found = store.order.older(Question([], [], at(5), [own.seq], hinted_lanes=[3]), 10)
        assert [(row.source, row.lane) for row in found] == [("lane", 2)]
