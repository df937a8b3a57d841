import os
import sys

import requests

from tests.console.serving import running
from tests.support import wait_until


def test_the_demo_keeps_running_with_something_on_every_page():
    command = [sys.executable, "-m", "celery_sagas.demo", "--console", "--port", "0"]

    with running(command, os.environ) as served, requests.Session() as script:
        assert script.get(f"{served.url}/api/status").status_code == 401
        script.auth = ("ann", served.secret)

        def get(path):
            return script.get(f"{served.url}/api/{path}").json()

        status = get("status")
        assert (status["pending_timeouts"] > 100, status["held"], status["failed"]) == (True, 1, 2)
        assert get("sagas?key=C-1&status=completed")["items"]
        [timeout] = get("timeouts?key=INV-1020")["items"]
        script.post(f"{served.url}/api/timeouts/{timeout['id']}/trigger", json={})
        wait_until(lambda: get("sagas?key=INV-1020&status=completed")["items"], "the worker")

    assert served.process.returncode == 0
