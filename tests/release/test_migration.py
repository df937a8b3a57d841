"""The migration to format 3 loses nothing, however it is run and wherever it is cut short."""

import json
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from datetime import datetime, timezone

import pytest
import sqlalchemy as sa

from celery_sagas.store import schema
from celery_sagas.store.database import Database
from celery_sagas.store.format_3 import events, steps
from celery_sagas.store.tables import metadata
from tests.contrib.depot import environment
from tests.contrib.processes import python
from tests.release import logged, restoring, stored_features
from tests.support.servers import fresh_database

FORMATS = {"0001": restoring.restore_format_1, "0003": restoring.restore_format_2}
# The process dies just after the last of each series of statements. On MySQL, the next run begins
# with whatever that one had committed.
KILLS = [
    ["RENAME COLUMN announced"],
    ["INSERT INTO celery_sagas_tasks"],
    ["DROP TABLE celery_sagas_jobs"],
    ["INSERT INTO celery_sagas_events"] * 2,
    ["DROP TABLE celery_sagas_history"],
    ["INSERT INTO celery_sagas_receipts"],
    ["DROP TABLE celery_sagas_seen"],
    ["DROP COLUMN meta"],
]
BEGAN = datetime.now(timezone.utc)


def restore(url, revision):
    stored = restoring.read(revision)
    FORMATS[revision](url, stored["rows"])
    return stored


def migrate(url):
    database = Database(url)
    try:
        schema.migrate(database)
        schema.check(database)
    finally:
        database.close()


def migrate_until(url, statements):
    def after(connection, cursor, statement, *_):
        if statements[0] in statement:
            del statements[0]
        if not statements:
            os.kill(os.getpid(), signal.SIGKILL)

    sa.event.listen(sa.Engine, "after_cursor_execute", after)
    migrate(url)


def contents(url):
    """Every row in order, without serial numbers, or the times at which it was migrated."""

    def plain(row):
        is_recent = {k for k, v in row.items() if isinstance(v, datetime) and v >= BEGAN}
        return {
            k: v for k, v in row.items() if k not in {"seq", *is_recent & {"since", "published_at"}}
        }

    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        ours = {e for e in sa.inspect(connection).get_table_names() if "celery_sagas_" in e}
        assert ours == {*metadata.tables, schema.VERSION_TABLE}
        return {
            name: list(
                map(
                    plain,
                    connection.execute(table.select().order_by(*table.primary_key)).mappings(),
                )
            )
            for name, table in metadata.tables.items()
        }


@pytest.fixture(scope="module", params=FORMATS)
def revision(request):
    return request.param


@pytest.fixture(scope="module")
def uninterrupted(revision, tmp_path_factory):
    with fresh_database("sqlite", tmp_path_factory.mktemp("whole")) as url:
        restore(url, revision), migrate(url)
        return contents(url)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(steps, "_PAGE", 4)


@pytest.mark.timeout(400)
@pytest.mark.usefixtures("small_pages")
def test_a_migration_that_is_killed_again_and_again_ends_as_one_that_was_not(
    database_url, revision, uninterrupted
):
    stored = restore(database_url, revision)
    for statements in KILLS:
        process = multiprocessing.get_context("fork").Process(
            target=migrate_until, args=(database_url, statements)
        )
        process.start(), process.join()
        assert process.exitcode == -signal.SIGKILL, statements
    migrate(database_url)

    assert contents(database_url) == uninterrupted
    if revision == "0003":
        with stored_features.harness(database_url, now=stored["now"]) as harness:
            stored_features.finish(harness)


def test_a_call_that_was_given_up_keeps_that_status_under_its_new_name(database_url):
    rows = restoring.read("0003")["rows"]
    call = rows["celery_sagas_calls"][0]
    call["status"] = "silent"
    restoring.restore_format_2(database_url, rows), migrate(database_url)
    statuses = {row["id"]: row["status"] for row in contents(database_url)["celery_sagas_calls"]}
    assert (statuses.pop(call["id"]), set(statuses.values())) == ("given_up", {"running"})


def test_djangos_migration_gives_the_same_rows(database_url, revision, uninterrupted):
    restore(database_url, revision)
    python("-m", "django", "migrate", "--skip-checks", env=environment(database_url))
    assert contents(database_url) == uninterrupted


@pytest.mark.usefixtures("small_pages")
def test_progress_through_a_large_table_is_logged(sqlite_url, caplog):
    restore(sqlite_url, "0003")
    with caplog.at_level(logging.WARNING, "celery_sagas.migrate"):
        migrate(sqlite_url)
    assert re.findall(r"celery_sagas_history: (\d+) rows", caplog.text) == ["40", "80"]


def test_nothing_is_dropped_if_the_copy_lacks_a_row(database_url, monkeypatch):
    stored, whole = restore(database_url, "0003"), events._from_journal
    with monkeypatch.context() as patch:
        patch.setattr(events, "_from_journal", lambda: (e for e in whole() if e["event"] != "held"))
        with pytest.raises(RuntimeError, match="Nothing was dropped"):
            migrate(database_url)
    migrate(database_url)
    entries = [row for row in contents(database_url)["celery_sagas_events"] if row["in_journal"]]
    assert [e["event"] for e in entries] == [
        e["event"] for e in stored["rows"]["celery_sagas_journal"]
    ]


def test_the_history_of_format_1_becomes_the_beginning_of_each_journal(sqlite_url):
    restore(sqlite_url, "0001"), migrate(sqlite_url)
    told = {}
    for row in contents(sqlite_url)["celery_sagas_events"]:
        assert row["in_journal"]
        told.setdefault(row["key"], []).append(row["event"])
    assert told["waiting"] == ["started", "requested", "rescheduled"]
    assert (told["aborts"], told["completed"]) == (
        ["started", "aborting"],
        ["started", "completed"],
    )


@pytest.mark.usefixtures("small_pages")
def test_the_release_is_shut_out_and_what_it_logged_reads_the_same(format_2_tree, database_url):
    command = [sys.executable, "-m", "tests.release.logged", database_url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=format_2_tree, env=os.environ | {"PYTHONPATH": str(format_2_tree)}, **pipes
    ) as old:
        before = json.loads(old.stdout.readline())
        migrate(database_url)
        migrated = contents(database_url)
        errors = json.loads(old.communicate("The tables have changed.\n")[0])

    assert errors == dict.fromkeys(errors, "DBAPIError") and len(errors) == 9
    assert contents(database_url) == migrated
    with logged.harness(database_url) as h:
        assert logged.told(h, before["histories"]) == before
    # Each step, firing and change is there once.
    shared = sum(each[0] in logged.IN_BOTH for each in before["journals"]["moved"])
    rows = sum(map(len, [*before["journals"].values(), *before["histories"].values()]))
    assert len(migrated["celery_sagas_events"]) == rows - shared and shared == 4
