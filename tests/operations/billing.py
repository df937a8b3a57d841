"""The endpoint that the operators in these tests look after."""

from datetime import datetime, timedelta

from celery_sagas import Context, Message, Saga, Unrecoverable, handles, on_timeout, starts


class InvoiceIssued(Message):
    number: str
    due: datetime
    reminders: int = 0


class InvoicePaid(Message):
    number: str


class CheckPayment(Message):
    note: str = ""


class Remind(Message):
    pass


class InvoiceOverdue(Message):
    number: str


class Charge(Message):
    card: str


class SeatBooked(Message):
    flight: str
    seat: int


class Invoice(Saga, key="number"):
    number: str
    notes: list[str] = []

    @starts
    def issued(self, message: InvoiceIssued, ctx: Context) -> None:
        ctx.request_timeout(CheckPayment(), at=message.due, name="check")
        for day in range(1, message.reminders + 1):
            ctx.request_timeout(Remind(), at=message.due + timedelta(days=day))

    @handles
    def paid(self, message: InvoicePaid, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def check(self, timeout: CheckPayment, ctx: Context) -> None:
        if timeout.note == "fail":
            raise Unrecoverable("the ledger is closed")
        self.notes.append(timeout.note)
        ctx.publish(InvoiceOverdue(number=self.number))

    @on_timeout
    def remind(self, timeout: Remind, ctx: Context) -> None:
        self.notes.append("reminded")


class Seat(Saga, key=("flight", "seat")):
    flight: str
    seat: int

    @starts
    def booked(self, message: SeatBooked, ctx: Context) -> None:
        ctx.request_timeout(Remind(), delay=timedelta(days=1))

    @on_timeout
    def remind(self, timeout: Remind, ctx: Context) -> None:
        ctx.complete()


def charge(message: Charge, ctx: Context) -> None:
    if message.card != "good":
        raise Unrecoverable(f"Declined: {message.card}")


def register(sagas):
    sagas.register(Invoice)
    sagas.register(Seat)
    sagas.handler(charge)
