"""The invoice and the account as sagas, and the senders that Django and plain Celery share."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from benchmarks.contenders import Stored, tables
from benchmarks.marks import mark
from benchmarks.trial import current
from celery_sagas import Context, Message, Saga, Sagas, handles, on_timeout, starts

Effect = Callable[[Context, str], None]
effects: dict[str, Effect] = {}
"""Ways to write to the application's tables; the trial's "effect" option picks one."""


def effect(ctx: Context, number: str) -> None:
    if name := current().options.get("effect"):
        effects[name](ctx, number)


class InvoiceIssued(Message):
    number: str
    due: datetime
    alert: bool = False
    pause: float = 0


class InvoicePaid(Message):
    number: str


class CheckPayment(Message):
    alert: bool


class InvoiceOverdue(Message):
    number: str


class Invoice(Saga, key="number", **current().options.get("keywords", {})):
    number: str

    @starts
    def issued(self, message: InvoiceIssued, ctx: Context) -> None:
        mark("issued", self.number)
        ctx.request_timeout(CheckPayment(alert=message.alert), at=message.due)
        effect(ctx, self.number)
        if message.pause:
            time.sleep(message.pause)

    @handles
    def paid(self, message: InvoicePaid, ctx: Context) -> None:
        mark("paid", self.number)
        effect(ctx, self.number)
        ctx.complete()

    @on_timeout
    def overdue(self, timeout: CheckPayment, ctx: Context) -> None:
        mark("overdue", self.number)
        if timeout.alert:
            ctx.publish(InvoiceOverdue(number=self.number))
        ctx.complete()


class OrderPlaced(Message):
    account: str
    number: str
    timeouts: int = 1
    name: str | None = None


class OrderExpired(Message):
    number: str


class Account(Saga, key="account"):
    account: str
    orders: int = 0

    @starts
    def placed(self, message: OrderPlaced, ctx: Context) -> None:
        mark("ordered", message.number)
        self.orders += 1
        for _ in range(message.timeouts):
            expired = OrderExpired(number=message.number)
            ctx.request_timeout(expired, delay=timedelta(days=30), name=message.name)

    @on_timeout
    def expired(self, timeout: OrderExpired, ctx: Context) -> None:
        self.orders -= 1


def write_alert(message: InvoiceOverdue, ctx: Context) -> None:
    ctx.session.execute(tables.ledger.insert(), {"number": message.number})
    mark("alert", message.number)


def register(sagas: Sagas) -> None:
    sagas.register(Invoice)
    sagas.register(Account)
    sagas.handler(write_alert)


def has_rows(table: str) -> bool:
    return bool(tables.count(f"(SELECT 1 FROM celery_sagas_{table} LIMIT 1) AS one"))


def stored() -> Stored | None:
    """None while messages or reports are unfinished, which spares counting a million rows."""
    if has_rows("messages") or has_rows("tasks WHERE kind = 'raw'"):
        return None
    finished = tables.count("celery_sagas_sagas WHERE status = 'completed'")
    return Stored(tables.count("celery_sagas_timeouts"), finished, tables.written())
