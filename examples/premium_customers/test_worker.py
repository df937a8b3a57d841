import re
from decimal import Decimal

import pytest

from examples.premium_customers.saga import OrderPlaced, PremiumCustomer

pytestmark = pytest.mark.slow


def test_the_discount_starts_past_300_and_orders_expire(deploy, sqlite_url, any_broker_url):
    site = deploy(
        "examples.premium_customers.saga",
        sqlite_url,
        any_broker_url,
        sagas_shorten={"OrderExpired": 1},
    )
    sagas = site.sagas
    sagas.send_many(
        OrderPlaced(order=f"O-{n}", account="acme", sub_account=f"team-{n}", amount=Decimal(100))
        for n in range(5)
    )

    worker = site.worker(app="examples.premium_customers.app")

    def prices():
        return dict(re.findall(r"Order (\S+) costs (\S+)", worker.logs()))

    site.wait_until(lambda: len(prices()) == 5)
    assert sorted(prices().values()) == ["$100.00"] * 4 + ["$90.00"]
    site.wait_until(lambda: sagas.state(PremiumCustomer, "acme").total == 0)
