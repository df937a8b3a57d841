"""The demo's saga classes. Each tells the audience what it decided by publishing ``Outcome``."""

from datetime import datetime, timedelta
from decimal import Decimal

from celery_sagas import Context, Message, Saga, Unrecoverable, handles, on_timeout, starts


class Outcome(Message):
    subject: str
    text: str


class InvoiceIssued(Message):
    number: str
    due: datetime


class InvoicePaid(Message):
    number: str


class CheckPayment(Message):
    pass


class OverdueInvoice(Saga, key="number"):
    number: str

    @starts
    def issued(self, message: InvoiceIssued, ctx: Context) -> None:
        ctx.request_timeout(CheckPayment(), at=message.due)

    @handles
    def paid(self, message: InvoicePaid, ctx: Context) -> None:
        self.end(ctx, "is paid, so its timeout will never fire")

    @on_timeout
    def overdue(self, timeout: CheckPayment, ctx: Context) -> None:
        self.end(ctx, "is overdue")

    def end(self, ctx: Context, verdict: str) -> None:
        ctx.publish(Outcome(subject=self.number, text=f"Invoice {self.number} {verdict}."))
        ctx.complete()


class OrderPlaced(Message):
    order: str
    account: str
    amount: Decimal


class OrderExpired(Message):
    amount: Decimal


class PremiumCustomer(Saga, key="account"):
    account: str
    total: Decimal = Decimal(0)

    @starts
    def ordered(self, message: OrderPlaced, ctx: Context) -> None:
        if message.amount <= 0:
            raise Unrecoverable(
                f"Order {message.order} is for ${message.amount}, which is no sale."
            )
        price = message.amount * (Decimal("0.9") if self.total > 300 else 1)
        text = f"Order {message.order} costs ${price:.2f}, after ${self.total} in 30 days."
        ctx.publish(Outcome(subject=message.order, text=text))
        self.total += message.amount
        ctx.request_timeout(OrderExpired(amount=message.amount), delay=timedelta(days=30))

    @on_timeout
    def expired(self, timeout: OrderExpired, ctx: Context) -> None:
        self.total -= timeout.amount


class PickupRequested(Message):
    parcel: str


class PickupDeadline(Message):
    pass


class CourierPickup(Saga, key="parcel"):
    parcel: str

    @starts
    def requested(self, message: PickupRequested, ctx: Context) -> None:
        ctx.request_timeout(PickupDeadline(), delay=timedelta(hours=5))

    @on_timeout
    def missed(self, timeout: PickupDeadline, ctx: Context) -> None:
        text = f"Nobody collected {self.parcel}: escalate, and tell the customer."
        ctx.publish(Outcome(subject=self.parcel, text=text))
        ctx.complete()
