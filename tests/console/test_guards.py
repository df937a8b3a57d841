import logging
import re

import pytest

from celery_sagas.admin.console.web.guards import MAX_BODY_BYTES
from celery_sagas.admin.operations import Operations
from celery_sagas.console import create_console
from celery_sagas.operations.passwords import masked
from tests.console.helpers import submit
from tests.console.serving import dead_address
from tests.support.site import deployed

# A request that gets past the guards finds no such timeout.
LET_IN = 409
ID = "00000000-0000-4000-8000-000000000000"
FORM, API = f"/timeouts/{ID}", f"/api/timeouts/{ID}/cancel"


@pytest.fixture
def console(idle_site):
    def client(**options):
        return create_console(idle_site.sagas, auth="password" in options, **options).test_client()

    return client


def paths(client, method):
    rules = [rule for rule in client.application.url_map.iter_rules() if method in rule.methods]
    assert len(rules) > 10
    return [re.sub("<.*>", ID, rule.rule) for rule in rules]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8765", 200),
        ("127.0.0.1:8765", 200),
        ("[::1]:8765", 200),
        ("OPS.example:443", 200),
        ("other.example", 400),
        ("localhost.other.example", 400),
        ("127.0.0.1.other.example", 400),
        ("[", 400),
    ],
)
def test_only_known_host_names_are_served(console, idle_site, host, status):
    client = console(allowed_hosts=["ops.example"])

    answer = client.get("/timeouts", environ_overrides={"HTTP_HOST": host})

    assert answer.status_code == status
    assert (idle_site.endpoint in answer.text) == (status == 200)


def test_without_a_password_another_machine_is_refused(console):
    assert console().get("/", environ_base={"REMOTE_ADDR": "192.0.2.1"}).status_code == 403


def test_with_a_password_every_path_asks_for_it(console):
    client = console(password="pässword")

    for path in paths(client, "GET"):
        for login in (None, ("ann", "password"), ("ann", "")):
            answer = client.get(path, auth=login)
            assert (answer.status_code, answer.www_authenticate.type) == (401, "basic"), path
    remote = {"REMOTE_ADDR": "192.0.2.1"}
    assert client.get("/", auth=("ann", "pässword"), environ_base=remote).status_code == 200


def test_a_form_needs_the_token_that_came_with_its_page(console):
    client = console()

    assert client.post(FORM, data={"action": "cancel"}).status_code == 403
    assert submit(client, FORM, action="cancel", csrf_token="guessed").status_code == 403
    assert submit(client, FORM, action="cancel").status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, LET_IN),
        ({"Origin": "http://localhost"}, LET_IN),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, LET_IN),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_a_change_from_another_origin_is_refused(console, headers, status):
    assert console().post(API, json={}, headers=headers).status_code == status


def test_the_api_takes_nothing_that_a_form_could_send(console):
    assert console().post(API, data="{}", content_type="text/plain").status_code == 415


def test_read_only_refuses_every_change(console):
    client = console(read_only=True)

    for path in paths(client, "POST"):
        answer = client.post(path, json={}) if "/api/" in path else submit(client, path)
        assert (answer.status_code, "read-only" in answer.text) == (403, True), path


def test_a_body_over_the_limit_is_refused(console):
    client, text = console(), "x" * MAX_BODY_BYTES

    for answer in (client.post(API, json={"reason": text}), submit(client, FORM, reason=text)):
        assert (answer.status_code, "4,194,304 bytes" in answer.text) == (413, True)


def test_pages_cannot_be_framed_cached_or_run_inline_script(console):
    headers = console().get("/").headers

    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert "script-src 'self';" in headers["Content-Security-Policy"]
    assert headers["Cache-Control"] == "no-store"


def test_odd_parameters_never_crash_a_page(console):
    client = console()
    names = ["key", "saga", "saga_id", "type", "status", "after", "limit", "due_after", "error"]
    names += ["span", "action", "by", "zone", "_scheme"]
    lists = ["/timeouts", "/timeouts/history", "/timeouts/bulk", "/sagas", "/failed"]
    crashed = {
        (path, name, value)
        for path in lists
        for name in names
        for value in ("\0'\"<", "9999-12-31 23:59:59 -11:00")
        if client.get(path, query_string={name: value}).status_code >= 500
    }

    assert crashed == set()


def test_a_database_that_is_down_is_explained_without_its_password(caplog):
    with dead_address() as address:
        url = f"postgresql+psycopg://app:hunter2@{address}/billing"
        with deployed("tests.console.billing", url, "memory://", migrate=False) as site:
            client = create_console(site.sagas, auth=False).test_client()
            answers = [client.get(path) for path in ("/", "/api/status", "/metrics")]

    assert [answer.status_code for answer in answers] == [503] * 3
    assert all("The database failed" in answer.text for answer in answers)
    assert "hunter2" not in caplog.text + "".join(answer.text for answer in answers)


def test_an_unexpected_error_is_logged_without_passwords(console, monkeypatch, caplog):
    def broken(self, zone):
        raise RuntimeError("no route to amqp://app:" + "hunter2@broker")

    monkeypatch.setattr(Operations, "status", broken)
    with caplog.at_level(logging.ERROR):
        answer = console().get("/")

    assert (answer.status_code, "broker" in answer.text) == (500, False)
    assert "RuntimeError: no route to amqp://app:***@broker" in caplog.text


def test_tables_that_were_never_created_are_explained(sqlite_url):
    with deployed("tests.console.billing", sqlite_url, "memory://", migrate=False) as site:
        answer = create_console(site.sagas, auth=False).test_client().get("/")

    assert (answer.status_code, "sagas migrate" in answer.text) == (503, True)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://:p@ss/w:rd@cache:6379/0 is down", "redis://:***@cache:6379/0 is down"),
        ("host=db password='a b' user=app", "host=db password=*** user=app"),
        ("mysql://db/app?PASSWORD=abc&ssl=1", "mysql://db/app?PASSWORD=***&ssl=1"),
        ("http://shop:8000/ for ann@example.com", "http://shop:8000/ for ann@example.com"),
    ],
)
def test_passwords_in_connection_strings_are_masked(text, shown):
    assert masked(text) == shown
