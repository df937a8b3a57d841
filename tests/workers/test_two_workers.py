from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest

from examples.premium_customers.saga import OrderPlaced, PremiumCustomer
from tests.support.clocks import stopped_clock
from tests.support.servers import BROKERS
from tests.workers.billing import Issued, Paid, noted
from tests.workers.sites import billing_site, from_now


@pytest.fixture(scope="module", params=BROKERS)
def site(request):
    # With no retries, a lock conflict that was charged to a message would fail it.
    with billing_site(request.param, sagas_immediate_retries=0, sagas_retry_delays=[]) as site:
        for worker in [site.worker(wait=False), site.worker(wait=False)]:
            assert worker.ready()
        yield site


def test_exactly_the_unpaid_invoices_go_overdue_and_none_early(site):
    numbers = [f"A-{n}" for n in range(200)]
    paid_early, paid_later, unpaid = numbers[::4], numbers[2::4], numbers[1::2]
    due = {}

    for number in paid_early:
        site.sagas.send(Paid(number=number))
    for number in numbers:
        payment = [Paid(number=number)] if number in paid_later else []
        with stopped_clock(site.sagas) as now:
            due[number] = now + timedelta(seconds=4)
            site.sagas.send_many([Issued(number=number, due=due[number]), *payment])

    site.wait_until(lambda: len(noted(site, "overdue")) + len(noted(site, "paid")) >= 200)
    overdue = noted(site, "overdue")
    assert sorted(row.subject for row in overdue) == sorted(unpaid)
    assert sorted(row.subject for row in noted(site, "paid")) == sorted(paid_early + paid_later)
    assert [row for row in overdue if row.at < due[row.subject].timestamp()] == []
    assert site.sagas.timeouts.list(saga="Invoice") == []
    assert site.sagas.failed.list() == []


def test_concurrent_orders_get_exactly_the_discounts_due_and_expire_to_zero(site):
    orders = [
        OrderPlaced(order=f"O-{n}", account="acme", sub_account=f"S-{n % 6}", amount=Decimal(100))
        for n in range(60)
    ]
    with ThreadPoolExecutor(6) as senders:
        list(senders.map(site.sagas.send, orders))

    site.wait_until(lambda: len(noted(site, "priced")) >= 60)
    discounts = sorted(Decimal(row.text) for row in noted(site, "priced"))
    assert discounts == [0] * 4 + [10] * 56
    assert site.sagas.state(PremiumCustomer, "acme").total == 6000

    together = from_now(seconds=1)
    for timeout in site.sagas.timeouts.list(saga="PremiumCustomer", limit=100):
        site.sagas.timeouts.reschedule(timeout.id, at=together)

    site.wait_until(lambda: not site.sagas.timeouts.list(saga="PremiumCustomer"))
    assert site.sagas.state(PremiumCustomer, "acme").total == 0
    assert site.sagas.failed.list() == []
