"""What each release stored, rows and queued messages, opens and runs to its end."""

import json
import runpy
from datetime import datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from celery_sagas.store.columns import JsonObject, UtcTime
from celery_sagas.store.tables import VERSION_TABLE
from tests.release import stored_features
from tests.release.stored_app import YEAR, Begin, Case

HERE = Path(__file__).parent
FIRST_MIGRATION = HERE.parents[1] / "alembic" / "versions" / "0001_create_tables.py"
LOGS = {
    "waiting": ["due"],
    "staged": ["due"],
    "failed": ["due"],
    "moved": ["moved"],
    "cancelled": [],
    "calls": ["calls"],
    "answered": ["answered"],
    "refused": ["failure"],
    "parked": ["parked"],
    "asks": ["answer"],
    "early": ["held"],
    "aborts": None,
    "completed": None,
    "notes": [
        "delayed",
        "envelope",
        "failed",
        "outgoing",
        "ready",
        "retrying",
        "scheduled",
        "undone",
    ],
}


def revived(value):
    if set(value) == {"bytes"}:
        return value["bytes"].encode("latin-1")
    return datetime.fromisoformat(value["time"]) if set(value) == {"time"} else value


def restore_rows(url, rows):
    """Into the tables as the first release made them."""
    tables = runpy.run_path(str(FIRST_MIGRATION))["metadata"]
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        tables.create_all(connection)
        connection.exec_driver_sql(f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32))")
        connection.exec_driver_sql(f"INSERT INTO {VERSION_TABLE} VALUES ('0001')")
        for name, values in rows.items():
            connection.execute(sa.insert(tables.tables[name]), values)
            if engine.name == "postgresql" and "seq" in values[0]:
                connection.exec_driver_sql(f"SELECT setval('{name}_seq_seq', 10000)")


def table_for(connection, name):
    """The table as it stands, with our own types for its times, names and dicts."""
    dicts = ("meta", "headers", "details", *(["value"] if name.endswith("registers") else []))
    columns = []
    for each in sa.inspect(connection).get_columns(name):
        kind = UtcTime if isinstance(each["type"], sa.DateTime) else each["type"]
        columns.append(sa.column(each["name"], JsonObject if each["name"] in dicts else kind))
    return sa.table(name, *columns)


def restore_queues(app, queued):
    with app.producer_or_acquire() as producer:
        for message in queued:
            queue = app.amqp.queues.new_missing(message.pop("queue"))
            producer.publish(exchange="", routing_key=queue.name, declare=[queue], **message)


@pytest.mark.timeout(300)
def test_what_the_first_release_stored_runs_to_its_end(deploy, database_url, any_broker_url):
    site = deploy(
        "tests.release.stored_app",
        database_url,
        any_broker_url,
        migrate=False,
        sagas_retention=100 * YEAR,
    )
    text = (HERE / "stored" / "0001.json").read_text(encoding="utf-8")
    stored = json.loads(text.replace("stored_endpoint", site.endpoint), object_hook=revived)
    restore_rows(database_url, stored["rows"])
    restore_queues(site.app, stored["queued"])
    sagas = site.sagas
    sagas.migrate()

    [waiting] = sagas.timeouts.list(key="waiting")
    assert [each.actor for each in sagas.timeouts.history(waiting.id)] == [None, "ops"]
    assert sagas.failed.get("garbage").body == b"\xff\x00"
    sagas.failed.discard("garbage")
    for entry in sagas.failed.list():
        sagas.failed.retry(entry)
    sagas.send(Begin(name="completed"), message_id="begin-completed")
    sagas.send(Begin(name="early"))
    site.worker(pool="solo")

    def finished():
        states = {name: sagas.state(Case, name) for name in LOGS}
        assert {name: state and sorted(state.log) for name, state in states.items()} == LOGS
        for table in (
            "messages",
            "timeouts",
            "tasks WHERE state NOT IN ('done', 'failed')",
            "waits",
        ):
            assert not site.sql(f"SELECT endpoint FROM celery_sagas_{table}"), table
        return True

    site.wait_until(finished, "every stored row and queued message to be handled")
    starts = "SELECT seq FROM celery_sagas_history WHERE message_id = 'begin-completed'"
    assert len(site.sql(starts + " AND event = 'started'")) == 1


def test_format_2_opens_and_runs_to_its_end(database_url):
    stored = json.loads((HERE / "stored" / "0003.json").read_text(), object_hook=revived)
    config = Config()
    config.set_main_option("script_location", str(FIRST_MIGRATION.parents[1]))
    with sa.create_engine(database_url, poolclass=sa.NullPool).begin() as connection:
        config.attributes.update(connection=connection, version_table=VERSION_TABLE)
        command.upgrade(config, "0003")
        for name, values in stored["rows"].items():
            connection.execute(sa.insert(table_for(connection, name)), values)
            if connection.dialect.name == "postgresql" and "seq" in values[0]:
                connection.exec_driver_sql(f"SELECT setval('{name}_seq_seq', 10000)")
    with stored_features.harness(database_url, stored["now"]) as harness:
        stored_features.finish(harness)
