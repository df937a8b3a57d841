import pytest

from celery_sagas import ChangeRejected
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.failed.models import FailedFilter
from tests.operations.billing import Charge, CheckPayment, Invoice, InvoicePaid
from tests.operations.desk import DAY, DUE


def test_a_move_and_a_new_payload_are_recorded_with_who_and_why(desk):
    id = desk.issue().id
    desk.ops.timeouts.reschedule(id.upper(), by=-DAY, reason="asked by phone")
    edited = desk.ops.timeouts.reschedule(id, message='{"note": "kind"}', expected_version=2)
    assert (edited.due_at, edited.version, edited.message) == (
        DUE - DAY,
        3,
        CheckPayment(note="kind"),
    )
    moved = desk.ops.timeouts.detail(id).history[1]
    assert (moved.kind, moved.actor, moved.reason) == ("rescheduled", "ana", "asked by phone")


def test_a_bad_change_changes_nothing(desk):
    timeout = desk.issue()
    for change, advice in [
        ({"message": '{"nte": "x"}'}, 'no field "nte". Did you mean "note"'),
        ({"message": '{"note": 1}'}, "note: Input should be a valid string"),
        ({"message": "{'note': 'x'}"}, "double quotes"),
        ({"message": "[]"}, "must be an object"),
        ({"message": " " * 2**21}, "over the limit"),
        ({"by": 3_000_000 * DAY}, "under 1,000 years"),
        ({"by": DAY, "at": DUE}, "not both"),
        ({}, "nothing to change"),
    ]:
        with pytest.raises(InvalidArgument, match=advice):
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


@pytest.mark.every_database
def test_the_operator_is_told_when_the_handler_came_first(desk):
    timeout = desk.issue()
    desk.set_clock(DUE)
    desk.work()
    with pytest.raises(ChangeRejected, match="fired at 2131-03-04 10:00:00Z") as rejected:
        desk.ops.timeouts.cancel(timeout.id)
    assert rejected.value.reason == "TimeoutNotFound"


def test_a_failed_message_is_edited_only_into_a_valid_one(desk):
    desk.handle(Charge(card="bad"))
    (entry,) = desk.ops.failed.page(FailedFilter()).items
    with pytest.raises(InvalidArgument, match="card: Field required"):
        desk.ops.failed.decide("retry", entry.id, body="{}")
    assert desk.ops.failed.get(entry.id) == entry
    desk.ops.failed.decide("retry", entry.id, body='{"card": "good"}')
    desk.work()
    assert desk.sagas.failed.list() == []
