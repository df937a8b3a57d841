"""Every approver must agree. After three days, their manager decides in their place."""

from datetime import timedelta

from pydantic import Field

from celery_sagas import Context, Message, Rejected, Saga, handles, on_timeout, starts

PATIENCE = timedelta(days=3)


class Requested(Message):
    id: str = Field(pattern=r"^[\w-]{1,50}$")
    invoice: str = Field(min_length=1, max_length=50)
    approvers: list[str] = Field(min_length=1)
    manager: str


class Vote(Message):
    id: str
    user: str
    approve: bool = True


class Counted(Message):
    waiting_for: list[str]


class InvoiceVoided(Message):
    """From the accounting system, which knows nothing of our ids."""

    invoice_id: str


class Escalate(Message):
    manager: str


class Decided(Message):
    invoice: str
    approved: bool


class Approval(Saga, key="id", lookups=("invoice", "waiting_for")):
    id: str
    invoice: str = ""
    waiting_for: list[str] = []

    @starts
    def requested(self, message: Requested, ctx: Context) -> None:
        if not ctx.is_new:
            raise Rejected(f"Approval {self.id} is already under way.")
        self.invoice, self.waiting_for = message.invoice, sorted(set(message.approvers))
        ctx.request_timeout(Escalate(manager=message.manager), delay=PATIENCE, name="escalation")

    @handles(if_missing="ignore")
    def vote(self, message: Vote, ctx: Context) -> None:
        if message.user not in self.waiting_for:
            raise Rejected(f"No vote is awaited from {message.user}.")
        self.waiting_for.remove(message.user)
        if not (message.approve and self.waiting_for):
            self.waiting_for = []
            ctx.publish(Decided(invoice=self.invoice, approved=message.approve))
            ctx.complete()
        ctx.reply(Counted(waiting_for=self.waiting_for))

    @handles(by="invoice", key="invoice_id", if_missing="ignore")
    def voided(self, message: InvoiceVoided, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def escalate(self, timeout: Escalate, ctx: Context) -> None:
        self.waiting_for = [timeout.manager]
