"""Sagas for the test kit's own tests."""

from datetime import datetime, timedelta, timezone

from celery import signature

from celery_sagas import (
    Context,
    Message,
    Saga,
    TaskFailed,
    TaskSucceeded,
    handles,
    on_timeout,
    starts,
)

START = datetime(2030, 1, 1, tzinfo=timezone.utc)
DAY = timedelta(days=1)


class Subscribed(Message):
    user: str


class Renewed(Message):
    user: str
    broken: bool = False


class TrialEnds(Message):
    pass


class Reminder(Message):
    pass


class Notice(Message):
    user: str
    at: datetime


class Reminded(Notice):
    pass


class Expired(Notice):
    pass


class Trial(Saga, key="user"):
    user: str
    renewals: int = 0

    @starts
    def subscribed(self, message: Subscribed, ctx: Context) -> None:
        # Requested in the opposite order to the one in which they are due.
        ctx.request_timeout(Reminder(), delay=25 * DAY, name="late reminder")
        ctx.request_timeout(TrialEnds(), delay=20 * DAY, name="end")
        ctx.request_timeout(Reminder(), delay=10 * DAY, name="reminder")

    @handles
    def renewed(self, message: Renewed, ctx: Context) -> None:
        self.renewals += 1
        ctx.reschedule_timeout(name="end", delay=20 * DAY)
        if message.broken:
            raise ZeroDivisionError("no plan")

    @on_timeout
    def remind(self, timeout: Reminder, ctx: Context) -> None:
        ctx.send(Reminded(user=self.user, at=ctx.now))

    @on_timeout
    def end(self, timeout: TrialEnds, ctx: Context) -> None:
        ctx.publish(Expired(user=self.user, at=ctx.now))
        ctx.complete()


class Checkout(Message):
    cart: str


class Purchase(Saga, key="cart"):
    cart: str
    receipt: int = 0
    error: str = ""
    answered: datetime | None = None

    @starts
    def checkout(self, message: Checkout, ctx: Context) -> None:
        charge = signature("shop.charge", (self.cart,), {"cents": 500})
        ctx.call(charge, on_success=self.charged, on_failure=self.declined, timeout=DAY)

    def charged(self, outcome: TaskSucceeded[int], ctx: Context) -> None:
        self.receipt, self.answered = outcome.result, ctx.now

    def declined(self, outcome: TaskFailed, ctx: Context) -> None:
        self.error, self.answered = outcome.error, ctx.now


def noticed(message: Notice, ctx: Context) -> None:
    pass
