"""The same story as a workflow, which ends after 30 days with no order."""

from datetime import datetime
from decimal import Decimal

from celery_sagas import Flow, Message, workflow
from examples.premium_customers.saga import WINDOW, OrderPlaced, priced

ORDERS_PER_RECORD = 1000
Recent = list[tuple[datetime, Decimal]]


class Continued(Message):
    """A busy account never ends, so now and then it restarts with just its recent orders."""

    account: str
    recent: Recent


@workflow(key="account", receives=[OrderPlaced])
async def premium_customer(flow: Flow, start: OrderPlaced | Continued) -> None:
    recent = start.recent if isinstance(start, Continued) else take(flow, start, [])
    for _ in range(ORDERS_PER_RECORD):
        order = await flow.receive(OrderPlaced, timeout=WINDOW, name="no orders")
        if order is None:
            return
        recent = take(flow, order, recent)
    flow.restart(Continued(account=start.account, recent=recent))


def take(flow: Flow, order: OrderPlaced, earlier: Recent) -> Recent:
    recent = [(at, amount) for at, amount in earlier if at + WINDOW > flow.now]
    flow.publish(priced(order, sum((amount for _, amount in recent), Decimal(0))))
    return [*recent, (flow.now, order.amount)]
