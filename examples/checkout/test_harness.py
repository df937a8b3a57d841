from datetime import timedelta
from pathlib import Path

import pytest

from examples.checkout import workflow as shop
from examples.checkout.app import sagas


@pytest.fixture
def harness(saga_harness):
    harness = saga_harness(sagas)
    for task in (shop.reserve, shop.release, shop.charge, shop.refund, shop.ship):
        harness.stub(task, returns=task)
    return harness


def story(harness):
    tasks = [task.name.rpartition(".")[2] for task in harness.tasks]
    return " ".join([*tasks, harness.instances.get(shop.checkout, "O-1").status])


def test_an_approved_order_ships_after_cooling_off(harness):
    harness.send(shop.Placed(order="O-1"))
    harness.send(shop.Approved(order="O-1"))
    assert [timeout.name for timeout in harness.timeouts] == ["cooling off"]

    harness.advance(timedelta(hours=1))
    assert story(harness) == "reserve charge ship completed"


def test_an_order_that_nobody_approves_is_undone_newest_first(harness):
    harness.send(shop.Placed(order="O-1"))
    harness.advance(timedelta(days=2))

    assert story(harness) == "reserve charge refund release aborted"


def test_a_declined_card_releases_the_stock(harness):
    harness.stub(shop.charge, raises=ValueError("declined"))
    harness.send(shop.Placed(order="O-1"))

    assert story(harness) == "reserve charge release aborted"


def test_it_is_no_longer_than_its_twin():
    def length(name):
        lines = Path(__file__).with_name(name).read_text().splitlines()
        return sum(bool(line.strip()) for line in lines)

    assert length("workflow.py") <= length("dbos_twin.py")
