"""The campaign's application: the bank, and a shop that uses calls, order, lookups and workflows.

No call has a `timeout=`, so only leases can bring back a task that a fault has lost.
"""

import time
import uuid
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa
from celery import shared_task

from celery_sagas import (
    Abort,
    Context,
    Flow,
    Message,
    Saga,
    Sagas,
    TaskFailed,
    TaskSucceeded,
    handles,
    on_timeout,
    starts,
)
from celery_sagas.store.tables import tasks
from chaos import app as bank
from chaos import documents, errands, inline, quotas
from chaos.app import Counting, Due, Item
from chaos.checker import PLACES, PLACES_PER_SHARE
from chaos.ledger import Entry, until_done
from chaos.rig import Rig

SETTINGS = {
    "sagas_call_lease": 2,
    "sagas_limits": {
        "stock": {"concurrency": PLACES, "concurrency_per_share": PLACES_PER_SHARE},
        "api": quotas.LIMIT,
    },
}

# How many a workflow asks for at once, so that a worker can lease a group of inline calls.
SQUARES = 4

_RUNNING = (
    sa.select(tasks.c.share, sa.func.count())
    .where(tasks.c.limit_name == "stock", tasks.c.state == "running")
    .group_by(tasks.c.share)
)


class Purchase(Message):
    saga: str
    tenant: str
    is_declined: bool


class Placed(Purchase):
    # If set, the order is aborted this many seconds in, whatever it is waiting for.
    regret: float | None


class Checkout(Purchase):
    number: int


class Approved(Message):
    saga: str
    by: str


class Pack(Message):
    saga: str


class Aborted(Message):
    saga: str


class Stumbling(Item):
    """If it stumbles, its first attempt fails, which gives later work the chance to pass it."""

    stumbles: bool = False

    def stumble(self) -> None:
        if self.stumbles and bank.RIG.traps.is_first(self.item):
            raise ValueError("stumbled")


class Line(Stumbling):
    pass


class Dispatched(Item):
    tracking: str
    term: float


class Scanned(Stumbling):
    """Finds its shipment by `tracking`. Only the ledger uses its `saga`."""

    tracking: str


class Order(Saga, key="saga"):
    """Reserves stock under a limit, has a child saga pack it, and charges for it."""

    saga: str
    is_declined: bool = False

    @starts
    def placed(self, message: Placed, ctx: Context) -> None:
        self.is_declined = message.is_declined
        if message.regret is not None:
            ctx.request_timeout(Due(item=self.saga), delay=message.regret)
        ctx.call(
            reserve.s(self.saga),
            undo=undo.si(self.saga, "reserve"),
            limit="stock",
            share=message.tenant,
            on_success=self.reserved,
        )

    def reserved(self, outcome: TaskSucceeded, ctx: Context) -> None:
        ctx.call(Pack(saga=self.saga), undo=undo.si(self.saga, "label"), on_success=self.packed)

    def packed(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        ctx.call(
            charge.s(self.saga, outcome.result, self.is_declined),
            undo=undo.si(self.saga, "charge"),
            on_success=self.charged,
            on_failure=self.declined,
            inline=True,
        )

    def charged(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        finish(ctx, self.saga, outcome.result)
        ctx.complete()

    def declined(self, failure: TaskFailed, ctx: Context) -> None:
        ctx.abort(then=Aborted(saga=self.saga))

    @on_timeout
    def regretted(self, timeout: Due, ctx: Context) -> None:
        bank.RIG.ledger.write(ctx.session, Entry("regretted", self.saga))
        ctx.abort(then=Aborted(saga=self.saga))


class Parcel(Saga, key="saga"):
    saga: str

    @starts
    def pack(self, message: Pack, ctx: Context) -> None:
        ctx.call(
            label.s(self.saga),
            undo=undo.si(self.saga, "label"),
            on_success=self.labelled,
            inline=self.saga[-1] in "01234",
        )

    def labelled(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        ctx.complete(result=outcome.result)


async def checkout(flow: Flow, start: Checkout) -> None:
    """Its result is made of what each kind of await gave it."""
    saga = start.saga
    ticket = await flow.step(draw_ticket, saga)
    release = undo.si(saga, "reserve")
    await flow.call(reserve.s(saga), undo=release, limit="stock", share=start.tenant)
    parcel, *squares = await flow.gather(
        flow.call(Pack(saga=saga), undo=undo.si(saga, "label")),
        *(flow.call(square.s(start.number + more), inline=more > 0) for more in range(SQUARES)),
    )
    squares.append(await flow.call(square.s(start.number + SQUARES), inline=True))
    approval = await flow.receive(Approved)
    await flow.sleep(0.1)
    if start.is_declined:
        raise Abort("declined", then=Aborted(saga=saga))
    await flow.step(finish, saga, f"{ticket} {parcel} {squares} {approval.by}")


def draw_ticket(ctx: Context, saga: str) -> str:
    """A new one each time, so that a result shows which run of the step it came from."""
    ticket = uuid.uuid4().hex[:8]
    bank.RIG.ledger.write(ctx.session, Entry("stepped", saga, note=ticket))
    bank.RIG.traps.kill_child_if("kill-child")
    return ticket


def finish(ctx: Context, saga: str, result: str) -> None:
    bank.RIG.ledger.write(ctx.session, Entry("ended", saga, note=result))


def aborted(message: Aborted, ctx: Context) -> None:
    finish(ctx, message.saga, "aborted")


class Statement(Counting, Saga, key="saga"):
    saga: str
    steps: int = 0

    @starts(attempts=2)
    def line(self, message: Line, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)
        message.stumble()


class Shipment(Counting, Saga, key="saga", lookups=("tracking",)):
    saga: str
    steps: int = 0
    tracking: str | None = None

    @starts
    def dispatched(self, message: Dispatched, ctx: Context) -> None:
        self.tracking, due = message.tracking, ctx.now + timedelta(seconds=message.term)
        ctx.request_timeout(Due(item=message.item), at=due)
        self.record(ctx, "handled", message.item, due)

    @handles(by="tracking", key="tracking", attempts=2)
    def scanned(self, message: Scanned, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)
        message.stumble()

    @on_timeout
    def late(self, timeout: Due, ctx: Context) -> None:
        self.record(ctx, "fired", timeout.item)


@shared_task(name="chaos.reserve")
def reserve(saga: str) -> None:
    time.sleep(0.1)  # Long enough for others to join it.
    live = _RUNNING.where(tasks.c.held_until > datetime.now(timezone.utc))
    shares = [count for _, count in until_done(lambda: bank.RIG.ledger.rows(live))]
    _did(saga, "reserve", Entry("counted", saga, note=" ".join(map(str, shares))))


@shared_task(name="chaos.label")
def label(saga: str) -> str:
    _did(saga, "label")
    return f"label-{saga}"


@shared_task(name="chaos.charge", throws=(ValueError,))
def charge(saga: str, parcel: str, is_declined: bool) -> str:
    if is_declined:
        raise ValueError("declined")
    _did(saga, "charge")
    return f"paid {parcel}"


@shared_task(name="chaos.square")
def square(number: int) -> int:
    return number * number


@shared_task(name="chaos.undo")
def undo(saga: str, what: str) -> None:
    bank.RIG.traps.kill_child_if("kill-task")
    until_done(lambda: bank.RIG.ledger.commit(Entry("undid", what, saga)))


def _did(saga: str, what: str, *more: Entry) -> None:
    until_done(lambda: bank.RIG.ledger.commit(Entry("did", what, saga), *more))
    bank.RIG.traps.kill_child_if("kill-task")


def build(rig: Rig) -> Sagas:
    sagas = bank.build(replace(rig, settings=SETTINGS | rig.settings))
    for saga in Order, Parcel, Statement, Shipment, quotas.Request:
        sagas.register(saga)
    sagas.workflow(key="saga", receives=[Approved])(checkout)
    sagas.handler(aborted)
    sagas.handler(documents.edited)
    errands.register(sagas)
    inline.watch()
    return sagas
