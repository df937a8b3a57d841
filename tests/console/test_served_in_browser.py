"""The console in processes of its own: killed, under Django's ASGI, and behind a TLS proxy."""

import os
import sys
from datetime import timedelta

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from benchmarks.console_pages import fill
from celery_sagas.console import create_console
from tests.cli.test_incidents import BLOCKED
from tests.console.billing import Extended
from tests.console.browser import chromium, new_page, press
from tests.console.helpers import DUE, check_of, issue
from tests.console.serving import running, serving, tls_proxy


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def preview_move(page):
    page.goto("/timeouts/bulk")
    page.get_by_label("Or move each by").fill("3d")
    press(page, "Preview")


def test_a_bulk_move_whose_server_is_killed_half_way_resumes_and_moves_each_once(
    browser, deploy, postgresql_url
):
    site = deploy("tests.console.billing", postgresql_url, "memory://")
    fill(site.engine, site.endpoint, 1000, first_due=DUE, step=timedelta(minutes=1))
    read = "SELECT id, due_at, version FROM celery_sagas_timeouts"
    before = site.sql(read)

    with (
        running(site.command("console", "--port", "0"), {**os.environ, **site.env()}) as console,
        new_page(browser, console.url, link=console.link) as page,
        site.engine.begin() as handler,
    ):
        # Holding one saga stops the work in mid-transaction, at a known place.
        handler.execute(sa.text("SELECT 1 FROM celery_sagas_sagas WHERE key = 'A-550' FOR UPDATE"))
        preview_move(page)
        press(page, "Reschedule 1,000 timeouts")
        site.wait_until(lambda: page.title() is not None and site.sql(BLOCKED), "half way")
        console.process.kill()
        expect(page.get_by_role("heading", level=1)).to_have_text("Interrupted")

    with serving(create_console(site.sagas, auth=False)) as url, new_page(browser, url) as page:
        page.goto("/")
        expect(page.locator("main")).to_contain_text("unfinished, after 500 of 1,000 timeouts")
        preview_move(page)
        expect(page.get_by_role("alert")).to_contain_text("unfinished after 500 of 1,000")
        expect(page.locator("#confirm")).to_have_count(0)
        page.get_by_role("link", name="Resume or stop it").click()
        press(page, "Resume")
        expect(page.get_by_role("heading", level=1)).to_have_text("Done")
        page.reload()
        expect(page.get_by_role("status")).to_have_text("Changed 1,000 of 1,000 timeouts.")

    assert set(site.sql(read)) == {(id, due + timedelta(days=3), 2) for id, due, _ in before}


def operate(site, page, root, actor):
    """Search, change one, change many, and discard, with a key and an id that strain an address."""
    key = f"Ä/{actor} ?&"
    timeout = issue(site, key)
    site.sagas.send(Extended(number=key, days=-1), message_id=f"/x/../{key}")
    page.goto(f"{root}/timeouts")
    page.get_by_role("searchbox").fill(key)
    press(page, "Search")
    page.get_by_role("link", name=key).first.click()
    page.get_by_label("Payload").fill('{"note": "später"}')
    press(page, "Save change")
    expect(page.locator("#history")).to_contain_text(f"by {actor}")

    page.locator(".crumb a").click()
    page.get_by_role("link", name="all that match").click()
    page.get_by_label("Or move each by").fill("3d")
    press(page, "Preview")
    press(page, "Reschedule 2 timeouts")
    expect(page.get_by_role("heading", level=1)).to_have_text("Done")
    moved = check_of(site, key)
    assert (moved.due_at, moved.message.note) == (timeout.due_at + timedelta(days=3), "später")

    site.wait_until(lambda: site.sagas.failed.get(f"/x/../{key}"))
    page.goto(f"{root}/failed")
    page.get_by_role("searchbox").fill(key)
    press(page, "Search")
    page.get_by_role("link", name="Extended").click()
    press(page, "Discard")
    expect(page.get_by_role("status")).to_have_text("The message was discarded.")
    assert site.sagas.failed.get(f"/x/../{key}") is None

    page.goto(f"{root}/api")
    expect(page.get_by_role("heading")).to_have_text("JSON API")


def test_under_djangos_asgi(site, browser):
    command = [sys.executable, "-m", "tests.console.django_asgi"]
    with (
        running(command, {**os.environ, **site.env()}) as django,
        new_page(browser, django.url, "/ops") as page,
    ):
        operate(site, page, "/ops", "änn")


def test_behind_a_tls_proxy(site, browser, tmp_path):
    login = {"http_credentials": {"username": "ann", "password": "secret"}}
    with (
        serving(create_console(site.sagas, password="secret")) as plain,
        tls_proxy(plain, tmp_path) as url,
        new_page(browser, url, ignore_https_errors=True, **login) as page,
    ):
        operate(site, page, "", "ann")
