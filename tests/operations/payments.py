"""An endpoint whose sagas take money."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

from celery import signature

from celery_sagas import (
    CallFailed,
    Flow,
    Message,
    Saga,
    Unrecoverable,
    handles,
    on_timeout,
    starts,
    workflow,
)

SETTINGS = {"sagas_early_wait": 3600}


class Bought(Message):
    id: str


class Ordered(Message):
    id: str


class Napped(Message):
    id: str


@dataclass
class Line:
    price: Decimal


class Opened(Message):
    id: str
    amount: Decimal = Decimal(0)
    lines: list[Line] = []
    rate: float = 0
    count: int = 0
    extra: Any = None


class Credited(Message):
    id: str
    amount: Decimal


class Interest(Message):
    amount: Decimal


class Account(Saga, key="id"):
    id: str
    amount: Decimal = Decimal(0)
    opened: Opened | None = None

    @starts
    def open(self, message: Opened, ctx):
        self.amount, self.opened = message.amount, message
        ctx.request_timeout(Interest(amount=1), delay=timedelta(days=9), name=f"due-{self.id}")

    @handles
    def credit(self, message: Credited, ctx):
        if message.amount < 0:
            raise Unrecoverable("a credit cannot be negative")
        self.amount = message.amount

    @on_timeout
    def interest(self, timeout: Interest, ctx):
        self.amount = timeout.amount


@workflow(key="id")
async def buying(flow: Flow, bought: Bought):
    charge = signature("charge", args=[bought.id], kwargs={"db": "pg://app:hunter2@db"})
    try:
        paid = await flow.call(
            charge.set(queue="money"), returns=Decimal, undo=signature("refund"), timeout=600
        )
    except CallFailed:
        paid = None
    flow.set(paid=paid)
    await flow.sleep(timedelta(days=9))


@workflow(key="id")
async def napping(flow: Flow, napped: Napped):
    await flow.sleep(timedelta(days=9))


@workflow(key="id")
async def ordering(flow: Flow, ordered: Ordered):
    await flow.call(signature("charge"))
