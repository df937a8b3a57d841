"""The databases of released monitors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from celery import Celery

from celery_sagas.admin.monitor import tables
from celery_sagas.monitor import Monitor, create_monitor_console
from tests.monitor.reporting import TIMEOUT, dump, feed, requested, rescheduled

RELEASED_MONITOR = """
import json, sys
from celery_sagas.monitor.ingestion import ingest
from celery_sagas.monitor.store import MonitorStore

store = MonitorStore(sys.argv[1])
for line in sys.stdin:
    headers, body = json.loads(line)
    store.migrate()
    with store.writing() as connection:
        ingest(connection, store.now(), [(headers, body.encode())])
"""


def test_the_pages_open_what_the_release_of_format_1_stored(released_tree, database_url):
    reports = [requested(), rescheduled(2)]
    subprocess.run(
        [sys.executable, "-c", RELEASED_MONITOR, database_url],
        cwd=released_tree,
        env={**os.environ, "PYTHONPATH": str(released_tree)},
        input="".join(json.dumps([headers, body.decode()]) + "\n" for headers, body in reports),
        text=True,
        check=True,
    )
    monitor = Monitor(Celery(broker="memory://", set_as_current=False), database_url)
    client = create_monitor_console(monitor, auth=False).test_client()
    assert client.get(f"/api/timeouts/{TIMEOUT}").json["timeout"]["version"] == 2
    headers, body = rescheduled(3)
    feed(monitor.store, reports[0], ({**headers, "celery_sagas.actor": "ann"}, body))

    history = client.get(f"/api/timeouts/{TIMEOUT}").json["history"]
    monitor.stop()
    assert [(each["version"], each["actor"]) for each in history] == [
        (1, None),
        (2, None),
        (3, "ann"),
    ]


def test_the_tables_of_revision_0002_are_upgraded_with_their_rows(store, new_database):
    feed(store, requested())
    url = new_database(store.database.engine.dialect.name.replace("mariadb", "mysql"))
    monitor, config = Monitor(Celery(broker="memory://", set_as_current=False), url), Config()
    config.set_main_option("script_location", str(Path(tables.__file__).with_name("migrations")))
    with monitor.store.database.begin() as connection:
        config.attributes.update(connection=connection, version_table=tables.VERSION_TABLE)
        command.upgrade(config, "0002")
        for table in (tables.reports, tables.timeouts):
            names = [each["name"] for each in sa.inspect(connection).get_columns(table.name)]
            old = sa.table(table.name, *(sa.column(name, table.c[name].type) for name in names))
            [row] = dump(store, table)[table.name]
            connection.execute(old.insert().values({name: row[name] for name in names}))

    monitor.store.migrate()
    upgraded = dump(monitor.store)
    feed(monitor.store, requested(TriggerId="a copy"), rescheduled(2))

    client = create_monitor_console(monitor, auth=False).test_client()
    detail = client.get(f"/api/timeouts/{TIMEOUT}").json
    monitor.stop()
    assert upgraded == dump(store)
    assert [each["version"] for each in detail["history"]] == [1, 2]
    assert (detail["timeout"]["version"], detail["timeout"]["paused"]) == (2, False)
