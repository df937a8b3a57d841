import os
import socket

import pytest
import requests
from click.testing import CliRunner

from celery_sagas.admin.cli.serving import Site
from celery_sagas.cli import sagas as group
from tests.console.serving import running


def invoke(site, *args, **env):
    return CliRunner().invoke(
        group, ["console", *args], obj=site.sagas, env=env, catch_exceptions=False
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "*", "", "ops.example"])
def test_it_refuses_any_address_but_loopback_without_a_password(idle_site, host, monkeypatch):
    monkeypatch.setattr(Site, "serve", lambda *args: pytest.fail("It went on to listen."))

    result = invoke(idle_site, "--host", host, SAGAS_CONSOLE_PASSWORD=None)

    assert (result.exit_code, "needs authentication" in result.output) == (2, True)


def test_a_blank_password_is_not_taken_for_none(idle_site):
    result = invoke(idle_site, SAGAS_CONSOLE_PASSWORD=" ")

    assert (result.exit_code, "holds no password" in result.output) == (2, True)


def test_a_port_in_use_is_explained(idle_site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = invoke(idle_site, "--port", str(taken.getsockname()[1]))

    assert (result.exit_code, "Choose another --port" in result.output) == (1, True)


def test_it_serves_with_a_password_from_a_file_until_told_to_stop(idle_site, tmp_path):
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    options = ["--port", "0", "--read-only", "--password-file", str(tmp_path / "password")]

    with running(
        idle_site.command("console", *options), {**os.environ, **idle_site.env()}
    ) as served:
        assert served.url.startswith("http://127.0.0.1:")
        assert requests.get(served.url).status_code == 401
        assert "read-only" in requests.get(served.url, auth=("ann", "hunter2")).text
        assert "hunter2" not in served.output()

    assert served.process.returncode == 0
