import re

import pytest

from examples.trip_booking.saga import BookTrip, CancelTrip, TripBooking

pytestmark = pytest.mark.slow

APP = "examples.trip_booking.app"


def story(trip, *workers):
    logs = "".join(worker.logs() for worker in workers)
    return re.findall(rf"\] (Cancelled \w+-{trip}|Trip {trip} is [\w ]+)", logs)


def test_a_trip_is_booked_whole_or_not_at_all(deploy, sqlite_url, any_broker_url):
    site = deploy("examples.trip_booking.saga", sqlite_url, any_broker_url)
    site.sagas.send(BookTrip(trip="T1", city="Lisbon"))
    site.sagas.send(BookTrip(trip="T2", city="Atlantis"))

    worker = site.worker(app=APP)

    worker.wait_for_log("Trip T1 is")
    worker.wait_for_log("Trip T2 is")
    assert story("T1", worker) == ["Trip T1 is booked"]
    assert story("T2", worker) == ["Cancelled flight-T2", "Trip T2 is called off"]


def test_cancelling_while_the_hotel_is_busy_survives_a_kill_between_the_undos(
    deploy, postgresql_url, rabbitmq_url, tmp_path
):
    site = deploy("examples.trip_booking.saga", postgresql_url, rabbitmq_url)
    busy = tmp_path / "busy"
    busy.touch()
    site.sagas.send(BookTrip(trip="T1", city="Lisbon"))
    first = site.worker(app="tests.tasks.doomed_trips:app", env={"HOTEL_BUSY": str(busy)})
    first.wait_for_log("Booking a hotel for T1")

    site.sagas.send(CancelTrip(trip="T1"))
    site.wait_until(lambda: site.sql("select status from celery_sagas_sagas") == [("aborting",)])
    assert story("T1", first) == []
    busy.unlink()

    assert first.process.wait_for_exit() == -9
    assert story("T1", first) == ["Cancelled hotel-T1"]

    second = site.worker(app=APP)
    second.wait_for_log("Trip T1 is")
    assert story("T1", second) == ["Cancelled flight-T1", "Trip T1 is called off"]
    assert site.sagas.state(TripBooking, "T1") is None
    assert site.sagas.failed.list() == []
