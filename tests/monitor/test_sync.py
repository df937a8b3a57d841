"""The monitor's list comes to equal the endpoint's, and its pages say what happened."""

import gc
import json
import tracemalloc
from datetime import timedelta

import pytest
import sqlalchemy as sa

from celery_sagas import Flow, InvalidArgument, workflow
from celery_sagas.admin.monitor import snapshots as comparing
from celery_sagas.admin.monitor import tables
from celery_sagas.admin.monitor.health import Health, Pulse
from celery_sagas.api.ids import new_id
from celery_sagas.broker import snapshots
from celery_sagas.store import tables as endpoint_tables
from tests.monitor.reporting import dump, feed, rejected, requested, text_of
from tests.monitor.syncing import (
    Account,
    Closed,
    Opened,
    Pair,
    at_monitor,
    copy_database,
    holds,
)
from tests.support.driven import Driven, migrated_database

# For what runs no SQL that another test does not.
on_sqlite = pytest.mark.parametrize("migrated", ["sqlite"], indirect=True)


@workflow(key="id")
async def nap(flow: Flow, opened: Opened) -> None:
    await flow.sleep(timedelta(days=1), name="rest")


@pytest.fixture(scope="module")
def endpoint_url(migrated, tmp_path_factory):
    kind = migrated.store.database.engine.dialect.name.replace("mariadb", "mysql")
    with migrated_database(kind, tmp_path_factory.mktemp("endpoint")) as url:
        yield url


@pytest.fixture
def endpoint(endpoint_url):
    driven = Driven(endpoint_url, Account, report_timeouts=True)
    yield driven
    driven.close()


@pytest.fixture
def pair(endpoint, store, monkeypatch):
    monkeypatch.setattr(Pulse, "health", lambda *_, **__: Health([], None, 0))
    return Pair(endpoint, store)


def opened(pair, *keys, **fields):
    """Start sagas that the monitor knows of, and return their timeouts."""
    pair.endpoint.run(*(Opened(id=key, secret=f"secret-of-{key}", **fields) for key in keys))
    pair.deliver()
    pair.sync()
    return [pair.endpoint.timeouts.list(key=key)[0] for key in keys]


def status_of(client, timeout):
    return client.get(f"/api/timeouts/{timeout.id}").json["status"]


def test_first_contact_brings_the_timeouts_from_before_reporting_in_pages(pair, endpoint, client):
    endpoint.run(*(Opened(id=f"A-{n}") for n in range(6)))
    pair.take()
    pair.syncer.page_size = 3

    endpoint.run(Opened(id="new"))
    pair.deliver()

    assert (pair.sync(after=0.001), len(at_monitor(pair.store)), pair.agrees) == (3, 7, True)
    [old] = endpoint.timeouts.list(key="A-0")
    assert "A sync found it at the endpoint" in text_of(client, f"/timeouts/{old.id}")


@on_sqlite
def test_an_endpoint_that_offers_no_snapshots_is_not_asked(pair):
    feed(pair.store, requested(), rejected("TimeoutNotFound"))

    assert pair.ask(3600) == 0


@on_sqlite
def test_an_endpoint_publishes_only_the_six_reports_unless_it_is_asked(pair, endpoint):
    endpoint.run(Opened(id="A"))
    endpoint.instances.pause(Account, "A")
    endpoint.instances.erase(Account, "A")
    endpoint.advance(days=1)

    assert endpoint.report_names() == ["Requested", "SagaCompleted"]


@on_sqlite
def test_an_endpoint_that_does_not_report_gives_nothing_away(endpoint_url):
    silent = Driven(endpoint_url, Account)
    silent.run(Opened(id="A"))
    snapshots.answer(silent.runtime, b'{"RequestId": "1"}')
    silent.instances.erase(Account, "A")

    assert (silent.publisher.published, silent.rows("registers")) == ([], [])
    silent.close()


@on_sqlite
def test_a_request_that_is_not_valid_names_its_fault(endpoint):
    with pytest.raises(InvalidArgument, match="Size: Input should be less than or equal to 1000"):
        snapshots.answer(endpoint.runtime, b'{"RequestId": "1", "Size": 1001}')


@on_sqlite
def test_lists_that_agree_cost_one_small_page_a_minute(pair):
    opened(pair, "A", "B")

    assert (pair.ask(50), pair.ask(10)) == (0, 1)
    [(_, body)] = pair.take()
    assert (json.loads(body)["Count"], json.loads(body)["Timeouts"]) == (2, None)


def test_the_periodic_sync_removes_a_timeout_whose_end_was_lost(pair, endpoint, client):
    [timeout] = opened(pair, "A")
    endpoint.timeouts.cancel(timeout)
    late = pair.take()

    pair.sync()

    assert (status_of(client, timeout), pair.agrees) == ("gone", True)
    assert "no longer has this timeout" in text_of(client, f"/timeouts/{timeout.id}")
    pair.deliver(late)
    assert status_of(client, timeout) == "cancelled"


@on_sqlite
def test_a_gap_in_versions_starts_a_sync(pair, endpoint):
    moved, other = opened(pair, "A", "B")
    endpoint.timeouts.reschedule(moved.id, by=timedelta(days=1))
    pair.deliver()
    assert pair.ask(3) == 0
    endpoint.timeouts.reschedule(moved.id, by=timedelta(days=1))
    endpoint.timeouts.cancel(other)
    pair.take()
    endpoint.timeouts.reschedule(moved.id, by=timedelta(days=1))
    pair.deliver()

    assert (pair.agrees, pair.sync(after=3), pair.agrees) == (False, 1, True)


def test_a_rejection_that_contradicts_the_list_starts_a_sync(pair, endpoint):
    [timeout] = opened(pair, "A")
    endpoint.timeouts.reschedule(timeout.id, by=timedelta(days=1))
    pair.take()

    pair.deliver([rejected(TimeoutId=timeout.id, EndpointName=endpoint.endpoint)])

    assert (pair.agrees, pair.sync(after=3), pair.agrees) == (False, 1, True)


def test_an_operator_fetches_an_endpoint_that_has_never_reported(pair, endpoint, client):
    endpoint.run(Opened(id="A"))
    pair.take()

    assert client.post(f"/api/endpoints/{endpoint.endpoint}/sync", json={}).status_code == 204

    assert client.get("/api/status").json["endpoints"][0]["sync"] == "syncing"
    assert (pair.sync(after=0.001), pair.agrees) == (1, True)
    assert client.get("/api/status").json["endpoints"][0]["sync"] == "synced"
    assert client.post("/api/endpoints/a,b/sync", json={}).status_code == 422


@on_sqlite
def test_a_slow_page_undoes_no_change_that_overtook_it(pair, endpoint):
    moved, cancelled, lost = opened(pair, "A", "B", "C")
    endpoint.timeouts.cancel(lost)
    endpoint.run(Opened(id="unseen"))
    pair.take()
    pair.ask(60)
    page = pair.take()

    endpoint.timeouts.reschedule(moved.id, by=timedelta(days=1))
    endpoint.timeouts.cancel(cancelled)
    endpoint.run(Opened(id="new"), Closed(id="unseen"))
    pair.deliver()
    pair.deliver(page)

    assert pair.agrees


def test_a_restore_brings_back_lower_versions_and_ended_sagas(store, sqlite_url, tmp_path):
    endpoint = Driven(sqlite_url, Account, report_timeouts=True)
    endpoint.migrate()
    pair, file = Pair(endpoint, store), sa.make_url(sqlite_url).database
    moved, closed = opened(pair, "A", "B")
    copy_database(file, tmp_path / "backup")
    endpoint.timeouts.reschedule(moved.id, by=timedelta(days=1))
    endpoint.run(Closed(id="B"), Opened(id="C"))
    pair.deliver()

    copy_database(tmp_path / "backup", file)
    pair.sync()

    assert (set(at_monitor(store)), pair.agrees) == ({moved.id, closed.id}, True)
    endpoint.timeouts.reschedule(closed.id, by=timedelta(days=2))
    pair.deliver()
    assert pair.agrees
    endpoint.close()


def test_more_dead_timeouts_than_one_transaction_takes_all_go(pair, endpoint, monkeypatch):
    monkeypatch.setattr(comparing, "_MOST_COMPARED", 2)
    timeouts = opened(pair, *"ABCDEF")
    for timeout in timeouts[:5]:
        endpoint.timeouts.cancel(timeout)
    endpoint.run(Opened(id="G"))
    pair.take()

    assert (pair.sync(), pair.agrees) == (4, True)


@on_sqlite
def test_a_page_is_cut_to_its_size_and_leaves_out_a_payload_that_would_not_fit(pair, endpoint):
    endpoint.run(Opened(id="A", secret="x" * 2000), Opened(id="B"))
    pair.take()

    snapshots.answer(endpoint.runtime, b'{"RequestId": "1"}', 1000)

    page = json.loads(pair.take()[0][1])
    [entry] = page["Timeouts"]
    assert (page["Last"], entry["Payload"]) == (entry["TimeoutId"], None)


@on_sqlite
def test_a_page_that_is_not_valid_is_parked(store, client):
    feed(store, ({"NServiceBus.EnclosedMessageTypes": snapshots.PAGE}, b"{}"))

    assert "EndpointName: Field required" in client.get("/api/parked").json["items"][0]["error"]


def test_a_lost_request_is_repeated_and_an_unread_queue_is_named(pair, endpoint, client):
    [timeout] = opened(pair, "A")

    def after(seconds):
        endpoint.now += timedelta(seconds=seconds)
        pair.syncer.ask()
        return len(pair.requests), client.get("/api/status").json["endpoints"][0]["sync"]

    assert (after(60), after(30)) == ((1, "synced"), (1, "no consumer"))
    for path in ("/", f"/timeouts/{timeout.id}"):
        assert f"Nothing reads the queue {endpoint.endpoint}.SagaTimeouts" in text_of(client, path)
    assert f'endpoint_silent{{endpoint="{endpoint.endpoint}"}} 1' in client.get("/metrics").text
    pair.requests.clear()
    assert after(30) == (1, "no answer")
    client.post(f"/api/endpoints/{endpoint.endpoint}/stop-syncing", json={})
    pair.requests.clear()
    assert after(3600) == (0, "off")


@pytest.mark.parametrize("case", ["pending", "lost", "fired", "completed"])
def test_erasing_reaches_the_monitor(pair, endpoint, client, case):
    timeout, _ = opened(pair, "A", "B")
    change = {"payload": '{"secret": "secret-of-A"}', "reason": "secret-of-A"}
    assert client.post(f"/api/timeouts/{timeout.id}/reschedule", json=change).status_code == 202
    pair.deliver([({}, f"{timeout.saga_id} secret-of-A".encode())])
    endpoint.timeouts.reschedule(timeout.id, by=timedelta(days=1), reason="secret-of-A")
    late = pair.take()
    if case == "fired":
        endpoint.timeouts.trigger(timeout.id)
    elif case == "completed":
        endpoint.run(Closed(id="A"))
    pair.deliver()

    endpoint.instances.erase(Account, "A")
    if case == "pending":
        pair.deliver()
    else:
        pair.take()
        pair.sync()

    assert (holds(pair.store, "secret-of-A"), holds(pair.store, "secret-of-B")) == (False, True)
    pair.deliver(late)
    assert (holds(pair.store, "secret-of-A"), pair.agrees) == (False, True)
    assert client.get(f"/timeouts/{timeout.id}").status_code == 200
    assert "erased" in text_of(client, "/timeouts/history")


def test_an_erasure_is_told_until_it_is_confirmed_and_spares_the_next_instance(pair, endpoint):
    opened(pair, "A")
    endpoint.instances.erase(Account, "A")
    pair.take()
    endpoint.run(Opened(id="A", secret="second"))
    pair.deliver()
    pair.ask(60)
    pair.take()

    pair.sync()

    assert (holds(pair.store, "secret-of-A"), pair.agrees) == (False, True)
    pair.sync()
    assert endpoint.rows("registers") == []


def test_an_erasure_that_nobody_confirms_is_forgotten_after_90_days(endpoint):
    endpoint.instances.erase(Account, "A")
    counts = []
    for days in (89, 2):
        endpoint.now += timedelta(days=days)
        endpoint.dispatcher.prune()
        counts.append(len(endpoint.rows("registers")))

    assert counts == [1, 0]


def test_a_paused_saga_raises_no_alarm_and_hides_no_outage(pair, endpoint, client):
    [paused] = opened(pair, "A")
    endpoint.now += timedelta(hours=1)
    [stuck] = opened(pair, "B")
    endpoint.instances.pause(Account, "A")

    endpoint.now = paused.due_at + timedelta(minutes=10)
    assert "has a worker" not in text_of(client, "/")
    pair.sync()
    assert "has a worker" not in text_of(client, "/") + text_of(client, f"/timeouts/{paused.id}")
    assert "Its saga is paused" in text_of(client, f"/timeouts/{paused.id}")
    assert client.get("/api/timeouts?status=overdue").json["items"] == []

    endpoint.run = lambda: None
    endpoint.now = stuck.due_at - timedelta(seconds=1)
    pair.sync(after=0)
    endpoint.now += timedelta(seconds=30)
    pair.syncer.doubt_the_late()
    assert pair.sync(after=3) == 1
    assert "has a worker" in text_of(client, "/")


def test_a_bulk_change_selects_by_name_and_says_what_is_paused(pair, endpoint, store, client):
    first, _ = opened(pair, "A", "B")
    with store.writing() as connection:
        update = tables.timeouts.update().where(tables.timeouts.c.id == first.id)
        connection.execute(update.values(name="own", paused=True))
    endpoint.now += timedelta(seconds=1)

    assert [e["id"] for e in client.get("/api/timeouts?name=own").json["items"]] == [first.id]
    assert 'name="name" value="own"' in client.get("/timeouts?name=own").text
    preview = text_of(client, "/timeouts/bulk?action=trigger&name=own")
    assert "Trigger 1 timeout?" in preview and "1 of them is paused" in preview


@on_sqlite
def test_a_repeating_timeout_says_that_cancelling_ends_the_series(pair, endpoint, client):
    endpoint.run(Opened(id="A", cron="0 9 * * MON"), Opened(id="B"))
    pair.deliver()
    repeating, single = (endpoint.timeouts.list(key=key)[0] for key in "AB")

    assert "repeats 0 9 * * MON in UTC" in text_of(client, "/timeouts")
    assert "the whole series ends" in client.get(f"/timeouts/{repeating.id}").text
    assert "series" not in client.get(f"/timeouts/{single.id}").text
    preview = client.post("/api/timeouts/bulk/preview", json={"action": "cancel"}).json
    assert (preview["count"], preview["repeating"]) == (2, 1)
    assert "1 of them repeats" in text_of(client, "/timeouts/bulk?action=cancel")


@pytest.mark.parametrize(("how", "word"), [("terminate", "terminated"), ("erase", "erased")])
@on_sqlite
def test_a_saga_that_an_operator_ended_is_not_called_completed(pair, endpoint, client, how, word):
    [timeout] = opened(pair, "A")
    getattr(endpoint.instances, how)(Account, "A")
    pair.deliver()

    for path in ("/timeouts/history", f"/timeouts/{timeout.id}"):
        assert {"completed", "terminated", "erased"} & {*text_of(client, path).split()} == {word}


@on_sqlite
def test_a_workflows_timeout_has_its_name(store, client, endpoint_url):
    endpoint = Driven(endpoint_url, report_timeouts=True)
    endpoint.sagas.register(nap)
    endpoint.run(Opened(id="A"))
    Pair(endpoint, store).deliver()
    [timeout] = endpoint.timeouts.list()
    endpoint.close()

    assert "rest" in timeout.name
    assert [each["name"] for each in client.get("/api/timeouts").json["items"]] == [timeout.name]
    assert timeout.name in text_of(client, f"/timeouts/{timeout.id}")


def test_a_sync_fills_in_what_an_earlier_monitor_did_not_keep(pair):
    opened(pair, "A")
    with pair.store.writing() as connection:
        for table in (tables.timeouts, tables.reports):
            connection.execute(table.update().values(trigger_id=None, name=None))

    assert (pair.agrees, pair.sync(), pair.agrees) == (False, 1, True)
    assert len(dump(pair.store)[tables.reports.name]) == 1


def peak_of_sync(pair, count):
    """Give the endpoint that many more timeouts, and return the most bytes that a sync holds."""
    [model] = pair.endpoint.rows("timeouts")[:1]
    with pair.endpoint.engine.begin() as connection:
        copies = [{**model._mapping, "id": new_id()} for _ in range(count)]
        connection.execute(endpoint_tables.timeouts.insert(), copies)
    tracemalloc.start()
    try:
        seconds = 60
        while pair.ask(seconds):
            pair.deliver()
            # The tests' own settings put off the collector.
            gc.collect(0)
            seconds = 3
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@on_sqlite
def test_a_sync_of_five_times_as_many_takes_no_more_memory(pair):
    opened(pair, "A")
    pair.syncer.page_size = 100

    small, large = peak_of_sync(pair, 300), peak_of_sync(pair, 1500)

    assert (large < 1.5 * small, pair.agrees) == (True, True)
