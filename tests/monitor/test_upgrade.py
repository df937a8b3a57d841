"""The released monitor's database."""

import json
import os
import subprocess
import sys

from celery import Celery

from celery_sagas.monitor import Monitor, create_monitor_console
from tests.monitor.reporting import TIMEOUT, feed, requested, rescheduled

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
