"""The Celery app. Run its `sagas migrate` command once, then a worker."""

import logging
import os

from celery import Celery

from celery_sagas import Context, Sagas
from examples.trip_booking.saga import TripBooked, TripBooking, TripCancelled

log = logging.getLogger(__name__)

app = Celery("trips", broker="redis://localhost")
app.conf.sagas_database_url = os.environ.get("DATABASE_URL", "sqlite:///trips.sqlite3")
sagas = Sagas(app)
sagas.register(TripBooking)


@app.task
def tell_traveller(trip: str, news: str) -> None:
    log.warning("Trip %s is %s", trip, news)


@sagas.handler
def announce(message: TripBooked | TripCancelled, ctx: Context) -> None:
    news = "booked" if isinstance(message, TripBooked) else "called off"
    ctx.enqueue(tell_traveller.s(message.trip, news))
