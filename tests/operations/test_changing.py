from collections import deque

import pytest

from celery_sagas import ChangeRejected
from celery_sagas.admin.operations import (
    BadInput,
    BulkChange,
    FailedFilter,
    Progress,
    TimeoutFilter,
)
from celery_sagas.admin.operations import bulk as bulk_module
from tests.operations.billing import Charge, CheckPayment, Invoice, InvoicePaid
from tests.operations.desk import ALL, DAY, DUE

LATER = BulkChange("reschedule", by=3 * DAY)


def finish(steps):
    return deque(steps, maxlen=1).pop()


def change_all(desk, where, change):
    preview = desk.ops.bulk.preview(where, change)
    return finish(desk.ops.bulk.apply(where, change, as_of=preview.as_of))


def test_a_move_and_a_new_payload_are_recorded_with_who_and_why(desk):
    id = desk.issue().id
    desk.ops.timeouts.reschedule(id.upper(), by=-DAY, reason="asked by phone")
    edited = desk.ops.timeouts.reschedule(id, payload='{"note": "kind"}', expected_version=2)
    assert (edited.due_at, edited.version, edited.message) == (
        DUE - DAY,
        3,
        CheckPayment(note="kind"),
    )
    moved = desk.ops.timeouts.get(id).history[1]
    assert (moved.kind, moved.actor, moved.reason) == ("rescheduled", "ana", "asked by phone")


def test_a_bad_change_changes_nothing(desk):
    timeout = desk.issue()
    for change, advice in [
        ({"payload": '{"nte": "x"}'}, 'no field "nte". Did you mean "note"'),
        ({"payload": '{"note": 1}'}, "note: Input should be a valid string"),
        ({"payload": "{'note': 'x'}"}, "double quotes"),
        ({"payload": "[]"}, "must be an object"),
        ({"payload": " " * 2**21}, "over the limit"),
        ({"by": 3_000_000 * DAY}, "cannot be moved"),
        ({"by": DAY, "at": DUE}, "not both"),
        ({}, "nothing to change"),
    ]:
        with pytest.raises(BadInput, match=advice):
            desk.ops.timeouts.reschedule(timeout.id, **change)
    with pytest.raises(ChangeRejected, match="version 1, not 4"):
        desk.ops.timeouts.reschedule(timeout.id, by=DAY, expected_version=4)
    assert desk.sagas.timeouts.get(timeout.id) == timeout


@pytest.mark.parametrize("change", ["move", "cancel twice", "restart the saga"])
def test_a_timeout_that_is_already_on_its_way_can_still_be_stopped(desk, change):
    desk.set_clock(DUE - DAY / 86_400)
    timeout = desk.issue()
    staged = "SELECT count(*) FROM celery_sagas_messages WHERE endpoint = :e AND kind = 'timeout'"
    assert desk.site.sql(staged, e=desk.site.endpoint) == [(1,)]
    if change == "move":
        desk.ops.timeouts.reschedule(timeout.id, by=DAY)
    elif change == "cancel twice":
        desk.ops.timeouts.cancel(timeout.id)
        with pytest.raises(ChangeRejected, match=r"was cancelled at 2131-03-04 09:59:59Z by ana"):
            desk.ops.timeouts.cancel(timeout.id)
    else:
        desk.handle(InvoicePaid(number="A-1"))
        desk.issue(due=DUE + DAY)
    desk.set_clock(DUE + DAY / 2)
    desk.work()
    assert desk.site.sql(staged, e=desk.site.endpoint) == [(0,)]
    assert desk.sagas.state(Invoice, "A-1").notes == []
    desk.set_clock(DUE + DAY)
    desk.work()
    assert desk.sagas.state(Invoice, "A-1").notes == ([] if change == "cancel twice" else [""])


def test_the_operator_is_told_when_the_handler_came_first(desk):
    timeout = desk.issue()
    desk.set_clock(DUE)
    desk.work()
    with pytest.raises(ChangeRejected, match="fired at 2131-03-04 10:00:00Z") as rejected:
        desk.ops.timeouts.cancel(timeout.id)
    assert rejected.value.reason == "TimeoutNotFound"


def test_a_bulk_change_moves_each_timeout_once_unless_it_is_a_new_run(desk, monkeypatch):
    monkeypatch.setattr(bulk_module, "_BATCH", 2)
    desk.issue(reminders=5)
    where = TimeoutFilter(type="Remind")
    next(desk.ops.bulk.apply(where, LATER, as_of=desk.ops.now()))
    preview = desk.ops.bulk.preview(where, LATER)
    assert (preview.count, preview.already_done) == (3, 2)
    assert change_all(desk, where, LATER) == Progress(changed=3)
    assert change_all(desk, where, LATER) == Progress()
    assert [(t.due_at - DUE).days for t in desk.sagas.timeouts.list()] == [0, 4, 5, 6, 7, 8]
    again = BulkChange("reschedule", by=3 * DAY, run="second")
    assert change_all(desk, where, again) == Progress(changed=5)


def test_a_bulk_change_leaves_alone_what_came_or_moved_after_its_preview(desk):
    desk.issue("previewed")
    moved = desk.issue("moved")
    preview = desk.ops.bulk.preview(ALL, BulkChange("cancel"))
    desk.issue("new")
    desk.ops.timeouts.reschedule(moved.id, by=DAY)
    finish(desk.ops.bulk.apply(ALL, BulkChange("cancel"), as_of=preview.as_of))
    assert [timeout.key for timeout in desk.sagas.timeouts.list()] == ["new", "moved"]


def test_two_runs_that_read_the_same_batch_move_it_once(desk, monkeypatch):
    desk.issue()
    in_draft = bulk_module.callers.in_draft

    def let_the_other_run_win(*args):
        monkeypatch.undo()
        change_all(desk, ALL, LATER)
        return in_draft(*args)

    monkeypatch.setattr(bulk_module.callers, "in_draft", let_the_other_run_win)
    assert change_all(desk, ALL, LATER) == Progress(skipped=1)
    assert [timeout.due_at for timeout in desk.sagas.timeouts.list()] == [DUE + 3 * DAY]


def test_timeouts_that_failed_after_a_bulk_trigger_can_be_triggered_again(desk):
    id = desk.ops.timeouts.reschedule(desk.issue().id, payload='{"note": "fail"}').id
    assert change_all(desk, ALL, BulkChange("trigger")).changed == 1
    assert change_all(desk, ALL, BulkChange("trigger")).changed == 0
    desk.work()
    assert "ledger is closed" in desk.ops.failed.get(desk.ops.timeouts.get(id).failure_id).cause
    assert change_all(desk, ALL, BulkChange("trigger")).changed == 1


def test_a_failed_message_is_edited_only_into_a_valid_one(desk):
    desk.handle(Charge(card="bad"))
    (entry,) = desk.ops.failed.list(FailedFilter()).items
    with pytest.raises(BadInput, match="card: Field required"):
        desk.ops.failed.retry(entry.id, body="{}")
    assert desk.ops.failed.get(entry.id) == entry
    desk.ops.failed.retry(entry.id, body='{"card": "good"}')
    desk.work()
    assert desk.sagas.failed.list() == []


def test_a_bulk_retry_tries_each_match_once_though_it_fails_again(desk):
    desk.handle(Charge(card="stolen 1"), Charge(card="stolen 2"), Charge(card="expired"))
    where = FailedFilter(error="stolen")
    preview = desk.ops.failed.preview(where)
    for done in desk.ops.failed.retry_all(where, as_of=preview.as_of):
        assert done.changed <= preview.count == 2
        desk.work()
    assert desk.ops.failed.count(FailedFilter(failed_after=preview.as_of)) == 2
    assert finish(desk.ops.failed.discard_all(where, as_of=preview.as_of)) == Progress()
    assert finish(desk.ops.failed.discard_all(where, as_of=desk.ops.now())) == Progress(2)
    assert [entry.body for entry in desk.sagas.failed.list()] == [b'{"card":"expired"}']
