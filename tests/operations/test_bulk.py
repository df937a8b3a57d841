from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from celery_sagas import ChangeRejected
from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.failed.models import FailedFilter
from celery_sagas.operations import bulk
from celery_sagas.operations.times import Shift, parse_shift
from celery_sagas.timeouts.bulk import BulkChange
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.worker.upkeep import Upkeep
from tests.operations.billing import Charge, InvoicePaid
from tests.operations.desk import ALL, DAY, DUE

pytestmark = pytest.mark.every_database

LATER = BulkChange("reschedule", by=Shift(3 * DAY))
AGAIN = replace(LATER, again=True)
REMINDERS = TimeoutFilter(type="Remind")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 2)


def start(desk, where, change, **options):
    return desk.ops.bulk.start(desk.ops.timeouts.order(where, change, desk.ops.now()), **options)


def finish(desk, row):
    return desk.ops.bulk.work(row.id, 600)


def days(desk):
    return [(timeout.due_at - DUE).days for timeout in desk.sagas.timeouts.list()]


def test_a_change_that_was_cut_short_resumes_and_confirming_it_twice_makes_it_once(desk):
    desk.issue(reminders=5)
    as_of = desk.ops.now()
    row = desk.ops.bulk.start(desk.ops.timeouts.order(REMINDERS, AGAIN, as_of), reason="holiday")
    assert desk.ops.bulk.work(row.id, 0).changed == 2

    with pytest.raises(ChangeRejected, match="unfinished, after 2 of 5"):
        start(desk, REMINDERS, AGAIN)
    for _ in range(2):
        done = finish(desk, desk.ops.bulk.start(desk.ops.timeouts.order(REMINDERS, AGAIN, as_of)))
        assert (done.id, done.status, done.changed, done.total) == (row.id, "done", 5, 5)

    assert days(desk) == [0, 4, 5, 6, 7, 8]
    last = desk.sagas.timeouts.history(desk.sagas.timeouts.list()[-1])[-1]
    assert (last.actor, last.reason) == ("ana", "holiday")


def test_the_same_move_is_made_again_only_when_that_is_asked_for(desk):
    desk.issue(reminders=5)
    desk.ops.bulk.work(start(desk, REMINDERS, LATER).id, 0)
    spared, whole = (
        desk.ops.timeouts.preview(REMINDERS, c, desk.ops.now()) for c in (LATER, AGAIN)
    )
    assert (spared.count, spared.already_done, whole.count, whole.already_done) == (3, 2, 5, 2)

    assert [finish(desk, start(desk, REMINDERS, LATER)).changed for _ in range(2)] == [3, 0]
    assert (days(desk), desk.ops.bulk.unfinished()) == ([0, 4, 5, 6, 7, 8], [])
    assert finish(desk, start(desk, REMINDERS, replace(LATER, run="second"))).changed == 5
    assert finish(desk, start(desk, REMINDERS, AGAIN)).changed == 5
    assert days(desk) == [0, 10, 11, 12, 13, 14]


def test_whatever_came_or_changed_after_the_preview_is_left_alone_and_counted(desk):
    _, before, during = (desk.issue(key) for key in ("previewed", "before", "during"))
    order = desk.ops.timeouts.order(ALL, BulkChange("cancel"), desk.ops.now())
    desk.issue("new")
    desk.ops.timeouts.reschedule(before.id, by=DAY)
    row = desk.ops.bulk.start(order, previewed=3)
    desk.ops.timeouts.reschedule(during.id, by=2 * DAY)

    done = finish(desk, row)

    assert (done.total, done.changed, done.skipped) == (3, 1, 2)
    assert [timeout.key for timeout in desk.sagas.timeouts.list()] == ["new", "before", "during"]


def test_a_timeout_that_fails_after_the_preview_is_not_among_the_failed(desk):
    desk.ops.timeouts.trigger(desk.issue().id, message='{"note": "fail"}')
    order = desk.ops.timeouts.order(
        TimeoutFilter(status="failed"), BulkChange("cancel"), desk.ops.now()
    )
    desk.work()
    assert finish(desk, desk.ops.bulk.start(order)).total == 0
    assert (
        finish(desk, start(desk, TimeoutFilter(status="failed"), BulkChange("cancel"))).changed == 1
    )


def test_several_processes_that_start_and_drive_one_change_move_each_timeout_once(desk):
    desk.issue(reminders=11)
    as_of = desk.ops.now()

    def drive(_):
        return finish(desk, desk.ops.bulk.start(desk.ops.timeouts.order(ALL, AGAIN, as_of)))

    with ThreadPoolExecutor(3) as pool:
        assert {(row.changed, row.skipped) for row in pool.map(drive, range(3))} == {(12, 0)}
    assert days(desk) == list(range(3, 15))


def test_a_stopped_change_stays_stopped(desk):
    desk.issue(reminders=4)
    row = desk.ops.bulk.work(start(desk, ALL, BulkChange("cancel")).id, 0)
    desk.ops.bulk.stop(row.id)
    stopped = finish(desk, row)
    assert (stopped.status, stopped.stopped_by, stopped.left) == ("stopped", "ana", 3)
    assert days(desk) == [2, 3, 4]


def test_a_timeout_that_cannot_move_refuses_the_change_before_any_has_moved(desk):
    desk.issue(reminders=6)
    desk.issue("never", DUE.replace(year=8999, month=12, day=31))
    with pytest.raises(InvalidArgument, match="outside the years"):
        start(desk, ALL, LATER)
    assert (days(desk)[0], desk.ops.bulk.list().items) == (0, [])


def test_the_previews_new_times_are_those_that_the_change_gives(desk):
    desk.issue(reminders=1)
    # New York's clocks go forward on 11 March 2131.
    change = BulkChange("reschedule", by=parse_shift("6d 1h", ZoneInfo("America/New_York")))
    preview = desk.ops.timeouts.preview(ALL, change, desk.ops.now())
    finish(desk, start(desk, ALL, change))
    assert preview.new_times == [timeout.due_at for timeout in desk.sagas.timeouts.list()]
    assert preview.new_times == [DUE + 6 * DAY + timedelta(hours=1), DUE + 7 * DAY]


def test_the_preview_counts_the_timeouts_that_would_fire_at_once(desk):
    desk.issue(reminders=4)
    desk.set_clock(DUE - DAY / 2)
    changes = [
        BulkChange("reschedule", **given)
        for given in ({"by": Shift(-2 * DAY)}, {"by": Shift(DAY)}, {"at": DUE - DAY}, {"at": DUE})
    ]
    counts = [desk.ops.timeouts.preview(ALL, each, desk.ops.now()).in_past for each in changes]
    assert counts == [2, 0, 5, 0]


def test_timeouts_that_failed_after_a_bulk_trigger_can_be_triggered_again(desk):
    id = desk.ops.timeouts.reschedule(desk.issue().id, message='{"note": "fail"}').id
    trigger = BulkChange("trigger")
    assert [finish(desk, start(desk, ALL, trigger)).changed for _ in range(2)] == [1, 0]
    desk.work()
    assert "ledger is closed" in desk.ops.failed.get(desk.ops.timeouts.detail(id).failure_id).cause
    assert finish(desk, start(desk, ALL, trigger)).changed == 1


def test_a_bulk_retry_tries_each_match_once_though_it_fails_again(desk):
    desk.handle(*(Charge(card=f"stolen {n}") for n in range(4)), Charge(card="expired"))
    where, as_of = FailedFilter(error="stolen"), desk.ops.now()
    row = desk.ops.bulk.start(desk.ops.failed.order(where, "retry", as_of))
    desk.sagas.failed.retry(desk.sagas.failed.list()[3])
    for step in desk.ops.bulk.steps(row.id):
        desk.work()
        row = step
    assert (row.changed, row.skipped) == (3, 1)
    assert desk.ops.failed.count(FailedFilter(failed_after=as_of)) == 4

    for moment, count in ((as_of, 0), (desk.ops.now(), 4)):
        order = desk.ops.failed.order(where, "discard", moment)
        assert finish(desk, desk.ops.bulk.start(order)).changed == count
    assert [entry.body for entry in desk.sagas.failed.list()] == [b'{"card":"expired"}']


def test_a_change_is_pruned_with_its_selection_a_day_after_the_retention(desk):
    desk.issue()
    desk.handle(InvoicePaid(number="other"))
    row = start(desk, ALL, LATER, filters={"key": "A-1"})
    batches = "SELECT count(*) FROM celery_sagas_bulk_batches WHERE endpoint = :e"

    for age, kept in ((DAY / 2, 1), (2 * DAY, 0)):
        with desk.sagas._parts.runtime.transaction() as store:
            Upkeep(store.sql).prune(row.started_at + age, 100)
        assert len(desk.ops.bulk.list().items) == kept
        assert desk.site.sql(batches, e=desk.site.endpoint) == [(kept,)]
    with pytest.raises(NotFound, match="retention"):
        finish(desk, row)
