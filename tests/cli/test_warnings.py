import pytest

from celery_sagas import ChangeRejected
from celery_sagas.admin.cli import options
from celery_sagas.operations import bulk
from celery_sagas.operations.times import Shift
from celery_sagas.timeouts.bulk import BulkChange
from tests.console.shipping import Delivered, Packed, Scanned, Weighed
from tests.operations.desk import ALL, DAY, DUE, open_desk


@pytest.fixture
def desk(shared_database):
    with open_desk(shared_database, "tests.console.shipping") as desk:
        desk.handle(Packed(parcel="P-1", due=DUE))
        yield desk


@pytest.fixture
def person(monkeypatch):
    """Call it to put someone at the terminal, or to take them away."""
    return lambda there: monkeypatch.setattr(options, "at_terminal", lambda: there)


def test_a_person_is_asked_about_a_time_in_the_past_and_a_script_is_told(desk, person):
    [timeout] = desk.sagas.timeouts.list()
    move = ("timeouts", "reschedule", timeout.id, "--by", "-50000d")
    person(True)
    assert "is in the past" in desk.run(*move, input="n\n", code=1).stderr
    assert desk.sagas.timeouts.list() == [timeout]
    person(False)
    assert "is in the past" in desk.run(*move).stderr
    assert desk.sagas.timeouts.get(timeout.id).version == 2


def test_a_retry_that_an_ended_saga_would_drop_needs_force(desk):
    desk.handle(Weighed(parcel="P-1", grams=-1), Delivered(parcel="P-1"))
    [entry] = desk.sagas.failed.list()

    assert "P-1 has ended" in desk.run("failed", "retry", entry.id, "--yes", code=1).stderr
    with pytest.raises(ChangeRejected, match="SagaEnded: Parcel P-1 has ended"):
        desk.sagas.failed.retry(entry)
    assert desk.sagas.failed.list() == [entry]

    desk.run("failed", "retry", entry.id, "--force")
    assert desk.sagas.failed.list() == []


def test_it_is_the_corrected_body_that_says_whether_a_retry_is_dropped(desk):
    desk.handle(Packed(parcel="P-2", due=DUE), Weighed(parcel="P-2", grams=-1))
    desk.handle(Delivered(parcel="P-1"))
    [entry] = desk.sagas.failed.list()

    with pytest.raises(ChangeRejected, match="P-1 has ended"):
        desk.sagas.failed.retry(entry, body=Weighed(parcel="P-1", grams=5))


def test_a_bulk_retry_skips_what_an_ended_saga_would_drop(desk):
    desk.handle(Weighed(parcel="P-1", grams=-1), Delivered(parcel="P-1"))
    [entry] = desk.sagas.failed.list()
    desk.handle(Packed(parcel="P-2", due=DUE), Weighed(parcel="P-2", grams=-1))

    output = desk.run("failed", "retry", "--all", "--yes").output

    assert desk.sagas.failed.list() == [entry]
    assert "1 of them will be skipped" in output
    assert "Its saga has ended" in output


def test_expired_early_messages_are_found_by_key_and_settled_one_share_at_a_time(desk):
    desk.handle(Scanned(parcel="P-8"), Scanned(parcel="P-9"))
    [held] = desk.json("show", "Cover", "P-9")["messages"]
    assert (held["awaits"], held["until"] > held["stored_at"]) == (["Insured"], True)
    desk.set_clock(DUE - DAY)
    desk.work()

    shares = {each["saga_type"]: each for each in desk.json("failed", "list", "--key", "P-9")}
    assert [saga["status"] for saga in desk.json("list", "--key", "P-9")] == ["unstarted"] * 2
    desk.run("failed", "discard", held["id"], "--entry", str(shares["Cover"]["entry"]))
    assert desk.json("failed", "list", "--key", "P-9") == [shares["Parcel"]]

    other = desk.json("failed", "list", "--key", "P-8")[0]["id"]
    assert "All 2 entries" in desk.run("failed", "discard", other).stderr
    assert desk.json("failed", "list") == [shares["Parcel"]]


def test_a_preview_names_each_kind_of_failure_and_kind_picks_one(desk):
    desk.handle(*(Weighed(parcel="P-1", grams=-grams) for grams in range(7)))
    kinds = desk.json("failed", "kinds", "--error", "scales")
    assert [kind["count"] for kind in kinds] == [6, 1]

    preview = desk.run("failed", "discard", "--error", "scales", "--dry-run").stdout
    assert "The depot is closed" in preview
    desk.run("failed", "discard", "--kind", kinds[0]["id"], "--yes")

    assert desk.json("failed", "kinds") == kinds[1:]


def test_a_bulk_change_that_was_cut_short_is_listed_and_resumed_or_stopped(desk, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 1)
    desk.handle(Packed(parcel="P-2", due=DUE))

    def cut_short(days):
        change = BulkChange("reschedule", by=Shift(days * DAY))
        order = desk.ops.timeouts.order(ALL, change, desk.ops.now())
        return desk.ops.bulk.work(desk.ops.bulk.start(order).id, 0).id

    first = cut_short(1)
    assert "reschedule 2 timeouts by 1d  unfinished  1" in desk.run("bulk", "list").stdout
    assert "Changed 2 of 2 timeouts" in desk.run("bulk", "resume", first).stdout
    second = cut_short(2)
    desk.run("bulk", "stop", second)
    assert "It was stopped" in desk.run("bulk", "resume", second, code=1).stderr
    assert [each.due_at for each in desk.sagas.timeouts.list()] == [DUE + DAY, DUE + 3 * DAY]


def test_a_bulk_preview_gives_the_new_times_and_the_whole_distance(desk):
    move = ("timeouts", "reschedule", "--all", "--by", "1d 2h 30m", "--tz", "Asia/Calcutta")
    preview = desk.run(*move, "--dry-run").stdout
    assert "2131-03-05 18:00:00+05:30" in preview
    assert preview.endswith("Would move 1 timeout by 1d 2h 30m.\n")


def test_send_points_out_a_nested_field_that_it_drops(desk):
    sent = desk.run("send", "Chase", '{"to": {"street": "Mill Lane", "flor": 2}}', "--to", "depot")
    assert "no such field: to.flor" in sent.stderr
