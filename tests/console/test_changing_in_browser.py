"""Careless and unlucky operators. No worker runs, except when a test says `desk.work()`."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier

import pytest
from playwright.sync_api import expect

from celery_sagas.console import create_console
from celery_sagas.operations import bulk
from tests.console.browser import chromium, new_page, press
from tests.console.helpers import DUE
from tests.console.serving import serving
from tests.console.shipping import Address, Chase, Delivered, Packed, Parcel, Scanned, Weighed
from tests.operations.desk import DAY, open_desk
from tests.support.servers import fresh_database


@pytest.fixture(scope="module")
def desk():
    with (
        fresh_database("postgresql") as url,
        open_desk(url, "tests.console.shipping", sagas_early_wait=3600) as desk,
    ):
        yield desk


@pytest.fixture(scope="module")
def page(desk):
    with chromium() as browser, serving(create_console(desk.sagas, auth=False)) as url:  # noqa: SIM117
        with new_page(browser, url) as page:
            yield page


@pytest.fixture(autouse=True)
def tidy(desk):
    yield
    desk.sagas._parts.runtime.clock = None
    for table in ("messages", "waits", "timeouts", "sagas", "events", "bulk"):
        desk.site.sql(f"DELETE FROM celery_sagas_{table}")


def pack(desk, parcel="P-1", due=DUE):
    desk.handle(Packed(parcel=parcel, due=due))
    return desk.sagas.timeouts.list(key=parcel)[0]


def fail(desk, parcel="P-1", grams=-1, **options):
    desk.sagas.send(Weighed(parcel=parcel, grams=grams), **options)
    desk.work()
    return desk.sagas.failed.list()[-1]


def link(page, name):
    page.get_by_role("link", name=name).first.click()


def said(page, role="status"):
    return expect(page.get_by_role(role))


def sent_twice_at_once(desk, page, action):
    """What two clicks give when both requests are under way together."""
    form = page.locator("form[method=post]")
    typed = form.evaluate("form => [...new FormData(form)]")
    fields = {name: text.replace("\n", "\r\n") for name, text in typed}
    address, console, both = (
        form.get_attribute("action"),
        create_console(desk.sagas, auth=False),
        Barrier(2),
    )

    def send(_):
        client = console.test_client()
        client.set_cookie("sagas_csrf", fields["csrf_token"])
        both.wait()
        return client.post(address, data={**fields, "action": action}).status_code

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(send, range(2)))


def test_back_then_save_does_not_overwrite_a_colleagues_edit(desk, page):
    timeout = pack(desk)
    page.goto(f"/timeouts/{timeout.id}")
    page.get_by_label("Payload").fill('{"to": {"street": "Mine"}}')
    press(page, "Save change")
    said(page).to_have_text("The change is saved.")
    desk.sagas.timeouts.reschedule(timeout.id, message=Chase(to=Address(street="Theirs")))

    page.go_back()
    page.get_by_label("Or move by").fill("1d")
    press(page, "Save change")

    expect(page.locator(".notice")).to_be_visible()
    assert desk.sagas.timeouts.get(timeout.id).message.to.street == "Theirs"


def test_a_stale_form_keeps_what_was_typed_but_not_over_a_colleagues_payload(desk, page):
    timeout = pack(desk)
    page.goto(f"/timeouts/{timeout.id}")
    desk.sagas.timeouts.reschedule(timeout.id, message=Chase(to=Address(street="Theirs")))
    page.get_by_label("Or move by").fill("1d")
    page.get_by_label("Payload").fill('{"to": {"street": "Mine"}}')
    page.get_by_label("Reason").fill("asked for time")

    press(page, "Save change")
    expect(page.locator("#unsaved")).to_contain_text("Mine")
    press(page, "Save change")

    expect(page.locator("#history")).to_contain_text("asked for time")
    moved = desk.sagas.timeouts.get(timeout.id)
    assert (moved.due_at, moved.message.to.street) == (DUE + DAY, "Theirs")


@pytest.mark.parametrize("action", ["reschedule", "trigger", "cancel"])
def test_a_double_click_changes_a_timeout_once_and_says_that_it_did(desk, page, action):
    timeout = pack(desk)
    page.goto(f"/timeouts/{timeout.id}")
    page.get_by_label("Or move by").fill("1d" if action == "reschedule" else "")

    assert sent_twice_at_once(desk, page, action) == [303, 303]
    page.locator(f"button[value={action}]").click()

    expect(page.locator(".notice.good")).to_be_visible()
    events = [change.event for change in desk.sagas.timeouts.history(timeout.id)]
    assert events == ["requested", "cancelled" if action == "cancel" else "rescheduled"]


@pytest.mark.parametrize("action", ["retry", "discard"])
def test_a_double_click_settles_a_failure_once_and_returns_to_the_same_list(desk, page, action):
    pack(desk)
    fail(desk)
    page.goto("/failed?type=Weighed")
    link(page, "Weighed")

    assert sent_twice_at_once(desk, page, action) == [303, 303]
    desk.work()
    page.locator(f"button[value={action}]").click()

    expect(page.locator(".notice.good")).to_be_visible()
    expect(page.get_by_label("Message type")).to_have_value("Weighed")
    assert len(desk.sagas.failed.list()) == (action == "retry")


def test_trigger_now_takes_the_edited_payload_and_the_banner_follows_the_facts(desk, page):
    page.goto(f"/timeouts/{pack(desk).id}")
    page.get_by_label("Payload").fill('{"to": {"street": "Dock Road", "flor": 2}}')
    press(page, "Trigger now")
    said(page, "alert").to_contain_text('no field "to.flor"')
    page.get_by_label("Payload").fill('{"to": {"street": "Dock Road"}}')
    page.get_by_label("Or move by").fill("1d")
    press(page, "Trigger now")
    said(page, "alert").to_contain_text("would ignore the time")
    page.get_by_label("Or move by").fill("")

    press(page, "Trigger now")
    said(page).to_have_text("It is due now, and has not fired yet.")
    desk.work()

    said(page).to_have_text("It was triggered, and has fired.")
    assert desk.sagas.state(Parcel, "P-1").chased == ["Dock Road"]


def test_a_banner_claims_nothing_that_the_history_does_not_show(desk, page):
    timeout = pack(desk)
    for done in ("cancel", "trigger", "reschedule"):
        page.goto(f"/timeouts/{timeout.id}?done={done}")
        expect(page.locator(".notice")).to_have_count(0)

    press(page, "Trigger now")
    said(page).to_contain_text("has not fired yet")
    desk.sagas.timeouts.cancel(timeout.id)

    said(page).to_have_text("It was triggered, but did not fire then. It has been cancelled since.")


def test_a_time_in_the_past_is_saved_only_after_a_warning_about_that_time(desk, page):
    timeout = pack(desk)
    page.goto("/timeouts?type=Chase")
    link(page, "P-1")
    for typed in ("2019-03-04 10.30", "2020-03-04 10.30"):
        page.get_by_label("New due time").fill(typed)
        press(page, "Save change")
        said(page).to_contain_text(f"{typed[:10]} 10:30:00 was")
        assert desk.sagas.timeouts.get(timeout.id) == timeout

    press(page, "Save change")

    said(page).to_have_text("The change is saved.")
    assert desk.sagas.timeouts.get(timeout.id).due_at == DUE.replace(year=2020, hour=9, minute=30)
    page.locator(".crumb a").click()
    expect(page.get_by_label("Timeout type")).to_have_value("Chase")


def test_around_a_clock_change_a_day_is_a_day_and_a_repeated_hour_has_its_offset(desk, page):
    # Berlin's clocks go back at 01:00 UTC on 28 October 2091.
    midnight = DUE.replace(month=10, day=26, hour=22)
    page.goto(f"/timeouts/{pack(desk, due=midnight).id}")
    for by, due in (("2d", "10-29 00:00:00"), ("-22h", "10-28 02:00:00+01:00")):
        page.get_by_label("Or move by").fill(by)
        press(page, "Save change")
        expect(page.locator("#due time")).to_have_text(f"2091-{due}")

    desk.set_clock(midnight + 3 * DAY)
    page.goto("/")
    said(page, "alert").to_contain_text("due since 2091-10-28 02:00:00+01:00")


def test_a_form_that_has_expired_gives_back_what_was_typed(desk, page):
    page.goto(f"/timeouts/{pack(desk).id}")
    page.get_by_label("Payload").fill('{"to": {"street": "A long edit"}}')
    page.context.clear_cookies(name="sagas_csrf")

    press(page, "Save change")

    said(page, "alert").to_contain_text("expired")
    expect(page.locator("#unsaved")).to_contain_text("A long edit")


def test_a_stale_failure_page_does_not_overwrite_a_colleagues_correction(desk, page):
    pack(desk)
    entry = fail(desk)
    page.goto(f"/failed/{entry.id}")
    desk.sagas.failed.retry(entry, body=b'{"parcel":"P-1","grams":0}')
    desk.work()
    page.get_by_label("Body").fill('{"parcel": "P-1", "grams": 5}')

    press(page, "Retry")

    said(page, "alert").to_contain_text("Nothing was changed. Someone has retried it since")
    expect(page.locator("#unsaved")).to_contain_text('"grams": 5')
    expect(page.get_by_label("Body")).to_have_value('{\n  "parcel": "P-1",\n  "grams": 0\n}')
    assert [each.body for each in desk.sagas.failed.list()] == [b'{"parcel":"P-1","grams":0}']


def test_a_retry_that_its_ended_saga_would_drop_needs_a_second_yes(desk, page):
    pack(desk)
    page.goto(f"/failed/{fail(desk).id}")
    desk.handle(Delivered(parcel="P-1"))

    press(page, "Retry")
    said(page, "alert").to_contain_text("Parcel P-1 has ended")
    page.goto("/failed/bulk")
    said(page).to_contain_text("1 of them will be skipped")
    link(page, "Weighed")
    said(page).to_contain_text("Parcel P-1 has ended")
    press(page, "Retry anyway")

    said(page).to_contain_text("put back in line")
    assert desk.sagas.failed.list() == []


def test_an_early_message_says_what_it_awaits_and_its_failed_shares_are_settled_apart(desk, page):
    id = desk.sagas.send(Scanned(parcel="P-9"))
    desk.work()
    page.goto("/sagas/find?saga=Parcel&key=P-9")
    expect(page.locator("#messages")).to_contain_text("for Packed until")
    expect(page.locator("#messages")).to_contain_text("in 59m")
    desk.set_clock(desk.ops.now() + timedelta(hours=2))
    desk.work()

    page.goto("/sagas?key=P-9")
    expect(page.locator("tbody .badge")).to_have_text(["unstarted"] * 2)
    link(page, "P-9")
    said(page).to_contain_text("Insured never came")
    page.goto(f"/failed/{id}")
    expect(page.locator("tbody small.below")).to_have_text(["Parcel P-9", "Cover P-9"])
    page.goto("/failed?key=P-9&saga=Cover")
    link(page, "Scanned")
    press(page, "Discard")

    said(page).to_have_text("The message was discarded.")
    assert [entry.saga_type for entry in desk.sagas.failed.list()] == ["Parcel"]


def test_a_message_is_opened_and_discarded_whatever_its_id(desk, page):
    pack(desk)
    for id in ("bulk", "/lead", "x/../y", "..", "-", "a/retry?b#c%2F ", "\udc80"):
        fail(desk, message_id=id)
        page.goto("/failed")
        link(page, "Weighed")
        press(page, "Discard")
        said(page).to_have_text("The message was discarded.")
        assert desk.sagas.failed.list() == [], id


def test_a_bulk_discard_shows_each_kind_of_failure_and_takes_only_the_chosen_one(desk, page):
    pack(desk)
    for grams in (0, -1, -2, -3, -4, -5, -6):
        fail(desk, grams=grams)
    page.goto("/failed/bulk?action=discard&error=scales")
    expect(page.locator("#kinds tbody tr")).to_have_text(
        ["6 failures Weighed Unrecoverable: The scales read … g for …"]
    )

    page.goto("/failed/bulk?action=discard&error=scales&in_traceback=1")
    said(page).to_contain_text("2 different kinds")
    link(page, "1 failure")
    press(page, "Discard 1 failed message")

    said(page).to_have_text("Changed 1 of 1 failed message.")
    assert ["depot" in entry.error.partition("\n")[0] for entry in desk.sagas.failed.list()] == [
        False
    ] * 6


def test_a_bulk_move_gives_the_previewed_times_and_a_later_one_is_not_skipped(
    desk, page, monkeypatch
):
    monkeypatch.setattr(bulk, "BATCH", 2)
    for number in range(3):
        pack(desk, f"P-{number}")

    def move(field, typed):
        page.goto("/timeouts/bulk?type=Chase")
        page.get_by_label(field).fill(typed)
        press(page, "Preview")
        expect(page.locator("#sample")).to_contain_text("times in Europe/Berlin")
        shown = [each.get_attribute("datetime") for each in page.locator("td.new time").all()]
        warnings = page.locator(".notice").all_inner_texts()
        if "this same move" in "".join(warnings):
            press(page, "Reschedule 3 timeouts")
            page.get_by_label("Move those 3 a second time").check()
        press(page, "Reschedule 3 timeouts")
        expect(page.get_by_role("heading", level=1)).to_have_text("Done")
        assert shown == [timeout.due_at.isoformat() for timeout in desk.sagas.timeouts.list()]
        return "".join(warnings)

    assert move("Or move each by", "3d") == ""
    assert "3 of them had this same move" in move("Or move each by", "3d")
    assert {timeout.due_at for timeout in desk.sagas.timeouts.list()} == {DUE + 6 * DAY}
    assert move("Make all due at", "+2h") == ""
    assert "3 of them is in the past" in move("Or move each by", "-1d")

    page.reload()
    said(page).to_have_text("Changed 3 of 3 timeouts.")
    link(page, "Back to the timeouts")
    expect(page.get_by_label("Timeout type")).to_have_value("Chase")


def test_a_long_body_says_that_it_is_cut(desk, page):
    timeout = pack(desk)
    desk.sagas.timeouts.reschedule(timeout.id, message=Chase(to=Address(street="x" * 100_000)))

    page.goto(f"/sagas/{timeout.saga_id}")
    page.get_by_text("(100,030 bytes)").click()

    assert page.locator("#timeouts pre").inner_text().startswith("[Cut after 100,000 of 100,030")


def test_a_long_key_leaves_every_row_on_a_phones_screen(desk, page):
    pack(desk, key := "K" * 200), fail(desk, key)
    page.set_viewport_size({"width": 375, "height": 700})
    try:
        for address in ("/failed", "/timeouts", "/timeouts/history", "/sagas"):
            page.goto(address)
            # A card hides what overflows it, so the page's own width would not tell.
            edges = page.locator("td").evaluate_all(
                "e => e.map(c => c.getBoundingClientRect().right)"
            )
            assert 0 < max(edges) <= 375, address
    finally:
        page.set_viewport_size({"width": 1280, "height": 720})


def test_a_banner_does_not_return_after_back(desk, page):
    page.goto(f"/timeouts/{pack(desk).id}")
    press(page, "Cancel timeout")
    said(page).to_have_text("Cancelled. It will not fire.")

    link(page, "Sagas")
    page.go_back()

    expect(page.get_by_role("heading", name="History")).to_be_visible()
    expect(page.locator(".notice")).to_have_count(0)
