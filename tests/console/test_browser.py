from datetime import timedelta

import pytest
from playwright.sync_api import expect

from celery_sagas.admin.operations import Operations
from celery_sagas.console import create_console
from tests.console.billing import Extended, Invoice, Issued
from tests.console.browser import chromium, new_page, press
from tests.console.helpers import DUE, check_of, fail, issue
from tests.console.serving import serving


@pytest.fixture(scope="module")
def page(site):
    with chromium() as browser, serving(create_console(site.sagas, auth=False)) as url:  # noqa: SIM117
        with new_page(browser, url) as page:
            yield page


def test_a_timeout_is_found_by_key_and_moved_in_the_viewers_zone(site, page):
    timeout = issue(site)
    page.goto("/timeouts")
    page.get_by_role("searchbox").fill(f" {timeout.key} ")
    press(page, "Search")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("link", name=timeout.key).first.click()
    expect(page.locator("#due")).to_contain_text("2091-03-04 11:00:00")

    page.get_by_label("New due time").fill("2091-07-01 09:00")
    page.get_by_label("Payload").fill('{"note": "second"}')
    page.locator("#reschedule").get_by_label("Reason").fill("asked for time")
    press(page, "Save change")

    expect(page.get_by_role("status")).to_have_text("The change is saved.")
    expect(page.locator("#history del")).to_contain_text('"note": "first"')
    expect(page.locator("#history ins")).to_contain_text('"note": "second"')
    expect(page.locator("#history")).to_contain_text("asked for time")
    assert site.sagas.timeouts.get(timeout.id).due_at == DUE.replace(month=7, day=1, hour=7)

    press(page, "Time zone: Europe/Berlin")
    expect(page.locator("#due")).to_contain_text("2091-07-01 07:00:00")
    press(page, "Time zone: UTC")
    expect(page.locator("#due")).to_contain_text("2091-07-01 09:00:00")


def test_a_bad_payload_is_explained_and_what_was_typed_is_kept(site, page):
    timeout = issue(site)
    page.goto(f"/timeouts?key={timeout.id.upper()}")
    page.get_by_label("Or move by").fill("3d")
    page.get_by_label("Payload").fill('{"note": 5}')

    press(page, "Save change")

    expect(page.get_by_role("alert")).to_contain_text("note")
    expect(page.get_by_label("Payload")).to_have_value('{"note": 5}')
    expect(page.get_by_label("Or move by")).to_have_value("3d")
    assert site.sagas.timeouts.get(timeout.id) == timeout


def test_a_stale_page_is_told_what_changed_and_changes_nothing(site, page):
    timeout = issue(site)
    page.goto(f"/timeouts/{timeout.id}")
    site.sagas.send(Extended(number=timeout.key, days=5))
    site.wait_until(lambda: check_of(site, timeout.key).version == 2)

    press(page, "Cancel timeout")

    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("showed version 1, and the timeout is now at version 2")
    expect(alert).to_contain_text("rescheduled by the saga")
    expect(alert).to_contain_text("2091-03-09 11:00:00")
    assert check_of(site, timeout.key).version == 2

    press(page, "Cancel timeout")
    expect(page.get_by_role("status")).to_have_text("Cancelled. It will not fire.")
    assert check_of(site, timeout.key) is None


def test_trigger_now_fires_and_the_saga_page_shows_the_result(site, page):
    page.goto(f"/timeouts/{issue(site, note='on demand').id}")

    press(page, "Trigger now")

    expect(page.locator(".title .badge")).to_have_text("fired")
    expect(page.get_by_role("status")).to_have_text("It was triggered, and has fired.")
    expect(page.locator("#history .badge")).to_have_text(["fired", "triggered", "requested"])
    page.get_by_role("link", name="Invoice A-").click()
    expect(page.locator("#state")).to_contain_text("on demand")
    expect(page.locator("#timeline")).to_contain_text("triggered")


def test_a_failed_timeout_leads_to_its_traceback_and_is_discarded(site, page):
    timeout = issue(site, note="fail")
    page.goto(f"/timeouts/{timeout.id}")
    press(page, "Trigger now")
    page.get_by_role("link", name="See the traceback").click()
    expect(page.locator("#traceback")).to_contain_text("The ledger is closed.")

    press(page, "Discard")

    expect(page.get_by_role("status")).to_have_text("The message was discarded.")
    assert not [entry for entry in site.sagas.failed.list() if "ledger is closed" in entry.error]


def test_a_failed_message_is_edited_and_retried(site, page):
    number = issue(site).key
    fail(site, number)
    page.goto(f"/failed?error={number}")
    page.get_by_role("link", name="Extended").click()
    expect(page.locator("#traceback")).to_contain_text("billing.py")
    assert "hunter2@" not in page.content()

    body = page.get_by_label("Body")
    body.fill(body.input_value().replace('"days": -1', '"days": 4'))
    press(page, "Retry")

    site.wait_until(lambda: check_of(site, number).due_at == DUE + timedelta(days=4))


def test_failed_messages_are_retried_in_bulk(site, page):
    number = issue(site).key
    fail(site, number)
    fail(site, number)
    page.goto(f"/failed?error={number}")
    page.get_by_role("link", name="all that match").click()

    press(page, "Retry 2 failed messages")

    expect(page.get_by_role("status")).to_contain_text("Changed 2 of 2 failed messages")


def test_a_bar_of_the_chart_leads_to_its_timeouts_which_move_in_bulk(site, page):
    bystander = issue(site)
    due = Operations(site.sagas).now() + timedelta(days=10)
    site.sagas.send_many([Issued(number=f"soon-{n}", due=due) for n in range(3)])
    site.wait_until(lambda: all(site.sagas.state(Invoice, f"soon-{n}") for n in range(3)))
    page.goto("/timeouts")
    page.get_by_role("link", name="3 due from").first.click()
    expect(page.locator("tbody tr")).to_have_count(3)
    page.get_by_role("link", name="all that match").click()
    page.get_by_label("Or move each by").fill("1h")
    press(page, "Preview")

    press(page, "Reschedule 3 timeouts")

    expect(page.get_by_role("heading", level=1)).to_have_text("Done")
    expect(page.get_by_role("status")).to_contain_text("Changed 3 of 3 timeouts")
    assert {check_of(site, f"soon-{n}").due_at for n in range(3)} == {due + timedelta(hours=1)}
    assert site.sagas.timeouts.get(bystander.id) == bystander


def test_markup_in_keys_payloads_and_errors_stays_text_and_fits_a_phone(site, page):
    key = "</textarea><i id=injected>\"'&/?#" + "w" * 150
    timeout = issue(site, key, note=key)
    failure = fail(site, key)
    page.set_viewport_size({"width": 375, "height": 700})

    for path in (
        "/timeouts",
        "/timeouts/history",
        f"/timeouts/{timeout.id}",
        "/sagas",
        f"/sagas/{timeout.saga_id}",
        "/failed",
        f"/failed/{failure.id}",
    ):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(key)
        assert page.locator("#injected").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 375, path
