"""Running a program that has process-wide settings, such as Django's."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from tests.support import wait_until

ROOT = Path(__file__).parents[2]


def python(*arguments, env=None, cwd=ROOT, code=0):
    """What the program printed, once it has ended with that exit code."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=170,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


@contextmanager
def web_server(*arguments, env, cwd=ROOT):
    """Run Python with `{port}` filled in. Yields `request(path, form=None)` -> (status, JSON)."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def request(path, form=None):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            connection.request(
                "GET" if form is None else "POST", path, urlencode(form or {}), headers
            )
            response = connection.getresponse()
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.load(response) if is_json else None

    request.url = f"http://127.0.0.1:{port}"

    def listening():
        if server.poll() is not None:
            raise RuntimeError("The web server has ended.")
        with suppress(ConnectionError):
            return request("/")

    command = [sys.executable, *(each.format(port=port) for each in arguments)]
    with subprocess.Popen(command, cwd=cwd, env={**os.environ, **env}) as server:
        try:
            wait_until(listening, "the web server to listen", timeout=120)
            yield request
        finally:
            server.kill()
