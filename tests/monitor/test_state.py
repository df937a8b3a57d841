import json
import threading
from datetime import timedelta

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from celery_sagas.admin.monitor import tables
from celery_sagas.admin.monitor.pruning import prune
from tests.monitor.reporting import (
    NOW,
    TIMEOUT,
    cancelled,
    completed,
    dump,
    feed,
    rejected,
    requested,
    rescheduled,
    triggered,
    wipe,
)

QUICK = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


def shown(client):
    detail = client.get(f"/api/timeouts/{TIMEOUT}").json
    return detail["status"], [event["kind"] for event in detail["history"]]


@st.composite
def fleets(draw):
    """What some sagas report, and the status, version and due time that each timeout ends with."""
    reports, expected = [], {}
    for saga in range(draw(st.integers(1, 2))):
        completes = draw(st.booleans())
        reports += [completed(SagaId=f"saga-{saga}")] * completes
        for number in range(draw(st.integers(1, 3))):
            ids = {"SagaId": f"saga-{saga}", "TimeoutId": f"timeout-{saga}-{number}"}
            version = draw(st.integers(1, 4))
            # Hosts' clocks disagree, so the time of a change says nothing of its order.
            for later in range(2, version + 1):
                at = timedelta(seconds=draw(st.integers(-5, 5)))
                reports.append(rescheduled(later, ChangedAt=at, **ids))
            end = draw(st.sampled_from([None, triggered, cancelled]))
            reports += [requested(**ids), *([end(version, **ids)] if end else [])]
            reports += [rejected(**ids)] * draw(st.booleans())
            status = end.__name__ if end else "ended" if completes else "pending"
            expected[ids["TimeoutId"]] = (status, version, NOW + timedelta(days=version))
    return reports, expected


@seed(5)
@settings(max_examples=20, **QUICK)
@given(fleets(), st.data())
def test_any_order_and_duplication_of_reports_gives_the_same_state(store, fleet, data):
    reports, expected = fleet
    wipe(store)
    feed(store, *reports)
    in_order = dump(store)
    copies = data.draw(st.lists(st.sampled_from(reports), max_size=6))
    arriving = data.draw(st.permutations(reports + copies))

    wipe(store)
    while arriving:
        size = data.draw(st.integers(1, 4))
        feed(store, *arriving[:size])
        arriving = arriving[size:]

    assert dump(store) == in_order
    assert len(in_order[tables.reports.name]) == len(reports)
    rows = in_order[tables.timeouts.name]
    assert {r["id"]: (r["status"], r["version"], r["due_at"]) for r in rows} == expected


ANY_TEXT = st.text(st.characters() | st.sampled_from("\0\ud800\uffff<'%/"), max_size=300)
ANY_VALUE = st.one_of(
    ANY_TEXT,
    st.none(),
    st.integers(),
    st.floats(),
    st.lists(st.integers(), max_size=1),
    st.datetimes().map(lambda time: f"{time.isoformat()}-11:00"),
)
FIELDS = sorted({*json.loads(requested()[1]), *json.loads(rejected()[1]), "OperationId"})


@seed(5)
@settings(max_examples=20, **QUICK)
@given(
    st.sampled_from([requested, rejected, completed]),
    st.dictionaries(st.sampled_from(FIELDS), ANY_VALUE, min_size=1, max_size=2),
    st.dictionaries(ANY_TEXT, ANY_VALUE | st.binary(), max_size=2),
)
def test_whatever_a_report_holds_it_is_stored_or_parked_and_can_be_shown(
    store, client, make, fields, extra_headers
):
    wipe(store)
    headers, body = make(**fields)

    feed(store, ({**extra_headers, **headers}, body))

    stored, parked = dump(store, tables.reports, tables.parked).values()
    assert len(stored) + len(parked) == 1
    for path in ("/timeouts/history" if stored else "/parked", "/api/timeouts"):
        assert client.get(path).status_code == 200


def test_an_older_report_adds_only_its_history_entry(store, client):
    feed(store, rescheduled(3, ChangedAt=timedelta(minutes=1)))
    feed(store, requested())

    timeout = client.get(f"/api/timeouts/{TIMEOUT}").json["timeout"]
    assert (timeout["version"], timeout["payload"]) == (3, '{"reminders":3}')
    assert shown(client) == ("pending", ["requested", "rescheduled"])


def test_a_late_report_revives_nothing_of_a_completed_saga(store, client):
    feed(store, completed(ChangedAt=timedelta(minutes=1)))
    feed(store, requested())

    assert shown(client) == ("ended", ["requested", "completed"])
    assert client.get("/api/timeouts").json["items"] == []


def test_a_rejection_changes_no_state(store, client):
    feed(store, requested(), rejected("TimeoutNotFound"))

    assert shown(client) == ("pending", ["requested", "rejected"])


@pytest.mark.parametrize(("late", "overdue"), [(299, False), (300, True)])
def test_a_timeout_is_overdue_once_five_minutes_late(store, client, late, overdue):
    feed(store, requested(DueTime=NOW))
    store.now = lambda: NOW + timedelta(seconds=late)

    assert client.get("/api/timeouts").json["items"][0]["overdue"] is overdue
    assert len(client.get("/api/timeouts?status=overdue").json["items"]) == overdue
    metric = f'celery_sagas_monitor_overdue_timeouts{{endpoint="billing"}} {int(overdue)}\n'
    assert metric in client.get("/metrics").text


def test_two_monitors_racing_a_request_against_its_completion_leave_nothing_pending(store):
    sagas = [{"SagaId": f"saga-{n}", "TimeoutId": f"timeout-{n}"} for n in range(15)]
    together = threading.Barrier(2)

    def ingest(make):
        for ids in sagas:
            together.wait(120)
            feed(store, make(**ids))

    other = threading.Thread(target=ingest, args=[completed])
    other.start()
    ingest(requested)
    other.join()

    assert [row["status"] for row in store.rows(sa.select(tables.timeouts))] == ["ended"] * 15


def test_pruning_forgets_what_ended_and_keeps_what_is_pending_or_parked(store, client):
    ended = {"SagaId": "done", "TimeoutId": "fired"}
    feed(store, requested(), requested(**ended), triggered(1, **ended), completed(**ended))
    feed(store, ({}, b"noise"))

    with store.writing() as connection:
        prune(connection, NOW)
    assert client.get("/api/timeouts/fired").status_code == 200
    with store.writing() as connection:
        prune(connection, NOW + timedelta(seconds=1))

    assert client.get("/api/timeouts/fired").status_code == 404
    assert [e["timeout_id"] for e in client.get("/api/timeouts/history").json["items"]] == [TIMEOUT]
    assert len(client.get("/api/parked").json["items"]) == 1


def test_the_migration_creates_the_declared_tables_and_can_run_again(store):
    store.migrate()

    with store.database.connect() as connection:
        options = {"version_table": tables.VERSION_TABLE, "compare_type": False}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []
