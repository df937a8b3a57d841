"""What the real Flower shows of sagas."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

from chaos.server import HOST, free_port
from tests.contrib.test_task_events import WATCHED
from tests.contrib.watched_app import Pay
from tests.stacks.prometheus_cases import get_json
from tests.support.site import APP, ROOT


@contextmanager
def flower(site):
    port = free_port()
    command = [sys.executable, "-m", "celery", "-A", APP, "flower"]
    env = {**os.environ, **site.env(), "FLOWER_UNAUTHENTICATED_API": "true"}
    with subprocess.Popen(
        [*command, f"--address={HOST}", f"--port={port}"], cwd=ROOT, env=env
    ) as p:
        try:
            yield f"http://{HOST}:{port}"
        finally:
            p.kill()


def test_flower_shows_failed_and_handled_messages(deploy, sqlite_url, broker_url):
    site = deploy(
        "tests.contrib.watched_app", sqlite_url, broker_url, sagas_task_events="all", **WATCHED
    )
    worker = site.worker(concurrency=1)
    with flower(site) as url:

        def tasks(query=""):
            with suppress(OSError):
                return list(get_json(f"{url}/api/tasks?{query}").values())

        def page(path):
            return build_opener(ProxyHandler({})).open(url + path, timeout=30).read().decode()

        worker.wait_for_log("enabled by remote")
        site.sagas.send(Pay(order="fine"))
        message_id = site.sagas.send(Pay(order="<b>doomed", fails=99))
        [failed] = site.wait_until(lambda: tasks("state=FAILURE"))
        [handled] = site.wait_until(lambda: tasks("state=SUCCESS"))

        assert failed["name"] == handled["name"] == f"{site.endpoint}.Pay"
        assert handled["result"] == "started"
        assert tasks(f"search={message_id}") == [failed]
        shown = page(f"/task/{failed['uuid']}")
        assert "in charge_card" in shown and "&lt;b&gt;doomed" in shown and "<b>doomed" not in shown
        assert f'task="{site.endpoint}.Pay",type="task-failed"' in page("/metrics")
