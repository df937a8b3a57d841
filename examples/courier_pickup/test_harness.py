from datetime import timedelta

import pytest

from examples.courier_pickup.app import sagas
from examples.courier_pickup.saga import CourierPickup, ParcelPickedUp, PickupRequested

HOUR = timedelta(hours=1)
REQUEST = PickupRequested(parcel="P-1", customer="customer@example.com")


@pytest.fixture
def harness(saga_harness):
    return saga_harness(sagas)


def test_a_missed_pickup_mails_dispatch_and_the_customer_once(harness):
    harness.send(REQUEST)

    harness.advance(48 * HOUR)

    assert [task.args for task in harness.tasks] == [
        ("dispatch@example.com", "Nobody collected P-1"),
        ("customer@example.com", "Parcel P-1 is delayed"),
    ]
    assert harness.state(CourierPickup, "P-1").escalated


def test_a_pickup_in_time_mails_nobody(harness):
    harness.send(REQUEST)
    harness.advance(4 * HOUR)

    harness.send(ParcelPickedUp(parcel="P-1"))
    harness.advance(48 * HOUR)

    assert harness.tasks == []


def test_asking_again_gives_the_courier_no_more_time(harness):
    harness.send(REQUEST)
    harness.advance(4 * HOUR)

    harness.send(REQUEST)
    harness.advance(HOUR)

    assert harness.state(CourierPickup, "P-1").escalated


def test_a_scan_that_arrives_before_the_request_waits_for_it(harness):
    harness.send(ParcelPickedUp(parcel="P-1"))
    assert harness.held == [ParcelPickedUp(parcel="P-1")]

    harness.send(REQUEST)

    assert harness.held == []
    assert harness.timeouts == []
