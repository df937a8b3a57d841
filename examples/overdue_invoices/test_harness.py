from datetime import timedelta

import pytest

from examples.overdue_invoices.app import alert, alert_accounts
from examples.overdue_invoices.saga import (
    InvoiceIssued,
    InvoiceOverdue,
    InvoicePaid,
    OverdueInvoice,
    PaymentTermsChanged,
)
from examples.overdue_invoices.workflow import overdue_invoice

DAY = timedelta(days=1)


@pytest.fixture(params=[OverdueInvoice, overdue_invoice], ids=["class", "workflow"])
def harness(saga_harness, request):
    return saga_harness(request.param, alert)


def issue(harness, country="DE"):
    harness.send(InvoiceIssued(number="A-1", due=harness.now + 30 * DAY, country=country))


@pytest.mark.parametrize(("country", "days"), [("DE", 30), ("IT", 50)])
def test_an_unpaid_invoice_raises_an_alert_at_its_deadline(harness, country, days):
    issue(harness, country)

    harness.advance(days * DAY - timedelta(seconds=1))
    assert harness.messages(InvoiceOverdue) == []
    harness.advance(timedelta(seconds=1))

    assert harness.messages(InvoiceOverdue) == [InvoiceOverdue(number="A-1")]
    assert [(task.name, task.args) for task in harness.tasks] == [(alert_accounts.name, ("A-1",))]
    assert harness.instances.list(status="live") == []


def test_a_paid_invoice_is_never_overdue(harness):
    issue(harness)
    harness.advance(29 * DAY)

    harness.send(InvoicePaid(number="A-1"))
    harness.advance(365 * DAY)

    assert harness.messages(InvoiceOverdue) == []


def test_new_terms_move_the_deadline(harness):
    issue(harness, "IT")

    harness.send(PaymentTermsChanged(number="A-1", due=harness.now + 60 * DAY))

    assert [timeout.due_at for timeout in harness.timeouts] == [harness.now + 80 * DAY]


def test_a_payment_made_in_time_counts_though_the_workers_were_down(harness):
    issue(harness)
    harness.advance(29 * DAY)

    with harness.outage(3 * DAY):
        harness.send(InvoicePaid(number="A-1"))

    assert harness.instances.list(status="live") == []
    assert harness.messages(InvoiceOverdue) == []
