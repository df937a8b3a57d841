from datetime import datetime, timedelta, timezone

import pytest

from examples.overdue_invoices.saga import InvoiceIssued, InvoicePaid, OverdueInvoice

pytestmark = pytest.mark.slow


def test_only_the_unpaid_invoice_raises_an_alert(deploy, sqlite_url, any_broker_url):
    site = deploy(
        "examples.overdue_invoices.saga",
        sqlite_url,
        any_broker_url,
        sagas_shorten={"CheckPayment": 1},
    )
    sagas = site.sagas
    due = datetime.now(timezone.utc) + timedelta(days=30)
    sagas.send(InvoiceIssued(number="A-1", due=due, country="DE"))
    sagas.send(InvoicePaid(number="A-1"))
    sagas.send(InvoiceIssued(number="A-2", due=due, country="IT"))

    worker = site.worker(app="examples.overdue_invoices.app")

    worker.wait_for_log("Invoice A-2 is overdue")
    assert sagas.state(OverdueInvoice, "A-1") is None
    assert sagas.timeouts.list() == []
    assert "Invoice A-1" not in worker.logs()
