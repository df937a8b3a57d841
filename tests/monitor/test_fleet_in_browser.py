"""The `monitor` command, with no -A, over two endpoints on their own databases."""

import json
import os
import sys
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from celery_sagas.admin.monitor import tables
from tests.console.billing import Extended, Invoice, Issued, Paid
from tests.console.browser import chromium, new_page, press
from tests.console.helpers import DUE, check_of, issue
from tests.console.serving import running
from tests.support import wait_until
from tests.support.brokers import fresh_endpoint
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed


class Fleet:
    def __init__(self, stack, broker, database):
        self.broker_url = server_url(broker)
        self.queue = f"{stack.enter_context(fresh_endpoint(self.broker_url))}.reports"
        self.database_url = stack.enter_context(fresh_database(database))
        self.engine = sa.create_engine(self.database_url, poolclass=sa.NullPool)
        self.billing, self.shop = (self._site(stack, kind) for kind in ("postgresql", "mysql"))
        self.browser = stack.enter_context(chromium())

    @contextmanager
    def monitor(self):
        command = [sys.executable, "-m", "celery", "-b", self.broker_url, "sagas", "monitor"]
        env = {**os.environ, "SAGAS_MONITOR_DATABASE_URL": self.database_url}
        with (
            running([*command, "--port", "0", "--queue", self.queue], env) as served,
            new_page(self.browser, served.url, link=served.link) as page,
        ):
            yield served.process, page

    def _site(self, stack, kind):
        url = stack.enter_context(fresh_database(kind))
        settings = {"sagas_report_timeouts": True, "sagas_report_queue": self.queue}
        site = stack.enter_context(
            deployed(
                "tests.console.billing", url, self.broker_url, sagas_max_bytes=2000, **settings
            )
        )
        site.worker(pool="threads", concurrency=2, wait=False)
        return site


@pytest.fixture(scope="module", params=["rabbitmq-postgresql", "redis-mysql"])
def fleet(request):
    with ExitStack() as stack:
        yield Fleet(stack, *request.param.split("-"))


@pytest.fixture
def page(fleet):
    with fleet.monitor() as (_, page):
        yield page


def reload_until(page, path, selector, text):
    wait_until(lambda: page.goto(path) and text in page.locator(selector).all_inner_texts(), text)


def test_every_change_to_two_endpoints_timeouts_shows_in_the_monitor(fleet, page):
    billing, shop = fleet.billing, fleet.shop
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

    # A payload that only the endpoint knows to be too large is refused, and is not lost.
    page.get_by_label("Payload").fill(json.dumps({"note": "x" * 2000}))
    press(page, "Save change")
    expect(page.get_by_role("alert")).to_contain_text("was rejected. PayloadTooLarge")
    expect(page.locator("#operations pre")).to_contain_text("x" * 2000)

    # An operator moves it and replaces its payload.
    page.get_by_label("Or move by").fill("2d")
    page.get_by_label("Payload").fill('{"ntoe": "from the monitor"}')
    press(page, "Save change")
    expect(page.get_by_role("alert")).to_contain_text('Did you mean "note"?')
    page.get_by_label("Payload").fill('{"note": "from the monitor"}')
    press(page, "Save change")
    expect(page.get_by_role("status")).to_contain_text("The request to reschedule was applied.")
    expect(page.locator("#history ins")).to_contain_text("from the monitor")
    assert check_of(billing, "A-1").due_at == DUE + timedelta(days=7)

    # Trigger now: the handler gets the payload in the box.
    page.get_by_label("Payload").fill('{"note": "not saved first"}')
    press(page, "Trigger now")
    expect(page.locator(".title .badge")).to_have_text("fired")
    assert billing.sagas.state(Invoice, "A-1").checks == ["not saved first"]
    expect(page.locator("#history li").nth(1)).to_contain_text("triggered by console")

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
    for key, pending in (("A-1", 1), ("B-1", 0)):
        page.goto(f"/timeouts?key={key}")
        expect(page.locator("td.lead")).to_have_count(pending)
    page.goto("/operations")
    latest = page.locator("tbody .badge").all_inner_texts()[:4]
    assert latest == ["rejected", "applied", "applied", "rejected"]


def test_a_bulk_move_whose_monitor_is_killed_half_way_moves_each_timeout_once(fleet):
    # In a year of their own, which the filter below selects.
    due, count = DUE.replace(year=2080), 120
    for site in (fleet.billing, fleet.shop):
        site.sagas.send_many([Issued(number=f"M-{n}", due=due) for n in range(count // 2)])
    address = "/timeouts/bulk?due_before=2081-01-01&action=reschedule&by=72h"

    with fleet.monitor() as (process, page), fleet.engine.connect() as obstacle:
        reload_until(page, address, "#confirm button", f"Reschedule {count} timeouts")

        def block_second_batch(route):
            seq = tables.bulk_batches.c.seq
            last = obstacle.scalar(sa.select(sa.func.max(seq)))
            obstacle.execute(sa.select(seq).where(seq == last).with_for_update())
            route.continue_()

        # The change is stored by then, and it is the script that sets it going.
        page.route("**/static/console.js", block_second_batch, times=1)
        press(page, f"Reschedule {count} timeouts")
        wait_until(lambda: page.title() and changed_so_far(fleet) == 100, "the first batch")
        process.kill()
        expect(page.get_by_role("heading", level=1)).to_have_text("Interrupted")

    with fleet.monitor() as (_, page):
        page.goto("/")
        expect(page.locator("main")).to_contain_text(f"unfinished, after 100 of {count} timeouts")
        page.goto(address)
        expect(page.locator("#confirm")).to_have_count(0)
        page.get_by_role("link", name="Resume or stop it").click()
        press(page, "Resume")
        expect(page.locator("#answers")).to_have_text(f"{count} applied.")
        expect(page.get_by_role("heading", level=1)).to_have_text("Done")

    for site in (fleet.billing, fleet.shop):
        moved = site.sagas.timeouts.list(due_before=due.replace(year=2081))
        assert [(t.due_at, t.version) for t in moved] == [(due + timedelta(days=3), 2)] * 60


def changed_so_far(fleet):
    with fleet.engine.connect() as connection:
        return connection.scalar(sa.select(tables.bulk.c.changed))
