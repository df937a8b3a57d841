import getpass
from datetime import datetime, timezone

import pytest

from tests.operations.billing import Invoice
from tests.operations.desk import DAY, DUE, open_desk


def test_a_list_is_a_table_for_people_and_an_array_for_scripts(desk):
    assert (desk.run("timeouts", "list").stdout, desk.json("timeouts", "list")) == (
        "No timeouts.\n",
        [],
    )
    timeout = desk.issue("請求-1")
    desk.set_clock(DUE - 3 * DAY)
    assert desk.run("timeouts", "list", "--tz", "Asia/Tokyo").stdout.splitlines() == [
        f"{'ID':36}  SAGA     KEY     TYPE          NAME   {'DUE':33}  VERSION",
        f"{timeout.id}  Invoice  請求-1  CheckPayment  check  2131-03-04 19:00:00+09:00 (in 3d)  1",
    ]
    assert desk.json("timeouts", "list") == [
        {
            **vars(timeout),
            "due_at": "2131-03-04T10:00:00+00:00",
            "message": {"note": ""},
            "payload": '{"note":""}',
        }
    ]


def test_a_table_says_when_it_is_cut_short_and_json_is_whole(desk):
    desk.issue(reminders=600)
    table = desk.run("timeouts", "list")
    assert len(table.stdout.splitlines()) == 51
    assert "There are more" in table.stderr
    assert len(desk.json("timeouts", "list")) == 601
    assert len(desk.json("timeouts", "list", "--limit", "3")) == 3


def test_a_key_cannot_steer_the_terminal(desk):
    desk.issue("\x1b]0;x\x07\nA\u202e")
    assert r"\x1b]0;x\x07\nA\u202e" in desk.run("timeouts", "list").stdout


def test_a_misspelt_saga_is_pointed_out(desk):
    assert 'Did you mean "Invoice"' in desk.run("timeouts", "list", "--saga", "Invioce").stderr


@pytest.mark.parametrize(
    "change",
    [
        ("--by", "-1d"),
        ("--at", "2131-03-03T10:00Z"),
        ("--at", "2131-03-03 11:00 +01:00"),
        ("--at", "2131-03-03 05:00", "--tz", "America/New_York"),
    ],
)
def test_one_timeout_is_moved_without_a_question(desk, change):
    id = desk.issue().id
    desk.run("timeouts", "reschedule", id.upper(), *change, "--reason", "asked by phone")
    shown = desk.json("timeouts", "show", id)
    assert (shown["due_at"], shown["version"]) == ("2131-03-03T10:00:00+00:00", 2)
    assert shown["history"][1]["actor"].startswith(getpass.getuser() + "@")
    assert "asked by phone" in desk.run("timeouts", "show", id).stdout


def test_a_payload_comes_from_a_file_and_reaches_the_handler(desk, tmp_path):
    id = desk.issue().id
    (tmp_path / "note.json").write_text('{"note": "café"}\r\n', encoding="utf-8-sig")
    desk.run("timeouts", "reschedule", id, "--payload", f"@{tmp_path / 'note.json'}")
    desk.run("timeouts", "trigger", id, "--expected-version", "2")
    desk.work()
    assert desk.sagas.state(Invoice, "A-1").notes == ["café"]


def test_a_refused_change_says_why_and_exits_with_its_code(desk):
    timeout = desk.issue()
    move = ("reschedule", timeout.id)
    for args, code, advice in [
        ((*move, "--at", "03/04/2131"), 2, "ambiguous"),
        ((*move, "--at", "2131-03-04 10:00"), 2, "--tz"),
        ((*move, "--at", "2031-10-26 02:30", "--tz", "Europe/Berlin"), 2, "happens twice"),
        ((*move, "--at", "2031-03-30 02:30", "--tz", "Europe/Berlin"), 2, "does not exist"),
        ((*move, "--by", "3"), 2, "not a duration"),
        ((*move, "--payload", "@nowhere.json"), 2, "Cannot read nowhere.json"),
        ((*move, "--by", "1d", "--dry-run"), 2, "Drop the ID"),
        ((*move, "--by", "1d", "--expected-version", "7"), 1, "VersionMismatch"),
        (("cancel", "0" * 36), 1, "TimeoutNotFound"),
        (("cancel", "", "--yes"), 1, "TimeoutNotFound"),
        (("cancel", "--yes"), 2, "Give an ID, a filter, or --all"),
        (("cancel", "--all", "--expected-version", "1"), 2, "Give its ID"),
        (("show", "nothing"), 1, "No timeout has the id"),
    ]:
        assert advice in desk.run("timeouts", *args, code=code).stderr, args
    assert desk.sagas.timeouts.list() == [timeout]


def test_many_are_changed_only_after_a_preview_and_a_yes(desk):
    desk.issue(reminders=7)
    cancel = ("timeouts", "cancel", "--type", "Remind")
    assert desk.run(*cancel, "--dry-run").stdout.endswith(
        "... and 2 more\nWould cancel 7 timeouts.\n"
    )
    desk.run(*cancel, input="n\n", code=1)
    desk.run(*cancel, input="", code=1)
    assert "No timeouts to cancel" in desk.run("timeouts", "cancel", "--key", "", "--yes").stdout
    assert len(desk.sagas.timeouts.list()) == 8
    assert desk.run(*cancel, input="y\n").stdout.endswith("Cancelled 7 timeouts.\n")
    assert [timeout.type for timeout in desk.sagas.timeouts.list()] == ["CheckPayment"]


@pytest.mark.parametrize(
    ("kind", "query"),
    [
        ("postgresql", "?options=-c%20timezone%3DAmerica/New_York"),
        ("mysql", "?init_command=SET%20time_zone%3D%27-05%3A00%27"),
    ],
)
def test_instants_are_utc_on_a_connection_in_another_zone(new_database, kind, query):
    with open_desk(new_database(kind) + query) as desk:
        id = desk.issue().id
        local = ("--tz", "America/New_York")
        desk.run("timeouts", "reschedule", id, "--at", "2131-03-10 12:00", *local)
        moved = desk.run("timeouts", "reschedule", id, "--by", "24h", *local)
        assert "2131-03-11 13:00:00-04:00" in moved.stdout
        assert desk.json("timeouts", "show", id)["due_at"] == "2131-03-11T17:00:00+00:00"
        assert abs(desk.ops.now() - datetime.now(timezone.utc)) < DAY / 48
