"""10% off while an account's orders of the last 30 days, not counting this one, exceed $300."""

from datetime import timedelta
from decimal import ROUND_HALF_UP, Decimal

from pydantic import Field

from celery_sagas import Context, Message, Saga, on_timeout, starts

WINDOW = timedelta(days=30)
THRESHOLD = Decimal("300")
DISCOUNT = Decimal("0.10")
CENT = Decimal("0.01")


class OrderPlaced(Message):
    order: str
    account: str
    sub_account: str = ""
    amount: Decimal = Field(gt=0, decimal_places=2)


class OrderExpired(Message):
    amount: Decimal


class OrderPriced(Message):
    order: str
    discount: Decimal
    price: Decimal


def priced(order: OrderPlaced, recent_total: Decimal) -> OrderPriced:
    rate = DISCOUNT if recent_total > THRESHOLD else Decimal(0)
    discount = (order.amount * rate).quantize(CENT, ROUND_HALF_UP)
    return OrderPriced(order=order.order, discount=discount, price=order.amount - discount)


class PremiumCustomer(Saga, key="account"):
    """Sub-accounts may order at the same moment: an account handles one message at a time."""

    account: str
    total: Decimal = Decimal(0)

    @starts
    def ordered(self, message: OrderPlaced, ctx: Context) -> None:
        ctx.publish(priced(message, self.total))
        self.total += message.amount
        ctx.request_timeout(OrderExpired(amount=message.amount), delay=WINDOW)

    @on_timeout
    def expired(self, timeout: OrderExpired, ctx: Context) -> None:
        self.total -= timeout.amount
