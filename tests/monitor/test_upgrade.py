"""The released monitor's database, and that monitor beside this one."""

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
    print("stored", flush=True)
"""


def test_new_pages_open_what_the_release_stored_and_goes_on_storing(released_tree, database_url):
    monitor = Monitor(Celery(broker="memory://", set_as_current=False), database_url)
    client = create_monitor_console(monitor).test_client()
    with subprocess.Popen(
        [sys.executable, "-c", RELEASED_MONITOR, database_url],
        cwd=released_tree,
        env={**os.environ, "PYTHONPATH": str(released_tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as released:

        def feed_released(headers, body):
            print(json.dumps([headers, body.decode()]), file=released.stdin, flush=True)
            assert released.stdout.readline() == "stored\n"

        feed_released(*requested())
        assert client.get(f"/api/timeouts/{TIMEOUT}").json["timeout"]["version"] == 1
        headers, body = rescheduled(2)
        signed = {**headers, "celery_sagas.actor": "ann"}, body
        feed(monitor.store, requested(), signed)
        feed_released(*signed)
        feed_released(*rescheduled(3))

    history = client.get(f"/api/timeouts/{TIMEOUT}").json["history"]
    monitor.stop()
    assert [(each["version"], each["actor"]) for each in history] == [
        (1, None),
        (2, "ann"),
        (3, None),
    ]
