"""Found by its name, as tasks.py and admin.py are."""

from datetime import timedelta

from django.db.models import F

from celery_sagas import Context, Message, Saga, handles, on_not_found, on_timeout, starts
from orders.models import Order, Product
from orders.tasks import tell_customer


class OrderPlaced(Message):
    number: int


class PaymentReceived(Message):
    number: int


class HoldExpired(Message):
    pass


class StockHold(Saga, key="number"):
    number: int

    @starts
    def placed(self, message: OrderPlaced, ctx: Context) -> None:
        ctx.request_timeout(HoldExpired(), delay=timedelta(minutes=15))

    @handles
    def paid(self, message: PaymentReceived, ctx: Context) -> None:
        Order.objects.filter(pk=self.number).update(status="paid")
        ctx.enqueue(tell_customer.s(self.number, "is on its way"))
        ctx.complete()

    @on_timeout
    def expired(self, timeout: HoldExpired, ctx: Context) -> None:
        Order.objects.filter(pk=self.number).update(status="expired")
        Product.objects.filter(order=self.number).update(stock=F("stock") + 1)
        ctx.enqueue(tell_customer.s(self.number, "was not paid in time"))
        ctx.complete()

    @on_not_found
    def paid_too_late(cls, message: PaymentReceived, ctx: Context) -> None:
        Order.objects.filter(pk=message.number, status="expired").update(status="refund due")
