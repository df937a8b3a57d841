"""Book a flight, then a hotel. Until both are booked, the trip can be called off."""

from datetime import timedelta

from celery_sagas import Context, Message, Saga, TaskFailed, TaskSucceeded, handles, starts
from examples.trip_booking.tasks import book_flight, book_hotel, cancel

PATIENCE = timedelta(minutes=10)


class BookTrip(Message):
    trip: str
    city: str


class CancelTrip(Message):
    trip: str


class TripBooked(Message):
    trip: str
    flight: str
    hotel: str


class TripCancelled(Message):
    trip: str


class TripBooking(Saga, key="trip"):
    trip: str
    city: str = ""
    flight: str = ""

    @starts
    def book(self, message: BookTrip, ctx: Context) -> None:
        if not ctx.is_new:
            return
        self.city = message.city
        ctx.call(
            book_flight.s(self.trip),
            on_success=self.flight_booked,
            on_failure=self.failed,
            undo=cancel.s(),
            timeout=PATIENCE,
        )

    def flight_booked(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        self.flight = outcome.result
        ctx.call(
            book_hotel.s(self.trip, self.city),
            on_success=self.hotel_booked,
            on_failure=self.failed,
            undo=cancel.s(),
            timeout=PATIENCE,
        )

    def hotel_booked(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        ctx.publish(TripBooked(trip=self.trip, flight=self.flight, hotel=outcome.result))
        ctx.complete()

    def failed(self, outcome: TaskFailed, ctx: Context) -> None:
        ctx.abort(then=TripCancelled(trip=self.trip))

    @handles
    def cancelled(self, message: CancelTrip, ctx: Context) -> None:
        ctx.abort(then=TripCancelled(trip=self.trip))
