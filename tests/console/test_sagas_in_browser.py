"""Operators settle sagas, calls and schedules. The test does the workers' part by hand."""

import re
from datetime import timedelta

import pytest
from celery import signature
from playwright.sync_api import expect

from celery_sagas.console import create_console
from tests.console.browser import chromium, new_page, press
from tests.console.helpers import submit
from tests.console.serving import serving
from tests.operations import orders
from tests.operations.desk import DUE, open_desk
from tests.operations.orders import Applied, Do, Order, Placed
from tests.support.servers import fresh_database


@pytest.fixture(scope="module")
def shop():
    with (
        fresh_database("postgresql") as url,
        open_desk(url, orders.__name__, **orders.SETTINGS) as desk,
    ):
        yield desk


@pytest.fixture(scope="module")
def page(shop):
    with chromium() as browser, serving(create_console(shop.sagas, auth=False)) as url:  # noqa: SIM117
        with new_page(browser, url) as page:
            yield page


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def test_a_saga_is_found_by_a_lookup_paused_edited_and_resumed(shop, page):
    shop.handle(Placed(id="1", invoice="I-1"))
    page.goto("/")
    page.get_by_role("searchbox").fill("I-1")
    press(page, "Search")
    follow(page, "1")
    page.get_by_label("Reason").fill("wrong total")
    press(page, "Pause")
    expect(page.locator("#timeline")).to_contain_text("wrong total")

    follow(page, "Edit")
    page.get_by_label("State").fill('{"id": "1", "totl": 5}')
    press(page, "Save state")
    expect(page.get_by_role("alert")).to_contain_text('no field "totl"')
    shop.run("edit", "Order", "1", "--set", "total=3")
    page.get_by_label("State").fill('{"id": "1", "total": 5}')
    press(page, "Save state")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
    expect(page.locator("#unsaved")).to_contain_text('"total": 5')
    page.get_by_label("State").fill('{"id": "1", "total": 5}')
    press(page, "Save state")
    press(page, "Resume")

    expect(page.get_by_role("status")).to_have_text("You resumed it.")
    assert shop.sagas.state(Order, "1").total == 5


def test_an_abort_is_brought_to_its_end_from_the_call_that_it_waits_for(shop, page):
    shop.handle(Placed(id="2"), Do(id="2", what="charge"))
    shop.start_task("2")
    page.goto("/sagas/find?saga=Order&key=2")
    press(page, "Abort")
    expect(page.locator("#waits")).to_contain_text("the task charge")
    follow(page, "charge")
    page.get_by_label("Error").fill("never reached the bank")
    press(page, "Fail")
    expect(page.get_by_role("status")).to_contain_text("The call was failed.")
    shop.work()

    follow(page, "Order 2")

    expect(page.locator(".title .badge")).to_have_text("aborted")
    expect(page.locator("#timeline")).to_contain_text("never reached the bank")


def test_a_long_story_is_paged_and_links_to_a_failure_that_links_back(shop, page):
    shop.handle(Placed(id="3"))
    shop.handle(Do(id="3", what="fail"))
    shop.handle(*(Do(id="3", what=str(n)) for n in range(50)))
    page.goto("/sagas/find?saga=Order&key=3")
    follow(page, "Earlier entries")
    expect(page.locator("#timeline .badge")).to_have_text(["parked", "started"])

    page.locator("#timeline").get_by_role("link", name="Do", exact=True).click()
    follow(page, "Order 3")

    expect(page.locator("#messages")).to_contain_text("no way")


def test_all_that_match_are_previewed_and_terminated(shop, page):
    shop.handle(*(Placed(id=f"4-{n}", invoice="I-4") for n in range(3)))
    page.goto("/sagas?where=invoice%3DI-4")
    follow(page, "Change all that match…")
    follow(page, "Terminate")
    page.get_by_role("checkbox").check()
    press(page, "Terminate 3 sagas")

    expect(page.get_by_role("status")).to_contain_text("Changed 3 of 3 sagas.")
    assert len(shop.sagas.instances.list(status="terminated")) == 3


def test_a_scheduled_task_is_moved_and_cancelled(shop, page):
    id = shop.sagas.schedule(signature("report"), at=DUE)
    page.goto("/schedules")
    follow(page, "report")
    page.get_by_label("Or move by").fill("3d")
    press(page, "Move")
    follow(page, "report")
    assert shop.sagas.schedules.get(id).due_at == DUE + timedelta(days=3)

    press(page, "Cancel task")

    expect(page.get_by_role("status")).to_have_text("The task was cancelled.")
    assert shop.sagas.schedules.get(id) is None


def test_a_rules_prompts_say_what_will_happen_and_a_stale_page_changes_nothing(shop, page):
    shop.sagas.schedule(signature("report"), cron="@yearly", key="yearly")
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    page.goto("/schedules/yearly")
    due = shop.sagas.schedules.skip("yearly").due_at

    press(page, "Skip this run")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
    page.get_by_label("Reason").fill("Audit")
    press(page, "Pause")
    follow(page, "report")
    expect(page.locator("#history")).to_contain_text("Audit")
    press(page, "Resume")

    expect(page.get_by_role("status")).to_have_text("The task was resumed.")
    assert shop.sagas.schedules.get("yearly").due_at == due
    assert f"will next run at {due:%Y-%m-%d}" in asked[-1]


def test_a_double_click_makes_its_change_once(shop):
    shop.handle(Placed(id="5"), Do(id="5", what="charge"))
    [call], client = (
        shop.sagas.calls.list(key="5"),
        create_console(shop.sagas, auth=False).test_client(),
    )
    task = shop.sagas.schedule(signature("twice"), at=DUE)

    for path, fields in [
        (f"/calls/{call.id}", {"action": "fail"}),
        (f"/sagas/{call.saga_id}", {"action": "terminate"}),
        (f"/schedules/{task}", {"action": "reschedule", "by": "1d"}),
    ]:
        answers = [submit(client, path, form_id="x", **fields).status_code for _ in range(2)]
        assert answers == [303, 303], path

    told = [entry.event for entry in shop.sagas.instances.journal(Order, "5")]
    assert told[-2:] == ["call failed", "terminated"] and told.count("call failed") == 1
    assert shop.sagas.schedules.get(task).due_at == DUE + timedelta(days=1)


def test_markup_stays_text_and_the_pages_fit_a_phone(shop, page):
    key = "</textarea><i id=injected>\"'&/?#" + "w" * 120
    doings = (Do(id=key, what=what) for what in ("charge", "ship", "remind", key))
    shop.handle(Placed(id=key, invoice=key))
    shop.handle(*doings, Applied(loan=key))
    task = shop.sagas.schedule(signature(key), cron="0 3 * * *", zone="UTC", key=key)
    call, _, scoring = sorted(
        shop.sagas.calls.list(key=key), key=lambda each: each.task.lower() == "score"
    )
    page.set_viewport_size({"width": 375, "height": 700})

    for path in (
        *("/calls", f"/calls/{call.id}", "/schedules", f"/schedules/{task}", "/sagas/bulk"),
        *(f"/sagas/{call.saga_id}", f"/sagas/{call.saga_id}?edit=1", f"/sagas/{scoring.saga_id}"),
    ):
        page.goto(path)
        expect(page.locator("main")).to_contain_text("<i id=injected>")
        assert page.evaluate("document.documentElement.scrollWidth") == 375, path
    expect(page.locator("#steps .now")).to_contain_text(re.compile(r"orders\.py:\d+"))


def test_a_workflow_is_run_again_from_a_step_alone_and_in_bulk(shop, page):
    def scoring():
        shop.work()
        return sorted(e.key for e in shop.sagas.calls.list(saga="lending") if e.key in ("R1", "R2"))

    shop.handle(Applied(loan="R1"), Applied(loan="R2"))
    for key in ("R1", "R2"):
        shop.sagas.calls.resolve(shop.sagas.calls.list(key=key)[0], result={"score": 41})
    assert scoring() == []
    page.goto("/sagas/find?saga=lending&key=R1")
    expect(page.locator("#step-2")).to_contain_text('{"score": 41}')
    with page.expect_download() as download:
        page.get_by_role("button", name="Export for a test").click()
    assert b'"key": "R1"' in download.value.path().read_bytes()

    page.locator("#step-2").get_by_role("link", name="Run again from here").click()
    expect(page.locator("#rewind")).to_contain_text("This forgets 2 steps")
    press(page, "Rewind")

    expect(page.locator(".notice.good")).to_contain_text("You rewound it.")
    assert scoring() == ["R1"]
    page.goto("/workflows")
    follow(page, "lending"), follow(page, "Rewind all that match…")
    page.get_by_label("The step's name").fill("Approved")
    press(page, "Preview")
    waiting = shop.sagas.timeouts.list(key="R2")[0].id
    page.get_by_label("I have checked the selection").check()
    press(page, "Rewind 1 saga")
    expect(page.locator("#progress")).to_contain_text("Changed 1 of 1")
    assert (scoring(), shop.sagas.timeouts.list(key="R2")[0].id != waiting) == (["R1"], True)
