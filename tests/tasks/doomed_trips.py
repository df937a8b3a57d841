"""The trip example, in a worker that is killed as it is about to publish the flight's undo."""

import os
import signal

from celery_sagas.engine import crash
from examples.trip_booking.app import app

__all__ = ["app"]


def die_before_the_flights_undo(point, rows):
    if point == "outbox_claimed" and any(b"flight-T1" in row.body for row in rows):
        os.killpg(0, signal.SIGKILL)


crash.hook = die_before_the_flights_undo
