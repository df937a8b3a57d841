"""Follow the link that `sagas console` prints."""

import os
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect

from tests.console.browser import chromium, new_page, press
from tests.console.helpers import check_of, issue
from tests.console.serving import running, tls_proxy


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def start(site, port=0):
    return running(site.command("console", "--port", str(port)), {**os.environ, **site.env()})


@pytest.fixture
def console(site):
    with start(site) as served:
        yield served


def expect_overview(page, url):
    expect(page).to_have_url(f"{url}/")
    expect(page.get_by_role("navigation", name="Sections")).to_be_visible()


def expect_signed_in(page, url):
    expect_overview(page, url)
    page.get_by_role("button", name="Time zone: Europe/Berlin").wait_for()


@pytest.fixture
def stranger(browser):
    with browser.new_context(timezone_id="Europe/Berlin") as context:
        yield context.new_page()


def test_the_link_opens_the_forms_and_leaves_its_secret_nowhere(site, console, stranger):
    page, timeout, sent = stranger, issue(site), []
    page.on("request", lambda request: sent.append(request))
    address = f"{console.url}/timeouts/{timeout.id}"

    page.goto(console.link, wait_until="commit")
    expect_signed_in(page, console.url)
    page.goto(address)
    page.get_by_label("Payload").fill('{"note": "signed in"}')
    press(page, "Save change")
    expect(page.locator("#history")).to_contain_text("by console")

    assert check_of(site, timeout.key).message.note == "signed in"
    tab = page.context.new_cdp_session(page).send("Page.getNavigationHistory")
    visited = [entry["url"] for entry in tab["entries"]]
    logged = [(request.url, request.headers) for request in sent]
    assert address in visited
    ticket = urlsplit(console.link).fragment
    for hidden in (ticket, console.secret):
        assert hidden not in str((visited, logged, page.context.cookies(), page.content()))
        assert console.output().count(hidden) == 1
    bodies = [request.url for request in sent if ticket in (request.post_data or "")]
    assert bodies == [f"{console.url}/sign-in"]


def test_a_second_browser_cannot_use_the_link_and_enters_the_secret(browser, console):
    with (
        new_page(browser, console.url, link=console.link),
        browser.new_context(timezone_id="UTC") as second,
    ):
        page = second.new_page()
        page.goto(console.link, wait_until="commit")
        expect(page.get_by_role("alert")).to_contain_text("A link works once")

        page.goto(f"{console.url}/timeouts")
        page.get_by_role("link", name="Enter the secret").click()
        page.get_by_label("Secret").fill(console.secret)
        press(page, "Sign in")

        expect_overview(page, console.url)


def test_a_script_is_recorded_under_the_name_that_it_sends_with_the_secret(site, console):
    api, login = f"{console.url}/api/timeouts/{issue(site).id}", ("ann", console.secret)

    assert requests.post(f"{api}/reschedule", json={"by": "1d"}).status_code == 401
    requests.post(f"{api}/reschedule", json={"by": "1d"}, auth=login)

    shown = requests.get(api, auth=login).json()
    assert (shown["timeout"]["version"], shown["history"][-1]["actor"]) == (2, "ann")


def test_a_wrong_link_is_explained_and_the_right_one_works_in_the_same_tab(console, stranger):
    stranger.goto(f"{console.url}/sign-in#stale", wait_until="commit")
    expect(stranger.get_by_role("alert")).to_contain_text("a new link")
    stranger.wait_for_load_state()

    stranger.goto(console.link, wait_until="commit")

    expect_signed_in(stranger, console.url)


def test_without_javascript_the_secret_is_pasted(browser, console):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(console.link)
        page.get_by_label("Secret").fill(console.secret)
        press(page, "Sign in")

        expect_overview(page, console.url)


def test_a_proxys_visitor_needs_the_link_too(browser, console, tmp_path):
    options = {"ignore_https_errors": True, "timezone_id": "UTC"}
    with tls_proxy(console.url, tmp_path) as url, browser.new_context(**options) as context:
        page = context.new_page()
        assert page.goto(url).status == 401
        expect(page.get_by_role("alert")).to_contain_text("Open the link")

        page.goto(console.link.replace(console.url, url), wait_until="commit")

        expect_overview(page, url)


def test_two_consoles_on_one_host_stay_signed_in_and_apart(idle_site, console, stranger):
    with start(idle_site) as other:
        stranger.goto(console.link, wait_until="commit")
        expect_signed_in(stranger, console.url)
        assert stranger.goto(other.url).status == 401
        stranger.goto(other.link, wait_until="commit")
        expect_signed_in(stranger, other.url)

        assert [stranger.goto(each.url).status for each in (console, other)] == [200, 200]


def test_a_restart_signs_out_and_loses_nothing_that_was_typed(site, browser):
    timeout = issue(site)
    with start(site) as first, new_page(browser, first.url, link=first.link) as page:
        page.goto(f"/timeouts/{timeout.id}")
        page.get_by_label("Payload").fill('{"note": "kept"}')
        first.process.terminate()
        first.process.wait(60)

        with start(site, urlsplit(first.url).port) as second:
            press(page, "Save change")
            expect(page.get_by_role("alert")).to_contain_text("Open the link")
            assert check_of(site, timeout.key).message.note == "first"
            tab = page.context.new_page()
            tab.goto(second.link, wait_until="commit")
            expect_signed_in(tab, second.url)
            page.reload()

            assert check_of(site, timeout.key).message.note == "kept"
