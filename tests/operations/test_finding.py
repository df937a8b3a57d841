from datetime import timedelta

import pytest

from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.events.statements import EventRows
from celery_sagas.failed.models import FailedFilter
from celery_sagas.instances.models import InstanceFilter
from celery_sagas.timeouts.models import TimeoutFilter
from tests.operations.billing import Charge, InvoiceIssued, InvoicePaid, SeatBooked
from tests.operations.desk import ALL, DAY, DUE
from tests.support.racing import before_the_next


def walk(pages, where, limit):
    page = pages(where, limit=limit)
    items = list(page.items)
    while page.next:
        page = pages(where, limit=limit, after=page.next)
        assert page.items
        items += page.items
    return items


def detail_of(desk, *named):
    return desk.ops.sagas.detail(desk.ops.sagas.find(*named))


@pytest.mark.every_database
def test_pages_cover_each_list_once_even_when_times_tie(desk):
    desk.handle(*(InvoiceIssued(number=f"A-{n}", due=DUE + n % 2 * DAY) for n in range(6)))
    desk.handle(InvoicePaid(number="A-35"), *(Charge(card=str(n)) for n in range(5)))
    ops = desk.ops
    for pages, where, count in [
        (ops.timeouts.page, ALL, 6),
        (ops.timeouts.recent_changes, ALL, 6),
        (ops.sagas.page, InstanceFilter(), 7),
        (ops.failed.page, FailedFilter(), 5),
    ]:
        whole = pages(where).items
        assert len(whole) == count
        assert walk(pages, where, 2) == whole
    assert [t.due_at for t in ops.timeouts.page(ALL).items] == [DUE] * 3 + [DUE + DAY] * 3


@pytest.mark.every_database
def test_each_timeout_filter_narrows_list_and_count_alike(desk):
    first = desk.issue("A-1", reminders=2)
    broken = desk.issue("A-2")
    desk.handle(SeatBooked(flight="LH 1", seat=7))
    desk.ops.timeouts.reschedule(broken.id, at=desk.ops.now(), message='{"note": "fail"}')
    desk.work()
    desk.set_clock(DUE + timedelta(minutes=5))
    for filters, keys in [
        ({"saga": "invoice"}, ["A-2", "A-1", "A-1", "A-1"]),
        ({"saga": "Gone"}, []),
        ({"key": " A-2 "}, ["A-2"]),
        ({"key": "a-2"}, []),
        ({"key": "LH 1, 007"}, ['["LH 1","7"]']),
        ({"key": '["LH 1","7"]', "saga": "Seat"}, ['["LH 1","7"]']),
        ({"key": "%'\0"}, []),
        ({"saga_id": first.saga_id.upper(), "type": "Remind"}, ["A-1", "A-1"]),
        ({"saga_id": "\0"}, []),
        ({"name": "check"}, ["A-2", "A-1"]),
        ({"status": "failed"}, ["A-2"]),
        ({"status": "overdue", "saga": "Invoice"}, ["A-1"]),
        ({"due_after": DUE, "due_before": DUE + 2 * DAY}, ["A-1", "A-1"]),
    ]:
        where = TimeoutFilter(**filters)
        assert [t.key for t in desk.ops.timeouts.page(where).items] == keys, filters
        assert desk.ops.timeouts.count(where) == len(keys)
        assert desk.ops.timeouts.count(where, up_to=2) == min(len(keys), 2)


@pytest.mark.every_database
def test_the_chart_counts_what_falls_due_between_its_edges(desk):
    desk.issue(reminders=3)
    edges = [DUE - DAY, DUE, DUE + 3 * DAY, DUE + 9 * DAY]
    assert [bucket.count for bucket in desk.ops.timeouts.due_chart(ALL, edges)] == [0, 3, 1]


def test_a_saga_shows_state_timeouts_and_the_timeline_of_its_key(desk):
    old = desk.issue()
    desk.handle(InvoicePaid(number="A-1"))
    new = desk.issue()
    detail = detail_of(desk, "Invoice", "A-1")
    assert detail == detail_of(desk, new.saga_id.upper())
    assert (detail.state, detail.timeouts.items) == ('{"number":"A-1","notes":[]}', [new])
    kinds = [event.kind for event in detail.timeline]
    assert [kind for kind in kinds if kind in ("started", "completed")] == [
        "started",
        "completed",
        "started",
    ]
    ended = desk.ops.timeouts.detail(old.id)
    assert (ended.timeout, [e.kind for e in ended.history]) == (None, ["requested", "ended"])


def test_a_key_with_only_held_messages_is_found_as_waiting(desk):
    desk.issue()
    desk.handle(InvoicePaid(number="B-7"))
    (waiting,) = desk.ops.sagas.page(InstanceFilter(status="pending")).items
    (held,) = detail_of(desk, waiting.saga_type, waiting.key).messages
    assert (waiting.key, held.type, held.status) == ("B-7", "InvoicePaid", "held")
    assert [saga.key for saga in desk.ops.sagas.page(InstanceFilter(status="live")).items] == [
        "A-1"
    ]


@pytest.mark.every_database
def test_failures_are_searched_by_text_not_by_pattern(desk):
    desk.handle(Charge(card="100%"), Charge(card="1000"))
    (found,) = desk.ops.failed.page(FailedFilter(type="Charge", error="declined: 100%")).items
    assert found.cause.endswith("Declined: 100%")
    for text, counts in (("billing.py", [2, 0]), ("DECLINED", [2, 2]), ("a\0\\", [0, 0])):
        filters = (FailedFilter(error=text, in_traceback=deep) for deep in (True, False))
        assert [desk.ops.failed.count(each) for each in filters] == counts
    first = desk.ops.failed.page(FailedFilter(error="declined"), limit=1)
    rest = desk.ops.failed.page(FailedFilter(error="declined"), after=first.next)
    assert first.items + rest.items == desk.ops.failed.page(FailedFilter()).items
    assert desk.ops.failed.get(found.id.upper()) == found
    assert desk.ops.failed.count(FailedFilter(failed_after=desk.ops.now() + DAY)) == 0


@pytest.mark.every_database
def test_status_counts_each_kind_of_work_and_names_the_oldest_overdue(desk):
    desk.issue(reminders=1)
    desk.handle(Charge(card="bad"))
    desk.set_clock(DUE + timedelta(minutes=1))
    desk.sagas.send(Charge(card="good"))
    desk.sagas.send(Charge(card="good"), delay=DAY)
    status = desk.ops.status()
    assert (status.backlog, status.delayed, status.failed, status.ok) == (1, 1, 1, True)
    assert (status.pending_timeouts, status.due_timeouts, status.overdue_timeouts) == (2, 1, 0)
    desk.set_clock(DUE + timedelta(minutes=7))
    message, timeout = desk.ops.status().problems
    assert "since 2131-03-04 10:01:00Z (6m)" in message
    assert "since 2131-03-04 10:00:00Z (7m)" in timeout


@pytest.mark.every_database
def test_what_does_not_exist_and_a_made_up_page_are_refused(desk):
    with pytest.raises(NotFound, match='Did you mean "Invoice"'):
        desk.ops.sagas.find("Invioce", "A-1")
    for look in (desk.ops.timeouts.detail, desk.ops.failed.entries, desk.ops.sagas.find):
        with pytest.raises(NotFound):
            look("no\0such")
    for after in ("x", "é", "WzEsMl0="):
        with pytest.raises(InvalidArgument, match="first page"):
            desk.ops.timeouts.page(ALL, after=after)


@pytest.mark.every_database
def test_a_timeout_that_changes_while_it_is_read_agrees_with_its_history(desk, monkeypatch):
    desk.handle(InvoiceIssued(number="A-1", due=DUE))
    timeouts = desk.sagas.timeouts
    timeout = timeouts.list()[0]

    before_the_next(monkeypatch, EventRows, "of_timeout", lambda: timeouts.cancel(timeout.id))
    detail = desk.ops.timeouts.detail(timeout.id)

    assert [event.kind for event in detail.history] == ["requested", "cancelled"]
    assert detail.timeout is None
