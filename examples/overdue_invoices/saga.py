"""An invoice is overdue unless it is paid by its due time. Italian customers get 20 more days."""

from datetime import datetime, timedelta

from pydantic import AwareDatetime

from celery_sagas import Context, Message, Saga, handles, on_timeout, starts

GRACE = {"IT": timedelta(days=20)}


class InvoiceIssued(Message):
    number: str
    due: AwareDatetime
    country: str


class PaymentTermsChanged(Message):
    number: str
    due: AwareDatetime


class InvoicePaid(Message):
    number: str


class CheckPayment(Message):
    pass


class InvoiceOverdue(Message):
    number: str


class OverdueInvoice(Saga, key="number"):
    number: str
    country: str = ""

    @starts
    def issued(self, message: InvoiceIssued, ctx: Context) -> None:
        self.country = message.country
        ctx.request_timeout(CheckPayment(), at=self.deadline(message.due), name="payment")

    @handles
    def terms_changed(self, message: PaymentTermsChanged, ctx: Context) -> None:
        ctx.reschedule_timeout(name="payment", at=self.deadline(message.due))

    @handles
    def paid(self, message: InvoicePaid, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def overdue(self, timeout: CheckPayment, ctx: Context) -> None:
        ctx.publish(InvoiceOverdue(number=self.number))
        ctx.complete()

    def deadline(self, due: datetime) -> datetime:
        return due + GRACE.get(self.country, timedelta(0))
