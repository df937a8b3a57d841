"""Ordinary Celery tasks. A real one passes its trip to the supplier as an idempotency key."""

import logging
import os
import time

from celery import shared_task

log = logging.getLogger(__name__)


def wait_for_hotel() -> None:
    """The hotel does not answer while the file that HOTEL_BUSY names exists."""
    while os.path.exists(os.environ.get("HOTEL_BUSY", "")):
        time.sleep(0.05)


@shared_task
def book_flight(trip: str) -> str:
    log.warning("Booking a flight for %s", trip)
    return f"flight-{trip}"


@shared_task
def book_hotel(trip: str, city: str) -> str:
    log.warning("Booking a hotel for %s", trip)
    wait_for_hotel()
    if city == "Atlantis":
        raise LookupError(f"No hotel in {city}")
    return f"hotel-{trip}"


@shared_task
def cancel(booking: str) -> None:
    log.warning("Cancelled %s", booking)
