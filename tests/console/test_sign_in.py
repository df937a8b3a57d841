"""Who gets into the console and the monitor when no password is set."""

import os
import re
from dataclasses import replace

import pytest
import requests
from celery import Celery

from celery_sagas import ConfigurationError
from celery_sagas.admin.cli.serving import PASSWORD_VARIABLE, checked_site
from celery_sagas.admin.console.app import build_console
from celery_sagas.admin.monitor.app import build_monitor_console
from celery_sagas.console import create_console
from celery_sagas.monitor import Monitor, create_monitor_console
from tests.console.serving import dead_address, running
from tests.console.test_command import invoke
from tests.console.test_guards import ID
from tests.support.site import deployed

FORWARDED = {"X-Forwarded-For": "203.0.113.9", "X-Forwarded-Proto": "https"}
ELSEWHERE = {"REMOTE_ADDR": "192.0.2.1"}


class Pages:
    def __init__(self, subject, create, build):
        self._subject, self._create, self._build = subject, create, build

    def created(self, **options):
        return self._create(self._subject, **options).test_client()

    def started(self, **options):
        """A visitor to what a command would serve, and the secret that it would print."""
        access = replace(checked_site("127.0.0.1", 0).access, **options)
        self.ticket = access.secret.link("").partition("#")[2]
        return self._build(self._subject, access).test_client(), access.secret.text


@pytest.fixture(params=["console", "monitor"])
def pages(request, idle_site, tmp_path, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    if request.param == "console":
        yield Pages(idle_site.sagas, create_console, build_console)
    else:
        app = Celery(broker="memory://", set_as_current=False)
        monitor = Monitor(app, f"sqlite:///{tmp_path}/monitor.db")
        yield Pages(monitor, create_monitor_console, build_monitor_console)
        monitor.stop()


def answers(client, **options):
    """What each route answers, but for those that show nothing of any saga."""
    found = [
        client.open(re.sub("<.*>", ID, rule.rule), method=method, json={}, **options)
        for rule in client.application.url_map.iter_rules()
        for method in rule.methods
        if rule.rule != "/sign-in" and rule.endpoint != "static"
    ]
    assert len(found) > 50
    return found


def sign_in(client, secret, **options):
    return client.post("/sign-in", data={"secret": secret}, **options)


def cookie_of(answer):
    return answer.headers["Set-Cookie"].partition(";")[0].split("=")


@pytest.mark.parametrize("options", [{}, {"auth": None}])
@pytest.mark.parametrize("headers", [{}, FORWARDED])
def test_an_app_that_is_not_mounted_refuses_everyone_and_says_what_to_do(pages, options, headers):
    client = pages.created(**options)

    assert {answer.status_code for answer in answers(client, headers=headers)} == {403}
    assert "auth=False" in client.get("/").text
    assert sign_in(client, "").status_code == 403


def test_without_auth_a_proxy_on_this_machine_is_let_in_and_no_other(pages):
    client = pages.created(auth=False)

    assert client.get("/api/timeouts", headers=FORWARDED).status_code == 200
    assert client.get("/api/timeouts", environ_base=ELSEWHERE).status_code == 403


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"password": ""}, "blank"), ({"password": "hunter2", "auth": False}, "auth=False")],
)
def test_a_password_that_would_protect_nothing_is_an_error(pages, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        pages.created(**options)


def test_a_command_refuses_every_route_without_its_secret_and_never_shows_it(pages):
    (_, earlier), (client, secret) = pages.started(), pages.started()

    refused = [
        *answers(client, headers=FORWARDED),
        *answers(client, auth=("ann", earlier)),
        *(sign_in(client, wrong) for wrong in ("", "ä", earlier, secret[:-1])),
        # An address would be logged, so it is no way in.
        *(client.get(path, query_string={"secret": secret}) for path in ("/", "/sign-in")),
        client.get("/metrics/../timeouts"),
    ]

    assert {answer.status_code for answer in refused} == {401}
    for answer in refused:
        assert "Set-Cookie" not in answer.headers
        for hidden in (secret[:-1], pages.ticket):
            assert hidden not in f"{answer.headers}{answer.text}"


def test_only_the_api_asks_for_a_password_which_the_secret_is(pages):
    client, secret = pages.started()

    assert client.get("/api/timeouts").www_authenticate.type == "basic"
    assert client.get("/timeouts").www_authenticate.type == "cookie"
    assert client.get("/api/timeouts", auth=("ann", secret)).json["items"] == []


@pytest.mark.parametrize("read_only", [False, True])
def test_the_secret_is_exchanged_for_a_cookie_that_does_not_hold_it(pages, read_only):
    client, secret = pages.started(read_only=read_only)

    for _ in range(2):
        answer = sign_in(client, f" {secret}\n")
        assert (answer.status_code, answer.location) == (303, "/")
    name, value = cookie_of(answer)
    cookie, page = client.get_cookie(name), client.get("/")

    assert (cookie.http_only, cookie.same_site, cookie.secure) == (True, "Lax", False)
    assert page.status_code == 200
    assert secret not in f"{answer.headers}{answer.text}{page.headers}{page.text}"
    assert sign_in(client.application.test_client(), value).status_code == 401


@pytest.mark.parametrize("by_link", [True, False])
def test_the_link_is_worthless_once_a_browser_has_signed_in(pages, by_link):
    first, secret = pages.started()
    second = first.application.test_client()
    assert second.get("/api/timeouts", auth=("ann", pages.ticket)).status_code == 401
    assert sign_in(second, "wrong").status_code == 401

    assert sign_in(first, pages.ticket if by_link else secret).status_code == 303

    assert sign_in(second, pages.ticket).status_code == 401
    assert sign_in(first, pages.ticket).status_code == 303
    assert sign_in(second, secret).status_code == 303


def test_a_browser_that_signed_in_still_needs_its_forms_token_and_origin(pages):
    client, secret = pages.started()
    sign_in(client, secret)
    other_port = {"Origin": "http://localhost:3000"}

    assert client.post(f"/timeouts/{ID}", data={"action": "cancel"}).status_code == 403
    assert client.post(f"/api/timeouts/{ID}/cancel", json={}, headers=other_port).status_code == 403


def test_a_cookie_given_over_tls_stays_on_tls(pages):
    client, secret = pages.started()

    name, _ = cookie_of(sign_in(client, secret, headers={"Origin": "https://ops.example"}))

    assert client.get_cookie(name).secure


def test_each_console_on_a_host_has_a_cookie_which_a_restart_replaces(pages):
    def name(host, port):
        place = {"HTTP_HOST": host, "SERVER_PORT": port}
        return cookie_of(sign_in(*pages.started(), environ_overrides=place))[0]

    tunnels = name("localhost:9001", "8765"), name("localhost:9002", "8765")
    proxied = name("localhost", "8765"), name("localhost", "8766")

    assert len({*tunnels, *proxied}) == 4
    assert name("localhost:9001", "8765") == tunnels[0]


def test_metrics_are_refused_to_a_proxy_that_looks_like_this_machine(pages):
    """By default nginx adds no header, and puts the address that it connects to in Host."""
    client, secret = pages.started()

    assert pages.created().get("/metrics").status_code == 403
    assert (refused := client.get("/metrics")).status_code == 401
    assert refused.www_authenticate.type == "basic"
    assert "# TYPE celery_sagas_" in client.get("/metrics", auth=("prometheus", secret)).text


def test_with_no_auth_metrics_are_open_to_this_machine_alone(pages):
    client = pages.created(auth=False)

    assert "# TYPE celery_sagas_" in client.get("/metrics").text
    assert client.get("/metrics", environ_base=ELSEWHERE).status_code == 403
    assert client.get("/metrics", headers={"Host": "other.example"}).status_code == 400


def test_what_is_open_tells_a_stranger_nothing_when_it_fails():
    with dead_address() as address:
        url = f"postgresql+psycopg://app@{address}/billing"
        with deployed("tests.console.billing", url, "memory://", migrate=False) as site:
            client, secret = Pages(site.sagas, create_console, build_console).started()
            failed = [client.get("/metrics"), client.get("/static/missing.css")]
            sign_in(client, secret)
            explained = client.get("/metrics").text

    assert [answer.status_code for answer in failed] == [401, 404]
    assert "Connection refused" in explained and site.endpoint in explained
    for detail in ("Connection refused", address.partition(":")[2], site.endpoint):
        assert not any(detail in answer.text for answer in failed)


@pytest.mark.parametrize(
    ("options", "password", "cause"),
    [([], "hunter2", "ignore the password"), (["--host", "0.0.0.0"], None, "needs authentication")],
)
def test_no_auth_is_only_for_loopback_with_no_password(
    idle_site, monkeypatch, options, password, cause
):
    monkeypatch.setattr("waitress.create_server", lambda *_, **__: pytest.fail("It would listen."))

    result = invoke(idle_site, "--no-auth", *options, SAGAS_CONSOLE_PASSWORD=password)

    assert (result.exit_code, cause in result.output) == (2, True)


@pytest.mark.parametrize("name", ["console", "monitor"])
@pytest.mark.parametrize(("options", "status"), [([], 401), (["--no-auth"], 200)])
def test_a_command_prints_a_secret_unless_told_not_to(idle_site, tmp_path, name, options, status):
    database = {"SAGAS_MONITOR_DATABASE_URL": f"sqlite:///{tmp_path}/monitor.db"}
    env = {**os.environ, **idle_site.env(), **database}

    with running(idle_site.command(name, "--port", "0", *options), env) as served:
        api = f"{served.url}/api/timeouts"
        assert requests.get(api, headers=FORWARDED).status_code == status
        login = None if options else ("ann", served.secret)
        assert requests.get(api, auth=login).status_code == 200
        assert requests.get(f"{served.url}/metrics").status_code == status
        assert ("#" in served.link) == (not options)
