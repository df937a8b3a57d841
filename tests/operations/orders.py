"""An endpoint with calls, a child, lookups, a repeating timeout and a workflow."""

from datetime import timedelta

from celery import signature

from celery_sagas import (
    Flow,
    Message,
    Saga,
    TaskSucceeded,
    Unrecoverable,
    handles,
    on_timeout,
    starts,
    workflow,
)

SETTINGS = {"sagas_journal": "full", "sagas_limits": {"crm": {"concurrency": 1}}}
steps_run = []


class Placed(Message):
    id: str
    invoice: str | None = None


class Do(Message):
    id: str
    what: str


class Settled(Message):
    invoice: str


class Ship(Message):
    depot: str
    parcel: int


class Weekly(Message):
    pass


class Gossip(Message):
    text: str


class Applied(Message):
    loan: str


class Approved(Message):
    loan: str


class Order(Saga, key="id", lookups=("invoice",)):
    id: str
    invoice: str | None = None
    total: int = 0
    notes: list[str] = []

    @starts
    def placed(self, message: Placed, ctx):
        if message.invoice == "bad":
            raise Unrecoverable("no such invoice")
        self.invoice = message.invoice

    @handles
    def do(self, message: Do, ctx):
        self.notes.append(message.what)
        if message.what == "charge":
            undo = signature("refund", immutable=True)
            ctx.call(signature("charge"), undo=undo, timeout=600, on_success=self.charged)
        elif message.what == "sync":
            ctx.call(signature("sync"), limit="crm")
        elif message.what == "price":
            ctx.call(signature("price"), inline=True)
        elif message.what == "ship":
            ctx.call(Ship(depot=self.id, parcel=7))
        elif message.what == "remind":
            ctx.request_timeout(Weekly(), cron="0 9 * * MON", zone="Europe/Berlin")
        elif message.what == "fail":
            raise Unrecoverable("no way")

    @handles(by="invoice", key="invoice")
    def settled(self, message: Settled, ctx):
        ctx.complete()

    @on_timeout
    def weekly(self, timeout: Weekly, ctx):
        self.notes.append("weekly")

    def charged(self, outcome: TaskSucceeded[int], ctx):
        self.total = outcome.result


class Shipment(Saga, key=("depot", "parcel")):
    depot: str
    parcel: int

    @starts
    def ship(self, message: Ship, ctx):
        pass


def record(ctx, loan):
    steps_run.append(loan)


async def vet(flow):
    await flow.call(signature("score"))


@workflow(key="loan", receives=[Approved])
async def lending(flow: Flow, applied: Applied):
    await flow.step(record, applied.loan)
    await vet(flow)
    await flow.receive(Approved, timeout=timedelta(days=2), name="approval")
    flow.publish(Gossip(text="lent"))
