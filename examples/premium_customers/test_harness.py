from datetime import timedelta
from decimal import Decimal

import pytest

from examples.premium_customers import workflow
from examples.premium_customers.saga import OrderPlaced, OrderPriced, PremiumCustomer


@pytest.fixture(params=[PremiumCustomer, workflow.premium_customer], ids=["class", "workflow"])
def harness(saga_harness, request):
    return saga_harness(request.param)


def price_of(harness, amount, account="acme"):
    harness.send(OrderPlaced(order="O-1", account=account, amount=Decimal(amount)))
    return harness.messages(OrderPriced)[-1].price


@pytest.mark.parametrize(("total", "price"), [("300.00", 100), ("300.01", 90)])
def test_the_discount_starts_past_300(harness, total, price):
    price_of(harness, total)

    assert price_of(harness, 100) == price


def test_an_order_earns_no_discount_on_itself_or_for_other_accounts(harness):
    assert price_of(harness, 500) == 500
    assert price_of(harness, 100, account="other") == 100
    assert price_of(harness, 100) == 90


def test_each_order_counts_for_30_days(harness):
    price_of(harness, 250)
    harness.advance(timedelta(days=20))
    price_of(harness, 100)

    harness.advance(timedelta(days=9))
    assert price_of(harness, 10) == 9
    harness.advance(timedelta(days=1))

    assert price_of(harness, 10) == 10


def test_a_busy_accounts_workflow_restarts_and_keeps_its_total(saga_harness, monkeypatch):
    monkeypatch.setattr(workflow, "ORDERS_PER_RECORD", 2)
    harness = saga_harness(workflow.premium_customer)

    assert [price_of(harness, 100) for _ in range(6)] == [100, 100, 100, 100, 90, 90]
    harness.advance(timedelta(days=30))
    assert harness.instances.get(workflow.premium_customer, "acme").status == "completed"
