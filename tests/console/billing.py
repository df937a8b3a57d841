"""The endpoint that the console's and the monitor's tests look at."""

from datetime import datetime, timedelta

from celery_sagas import Context, Message, Saga, Unrecoverable, handles, on_timeout, starts


class Issued(Message):
    number: str
    due: datetime
    note: str = ""


class Extended(Message):
    number: str
    days: int


class Paid(Message):
    number: str


class CheckPayment(Message):
    note: str


class WriteOff(Message):
    pass


class Invoice(Saga, key="number"):
    number: str
    checks: list[str] = []

    @starts
    def issued(self, message: Issued, ctx: Context) -> None:
        ctx.request_timeout(CheckPayment(note=message.note), at=message.due, name="check")
        ctx.request_timeout(WriteOff(), delay=timedelta(days=36500))

    @handles
    def extended(self, message: Extended, ctx: Context) -> None:
        if message.days < 0:
            raise Unrecoverable(f"{message.number} refused by postgresql://app:hunter2@db/ledger")
        [check] = ctx.find_timeouts(CheckPayment)
        ctx.reschedule_timeout(check, at=check.due_at + timedelta(days=message.days))

    @handles
    def paid(self, message: Paid, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def check(self, timeout: CheckPayment, ctx: Context) -> None:
        if timeout.note == "fail":
            raise Unrecoverable("The ledger is closed.")
        self.checks.append(timeout.note)

    @on_timeout
    def write_off(self, timeout: WriteOff, ctx: Context) -> None:
        ctx.complete()
