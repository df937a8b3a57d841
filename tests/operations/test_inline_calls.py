"""What an operator sees of an inline call."""

import re
from datetime import timedelta

import pytest

from celery_sagas.api.times import utc_now
from celery_sagas.console import create_console
from celery_sagas.tasks.inline import InlineRows
from tests.operations.orders import Do, Placed

DIVERTED = "yes, but this run goes through the broker"


def calling(shop, what="price"):
    shop.sagas._parts.runtime.runs_inline = True
    shop.handle(Placed(id="7"), Do(id="7", what=what))
    return shop.sagas.calls.list()[0].id


def take(shop):
    with shop.sagas._parts.runtime.transaction() as store:
        InlineRows(store.sql).take("token", "w1", 1, timedelta(days=1))


def shown(shop, id):
    """What the API says, and the text that the command and the page must agree on."""
    client = create_console(shop.sagas, auth=False).test_client()
    call = client.get(f"/api/calls/{id}").json
    printed = re.findall(r"(?m)^Inline:? +(.*)$", shop.run("calls", "show", id).stdout)
    assert re.findall(r"<dt>Inline</dt><dd>(.*?)</dd>", client.get(f"/calls/{id}").text) == printed
    return call["status"], call["is_inline"], call["skips_broker"], *printed


def test_an_inline_call_is_shown_as_one_while_it_waits_and_runs(shop):
    id, client = calling(shop), create_console(shop.sagas, auth=False).test_client()
    assert shown(shop, id) == ("queued", True, True, "yes")
    assert "It waits in the database for a worker" in client.get(f"/calls/{id}").text
    take(shop)
    assert shown(shop, id) == ("running", True, True, "yes")


def test_retrying_an_inline_call_sends_it_through_the_broker(shop):
    shop.run("calls", "retry", id := calling(shop))
    assert shown(shop, id) == ("queued", True, False, DIVERTED)


def test_an_ordinary_call_is_not_shown_as_inline(shop):
    assert shown(shop, calling(shop, "charge")) == ("queued", False, False)


@pytest.mark.every_database
def test_status_fails_while_an_inline_call_has_waited_too_long(shop):
    calling(shop)
    assert shop.json("status")["problems"] == []

    shop.set_clock(utc_now() + timedelta(minutes=6))
    [problem] = shop.json("status", code=1)["problems"]
    assert problem.startswith("The oldest unstarted inline call has waited since")

    take(shop)
    assert shop.json("status")["problems"] == []
