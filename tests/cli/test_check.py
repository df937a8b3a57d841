import socket
import time
from datetime import datetime, timezone

import pytest
import sqlalchemy as sa
import time_machine

from celery_sagas.store.tables import workers
from tests.operations.billing import InvoiceIssued
from tests.operations.desk import BILLING, DAY, DUE, Desk, open_desk
from tests.operations.renamed import release


def findings(desk, check, code=0):
    return [
        (f["level"], f["message"]) for f in desk.json("check", code=code) if f["check"] == check
    ]


def test_commands_ask_for_migrate_until_it_has_run(deploy, sqlite_url, any_broker_url):
    desk = Desk(deploy(BILLING, sqlite_url, any_broker_url, migrate=False))
    for command in ("check", "status", "list"):
        assert "sagas migrate" in desk.run(command, code=1).output
    desk.run("migrate")
    desk.run("migrate")
    assert {finding["level"] for finding in desk.json("check", "--strict")} == {"ok"}


def test_servers_that_are_down_are_named_without_their_passwords():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # Bound and not listening, so that connections are refused.
        place = f"user:hunter2@127.0.0.1:{ours.getsockname()[1]}"
        url = f"postgresql+psycopg://{place}/billing"
        with open_desk(url, migrate=False, broker_write_url=f"amqp://{place}//") as desk:
            errors = [f for f in desk.json("check", code=1) if f["level"] == "error"]
            status = desk.run("status", code=3)
    assert [error["check"] for error in errors] == ["database", "broker"]
    assert "The database cannot be used" in status.stderr
    assert "hunter2" not in status.output + str(errors)


def test_risky_settings_warn_and_fail_only_when_strict(shared_database):
    risky = {"task_default_delivery_mode": "transient", "sagas_shorten": {"Remind": 5}}
    with open_desk(shared_database, **risky) as desk:
        named = [message.split()[0] for _, message in findings(desk, "settings")]
        assert named == list(risky)
        desk.run("check", "--strict", code=1)


@pytest.mark.parametrize(("seconds", "side"), [(600, "ahead of"), (-600, "behind")])
def test_a_clock_that_is_ten_minutes_out_is_reported(postgresql_url, seconds, side):
    shifted = datetime.fromtimestamp(time.time() + seconds, timezone.utc)
    with open_desk(postgresql_url) as desk, time_machine.travel(shifted):
        ((level, message),) = findings(desk, "clocks")
    assert level == "warning"
    assert "this machine is " in message
    assert f"{side} the database's" in message


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ['aliases=["Invoice"]', 'aliases=["CheckPayment"]', 'aliases=["InvoiceIssued"]']),
        ({"aliases": True}, ["This code knows them all."]),
        ({"aliases": True, "notes_type": int}, ['The state of Invoice "A-1" cannot be read']),
        ({"aliases": True, "note_type": int}, ["no longer fits CheckPayment"]),
    ],
)
def test_what_a_release_would_strand_is_named(desk, shared_database, changes, expected):
    desk.issue()
    desk.sagas.send(InvoiceIssued(number="A-2", due=DUE))
    same_endpoint = {"sagas_endpoint": desk.site.endpoint}
    with open_desk(shared_database, "tests.operations.renamed", **same_endpoint) as after:
        after.sagas.register(release(**changes))
        found = findings(after, "stored types", code=0 if changes == {"aliases": True} else 1)
    assert all(part in message for part, (_, message) in zip(expected, found, strict=True))


def test_stored_fields_that_the_code_does_not_declare_are_a_warning(desk, shared_database):
    desk.issue()
    same_endpoint = {"sagas_endpoint": desk.site.endpoint}
    with open_desk(shared_database, "tests.operations.renamed", **same_endpoint) as after:
        after.sagas.register(release(aliases=True, has_notes=False))
        ((level, message),) = findings(after, "stored types")
        after.run("check", "--strict", code=1)
    assert level == "warning"
    assert 'Invoice has fields that Bill does not declare: "notes".' in message


@pytest.mark.parametrize("work", ["messages", "sagas", "tasks"])
def test_work_under_an_endpoint_that_no_worker_serves_is_named(database_url, work):
    with open_desk(database_url) as old, open_desk(database_url) as new:
        assert findings(new, "endpoints") == []
        if work == "messages":
            old.sagas.send(InvoiceIssued(number="A-1", due=DUE))
        elif work == "sagas":
            old.issue()
        else:
            old.sagas.schedule(old.site.app.signature("mail"), at=DUE)

        [(level, message)] = findings(new, "endpoints")
        assert level == "warning"
        assert f'"{old.site.endpoint}" has unfinished {work}' in message
        assert message in new.json("status")["notes"]
        assert findings(old, "endpoints") == []

        runtime = old.sagas._parts.runtime
        with runtime.transaction() as store:
            alive = {"name": "w1", "serves": True, "seen_at": store.now(), "alive_until": DUE}
            store.sql.execute(sa.insert(workers).values(endpoint=old.site.endpoint, **alive))
        assert findings(new, "endpoints") == []
        new.set_clock(DUE + DAY)
        assert message in new.json("status")["notes"]


def test_an_endpoint_whose_work_is_finished_is_not_named(sqlite_url):
    with open_desk(sqlite_url) as old, open_desk(sqlite_url) as new:
        old.issue()
        old.run("terminate", "Invoice", "A-1", "--yes")
        old.work()

        assert findings(new, "endpoints") == []
