"""Changing many timeouts from the monitor."""

import html
import re
from datetime import timedelta

import pytest

from celery_sagas.admin.console.web import bulk_pages
from celery_sagas.admin.monitor import tables
from celery_sagas.admin.monitor.pruning import prune
from tests.console.helpers import submit
from tests.monitor.reporting import NOW, dump, feed, rejected, requested, rescheduled, text_of

MOVE = {"action": "reschedule", "by": "3d", "endpoint": "billing"}


@pytest.fixture(autouse=True)
def pending(store):
    feed(store, *(requested(TimeoutId=f"t{n}") for n in range(3)))
    feed(store, requested(TimeoutId="elsewhere", EndpointName="shop"))


def preview(client, **change):
    """The fields of the form that confirms it."""
    page = client.get("/timeouts/bulk", query_string=change).text
    form = page.partition('id="confirm"')[2]
    return {k: html.unescape(v) for k, v in re.findall('hidden" name="(.*?)" value="(.*?)"', form)}


def confirm(client, form):
    """Start the change and work on it once. Returns the address of its page."""
    address = submit(client, "/timeouts/bulk", **form).location.partition("?")[0]
    submit(client, address)
    return address


def operations(client):
    found = client.get("/api/operations?limit=1000").json["items"]
    return sorted(found, key=lambda each: each["timeout_id"])


def wait(store, **duration):
    later = store.now() + timedelta(**duration)
    store.now = lambda: later


def test_a_bulk_change_asks_once_for_each_match_and_its_page_counts_the_answers(store, client):
    form = preview(client, **MOVE) | {"reason": "holiday"}

    address, again = confirm(client, form), confirm(client, form)

    asked = operations(client)
    assert address == again
    assert [(o["timeout_id"], o["due_at"], o["reason"]) for o in asked] == [
        (f"t{n}", "2031-03-08T10:00:00Z", "holiday") for n in range(3)
    ]
    feed(store, rescheduled(2, TimeoutId="t0", OperationId=asked[0]["id"]))
    feed(store, rejected(TimeoutId="t1", OperationId=asked[1]["id"]))
    shown = text_of(client, address)
    assert "Waiting for answers Asked to change 3 of 3 timeouts." in shown
    assert "1 applied , 1 rejected , 1 not yet answered" in shown
    assert "applied 1 rejected 1 requested 1" in text_of(client, "/bulk")
    refused = client.get(f"/api/operations?status=rejected&bulk_id={asked[0]['bulk_id']}").json
    assert [each["timeout_id"] for each in refused["items"]] == ["t1"]


@pytest.mark.parametrize(
    ("applied", "heading"), [(0, "Rejected"), (1, "Partly rejected"), (3, "Done")]
)
def test_the_heading_says_what_the_endpoints_answered(store, client, applied, heading):
    address = confirm(client, preview(client, **MOVE))

    for number, each in enumerate(operations(client)):
        ids = {"TimeoutId": each["timeout_id"], "OperationId": each["id"]}
        feed(store, rescheduled(2, **ids) if number < applied else rejected(**ids))

    assert f"<h1>{heading}</h1>" in client.get(address).text


def test_what_arrives_or_changes_after_the_preview_is_left_alone(store, client):
    form = preview(client, **MOVE)
    wait(store, seconds=1)
    feed(store, requested(TimeoutId="new"), rescheduled(2, TimeoutId="t0"))

    address = submit(client, "/timeouts/bulk", **form).location.partition("?")[0]
    feed(store, rescheduled(2, TimeoutId="t1"))
    submit(client, address)

    assert [each["timeout_id"] for each in operations(client)] == ["t2"]
    assert "Asked to change 1 of 3 timeouts. Left alone: 2" in text_of(client, address)
    assert [e["id"] for e in client.get(f"/api{address}/left-alone").json["items"]] == ["t0", "t1"]


def test_a_timeout_that_awaited_an_answer_in_the_preview_is_left_out(store, client):
    other = client.post("/api/timeouts/t0/cancel", json={}).json
    assert "leaves out 1 for which" in text_of(client, "/timeouts/bulk?action=trigger")
    form = preview(client, **MOVE)
    wait(store, seconds=1)
    feed(store, rejected(TimeoutId="t0", OperationId=other["id"]))

    confirm(client, form)

    assert form["total"] == "2"
    assert [o["timeout_id"] for o in operations(client) if o["bulk_id"]] == ["t1", "t2"]


def test_a_change_that_was_cut_short_resumes_and_cannot_be_doubled(store, client, monkeypatch):
    feed(store, *(requested(TimeoutId=f"u{n}") for n in range(147)))
    monkeypatch.setattr(bulk_pages, "SLICE_SECONDS", 0)
    address = confirm(client, preview(client, **MOVE))
    assert "is unfinished, after 100 of 150" in text_of(client, "/")

    wait(store, minutes=11)
    assert preview(client, **MOVE) == {}
    submit(client, address)

    assert (
        len({each["timeout_id"] for each in operations(client)}) == len(operations(client)) == 150
    )


def test_the_same_move_later_is_made_again_with_a_warning(store, client):
    confirm(client, preview(client, **MOVE))
    answers = (
        rescheduled(2, TimeoutId=each["timeout_id"], OperationId=each["id"], DueTime=each["due_at"])
        for each in operations(client)
    )
    feed(store, *answers)
    wait(store, days=1)

    shown = text_of(client, "/timeouts/bulk?action=reschedule&by=3d&endpoint=billing")
    assert "3 of them had this same move" in shown
    assert "2031-03-11 10:00:00" in shown
    assert preview(client, **MOVE)["total"] == "3"
    assert preview(client, **MOVE, spare=1) == {}


@pytest.mark.parametrize(("action", "due"), [("trigger", "2031-03-04T10:00:00Z"), ("cancel", None)])
def test_the_api_previews_and_applies(client, action, due):
    change = {"action": action, "endpoint": "shop"}
    seen = client.post("/api/timeouts/bulk/preview", json=change).json

    progress = client.post("/api/timeouts/bulk", json={**change, "as_of": seen["as_of"]}).json

    assert (seen["count"], progress["changed"], progress["done"]) == (1, 1, True)
    assert [(o["action"], o["due_at"]) for o in operations(client)] == [(action, due)]
    assert client.get(f"/api/bulk/{progress['id']}/answers").json["requested"] == 1


def test_a_move_into_the_past_is_warned_of(client):
    assert "4 of them is in the past" in text_of(client, "/timeouts/bulk?by=-2d")


def test_a_timeout_that_cannot_move_refuses_the_whole_change(store, client):
    feed(store, *(requested(TimeoutId=f"u{n}") for n in range(5)))
    feed(store, requested(TimeoutId="never", DueTime="9999-12-31T23:59:59+00:00"))

    answer = submit(client, "/timeouts/bulk", **preview(client, **MOVE))

    assert (answer.status_code, operations(client)) == (422, [])


def test_old_bulk_changes_are_pruned(store, client):
    submit(client, "/timeouts/bulk", **preview(client, **MOVE))
    assert all(dump(store, tables.bulk, tables.bulk_batches).values())

    with store.writing() as connection:
        prune(connection, NOW + timedelta(days=2))

    assert not any(dump(store, tables.bulk, tables.bulk_batches).values())
