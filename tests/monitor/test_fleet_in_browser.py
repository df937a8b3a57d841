"""The `monitor` command, with no -A, over RabbitMQ and two endpoints on their own databases."""

import os
import sys
from contextlib import ExitStack
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from tests.console.billing import Extended, Invoice, Paid
from tests.console.browser import chromium, new_page
from tests.console.helpers import DUE, check_of, issue
from tests.console.serving import running
from tests.support import wait_until


@pytest.fixture
def fleet(deploy, new_database, new_endpoint, rabbitmq_url):
    queue = f"{new_endpoint(rabbitmq_url)}.reports"
    reporting = {"sagas_report_timeouts": True, "sagas_report_queue": queue}
    sites = [
        deploy("tests.console.billing", new_database(kind), rabbitmq_url, **reporting)
        for kind in ("postgresql", "mysql")
    ]
    for site in sites:
        site.worker(pool="threads", concurrency=2, wait=False)
    command = [sys.executable, "-m", "celery", "-b", rabbitmq_url, "sagas", "monitor"]
    env = {**os.environ, "SAGAS_MONITOR_DATABASE_URL": new_database("sqlite")}
    with ExitStack() as stack:
        monitor = stack.enter_context(running([*command, "--port", "0", "--queue", queue], env))
        page = stack.enter_context(new_page(stack.enter_context(chromium()), monitor.url))
        yield page, *sites


def reload_until(page, path, selector, text):
    wait_until(lambda: page.goto(path) and text in page.locator(selector).all_inner_texts(), text)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_every_change_to_two_endpoints_timeouts_shows_in_the_monitor(fleet):
    page, billing, shop = fleet
    timeout, other = issue(billing, "A-1"), issue(shop, "B-1")
    url = f"/timeouts/{timeout.id}"
    for site in (billing, shop):
        reload_until(page, "/", "td.lead", site.endpoint)

    # The saga moves its own timeout, while a page still shows the old version.
    page.goto(url)
    stale = page.context.new_page()
    stale.goto(url)
    billing.sagas.send(Extended(number="A-1", days=5))
    reload_until(page, url, "#version", "2")
    expect(page.locator("#history li").first).to_contain_text("rescheduled by the saga")
    press(stale, "Cancel timeout")
    expect(stale.get_by_role("alert")).to_contain_text("the timeout is now at version 2")

    # An operator moves it and replaces its payload.
    page.get_by_label("Or move by").fill("2d")
    page.get_by_label("Payload").fill('{"note": "from the monitor"}')
    press(page, "Save change")
    expect(page.get_by_role("status")).to_contain_text("The request to reschedule was applied.")
    expect(page.locator("#history ins")).to_contain_text("from the monitor")
    assert check_of(billing, "A-1").due_at == DUE + timedelta(days=7)

    # Trigger now: the handler gets the new payload.
    press(page, "Trigger now")
    expect(page.locator(".title .badge")).to_have_text("fired")
    assert billing.sagas.state(Invoice, "A-1").checks == ["from the monitor"]

    # The monitor is behind, as this change is not reported, so the endpoint itself refuses.
    shop.sql("UPDATE celery_sagas_timeouts SET version = 9 WHERE id = :id", id=other.id)
    reload_until(page, f"/timeouts/{other.id}", "#version", "1")
    press(page, "Cancel timeout")
    expect(page.get_by_role("alert")).to_contain_text("was rejected. VersionMismatch")
    assert check_of(shop, "B-1").due_at == DUE

    # Completion ends that saga's timeouts, and no others.
    shop.sagas.send(Paid(number="B-1"))
    reload_until(page, f"/timeouts/{other.id}", ".title .badge", "ended")
    expect(page.locator("#history")).to_contain_text("Its saga ended.")
    page.goto("/timeouts")
    expect(page.locator("td.lead")).to_have_text(["A-1"])
    page.goto("/operations")
    expect(page.locator("tbody .badge")).to_have_text(["rejected", "applied", "applied"])
