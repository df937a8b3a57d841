import pytest

from examples.courier_pickup.saga import CourierPickup, ParcelPickedUp, PickupRequested

pytestmark = pytest.mark.slow


def test_a_missed_pickup_is_escalated_and_the_customer_told(deploy, sqlite_url, any_broker_url):
    site = deploy(
        "examples.courier_pickup.saga",
        sqlite_url,
        any_broker_url,
        sagas_shorten={"PickupDeadline": 1},
    )
    sagas = site.sagas
    sagas.send(PickupRequested(parcel="P-1", customer="first@example.com"))
    sagas.send(ParcelPickedUp(parcel="P-1"))
    sagas.send(PickupRequested(parcel="P-2", customer="second@example.com"))

    worker = site.worker(app="examples.courier_pickup.app")

    worker.wait_for_log("Mail to dispatch@example.com: Nobody collected P-2")
    worker.wait_for_log("Mail to second@example.com: Parcel P-2 is delayed")
    assert sagas.state(CourierPickup, "P-2").escalated
    assert sagas.state(CourierPickup, "P-1") is None
    assert "first@example.com" not in worker.logs()
