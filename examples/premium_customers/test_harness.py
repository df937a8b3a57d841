from datetime import timedelta
from decimal import Decimal

import pytest

from examples.premium_customers.saga import OrderPlaced, OrderPriced, PremiumCustomer


@pytest.fixture
def harness(saga_harness):
    return saga_harness(PremiumCustomer)


def price_of(harness, amount, account="acme"):
    harness.send(OrderPlaced(order="O-1", account=account, amount=Decimal(amount)))
    return harness.messages(OrderPriced)[-1].price


@pytest.mark.parametrize(("total", "price"), [("300.00", 100), ("300.01", 90)])
def test_the_discount_starts_past_300(harness, total, price):
    harness.given(PremiumCustomer(account="acme", total=Decimal(total)))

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

    assert harness.state(PremiumCustomer, "acme").total == 110
    assert price_of(harness, 10) == 10
