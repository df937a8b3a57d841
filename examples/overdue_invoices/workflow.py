"""The same story as a workflow. Register it in place of the class."""

from datetime import timedelta

from celery_sagas import Flow, workflow
from examples.overdue_invoices.saga import (
    GRACE,
    InvoiceIssued,
    InvoiceOverdue,
    InvoicePaid,
    PaymentTermsChanged,
)


@workflow(key="number", receives=[InvoicePaid, PaymentTermsChanged])
async def overdue_invoice(flow: Flow, issued: InvoiceIssued) -> None:
    grace = GRACE.get(issued.country, timedelta(0))
    news: InvoiceIssued | PaymentTermsChanged | InvoicePaid | None = issued
    while isinstance(news, InvoiceIssued | PaymentTermsChanged):
        news = await flow.first(
            flow.receive(InvoicePaid, timeout=news.due + grace, name="payment"),
            flow.receive(PaymentTermsChanged),
        )
    if news is None:
        flow.publish(InvoiceOverdue(number=issued.number))
