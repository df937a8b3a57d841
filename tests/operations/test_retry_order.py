"""An operator is warned before retrying a message that later ones have passed."""

import pytest

from celery_sagas import InvalidArgument
from celery_sagas.console import create_console
from celery_sagas.store.tables import messages
from tests.operations.orders import Do, Placed

WARNING = "Order 7 has handled later messages since this one failed"


@pytest.fixture
def failed(shop):
    """The ids of two failed messages. Order 7 has gone on since its own, and Order 8 has not."""
    shop.handle(*(each for id in "78" for each in (Placed(id=id), Do(id=id, what="earlier"))))
    shop.handle(Do(id="7", what="fail"), Do(id="7", what="a"), Do(id="7", what="b"))
    shop.handle(Do(id="8", what="fail"))
    return [each.id for each in shop.sagas.failed.list()]


def test_python_counts_the_later_messages_and_warns_of_them(shop, failed, caplog):
    assert [shop.sagas.failed.get(id).handled_since for id in failed] == [2, 0]
    for id, is_passed in zip(failed, (True, False), strict=True):
        caplog.clear(), shop.sagas.failed.retry(id)
        assert ("later messages" in caplog.text) == is_passed
    shop.work()
    assert [shop.sagas.failed.get(id).handled_since for id in failed] == [2, 0]


def test_a_message_that_an_abort_lists_does_not_count_as_handled(shop):
    shop.handle(Placed(id="7"))
    shop.sagas.instances.pause("Order", "7")
    shop.handle(Do(id="7", what="a"), Do(id="7", what="b"))
    shop.sagas.instances.abort("Order", "7")
    shop.work()

    events = [each.event for each in shop.sagas.instances.journal("Order", "7")]
    assert events[events.index("aborted") + 1 :] == ["parked", "parked"]
    failed = shop.sagas.failed
    assert [failed.get(each).handled_since for each in failed.list()] == [0, 0]


FIXED = Do(id="8", what="fixed")


@pytest.mark.parametrize(
    "body", [FIXED, FIXED.model_dump(), FIXED.model_dump_json(), FIXED.model_dump_json().encode()]
)
def test_a_corrected_body_may_be_a_message_a_dict_or_json(shop, failed, body):
    with pytest.raises(InvalidArgument, match="not list"):
        shop.sagas.failed.retry(failed[1], body=[body])
    shop.sagas.failed.retry(failed[1], body=body)
    shop.work()

    assert [each.id for each in shop.sagas.failed.list()] == failed[:1]
    assert shop.sagas.instances.journal("Order", "8")[-1].event == "handled"


def test_the_count_survives_a_long_journal(shop, failed):
    shop.handle(*(Do(id="8", what="more") for _ in range(120)))
    assert shop.sagas.failed.get(failed[1]).handled_since == 100


def test_the_command_line_warns(shop, failed):
    assert [WARNING in shop.run("failed", "show", id).output for id in failed] == [True, False]
    bulk = shop.run("failed", "retry", "--all", "--dry-run").output
    assert "1 of them may overwrite newer data" in bulk
    warned = ["later messages" in shop.run("failed", "retry", id).stderr for id in failed]
    assert (warned, shop.sagas.failed.list()) == ([True, False], [])


def test_the_console_warns(shop, failed):
    client = create_console(shop.sagas, auth=False).test_client()
    pages = [client.get(f"/failed/{id}").text for id in failed]
    assert [(WARNING in each, "Retry anyway" in each) for each in pages] == [
        (True, True),
        (False, False),
    ]
    assert [client.get(f"/api/failed/{id}").json["handled_since"] for id in failed] == [2, 0]
    assert "1 of them may overwrite" in client.get("/failed/bulk?action=retry").text


@pytest.mark.every_database
def test_an_invalid_message_shows_on_its_sagas_page(shop):
    shop.handle(Placed(id="7"))
    id = shop.sagas.send(Do(id="7", what="x"))
    with shop.sagas._parts.runtime.transaction() as store:
        store.sql.execute(messages.update().filter_by(message_id=id).values(body=b'{"id":"7"}'))
    shop.work()
    shown = shop.json("show", "Order", "7")
    assert [(each["id"], each["status"]) for each in shown["messages"]] == [(id, "failed")]
    assert (
        id in create_console(shop.sagas, auth=False).test_client().get(f"/sagas/{shown['id']}").text
    )
