import json
import os
import subprocess
import sys

from flask import Flask, abort, redirect, request, session

from celery_sagas.console import create_console, mount_in_flask
from tests.console.helpers import issue, submit
from tests.support.site import ROOT


def last_actor(client, timeout):
    return client.get(f"/api/timeouts/{timeout.id}").json["history"][-1]["actor"]


def test_in_a_flask_site_the_sites_login_decides_and_names_the_operator(site, client):
    def operator():
        user = session.get("user") or abort(redirect("/login"))
        return user if user == "ann" else None

    host = Flask(__name__)
    host.secret_key = "test"
    host.before_request(lambda: request.form.get("read by the site first"))
    mount_in_flask(host, create_console(site.sagas), operator=operator, prefix="/ops/sagas/")
    visitor, timeout = host.test_client(), issue(site)
    url = f"/ops/sagas/timeouts/{timeout.id}"

    def log_in(name):
        with visitor.session_transaction() as cookie:
            cookie["user"] = name

    assert visitor.get(url).location == "/login"
    log_in("bob")
    assert visitor.get(url).status_code == 403
    log_in("ann")
    assert 'href="/ops/sagas/static/console.css"' in visitor.get(url).text
    assert visitor.post(url, data={"action": "cancel"}).status_code == 403
    moved = submit(visitor, url, "/ops/sagas/timeouts", action="reschedule", by="1d")
    assert moved.location == f"{url}?done=reschedule"
    cancelled = visitor.post(
        f"/ops/sagas/api/timeouts/{timeout.id}/cancel", json={"expected_version": 2}
    )
    assert (cancelled.status_code, last_actor(client, timeout)) == (204, "ann")


def test_in_a_django_site_only_superusers_get_in(site, client):
    timeout = issue(site)
    url = f"/ops/sagas/timeouts/{timeout.id}"

    command = [sys.executable, "-m", "tests.console.django_site", timeout.id]
    seen = json.loads(subprocess.check_output(command, env={**os.environ, **site.env()}, cwd=ROOT))

    assert f'action="{url}"' in seen.pop("page")
    assert seen == {
        "anonymous": f"/accounts/login/?next={url}",
        "staff": 403,
        "stylesheet": "text/css; charset=utf-8",
        "no token": 403,
        "change": f"{url}?done=reschedule",
    }
    assert last_actor(client, timeout) == "ann"
