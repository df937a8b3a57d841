"""The invoice and five steps that write rows as workflows, and one that never ends."""

from benchmarks.contenders import tables
from benchmarks.contenders.counting import STEPS, next_step
from benchmarks.contenders.processes import InvoiceIssued, InvoicePaid
from benchmarks.contenders.sagas import app, issue, pay, prepare, sagas, stored, worker_command
from benchmarks.marks import mark
from celery_sagas import Context, Flow, Message

__all__ = ["app", "issue", "pay", "prepare", "stored", "worker_command"]


@sagas.workflow(key="number", receives=[InvoicePaid])
async def invoice(flow: Flow, issued: InvoiceIssued) -> None:
    mark("issued", issued.number)
    paid = await flow.receive(InvoicePaid, timeout=issued.due)
    mark("paid" if paid else "overdue", issued.number)


class WriteRows(Message):
    number: str


def write_row(ctx: Context, done: int, number: str) -> int:
    ctx.session.execute(tables.ledger.insert(), {"number": number})
    return next_step(done, number)


@sagas.workflow(key="number")
async def five_rows(flow: Flow, message: WriteRows) -> None:
    done = 0
    for _ in range(STEPS):
        done = await flow.step(write_row, done, message.number)


class Open(Message):
    number: str


class Tick(Message):
    number: str
    wants_count: bool = False


class Ticks(Message):
    count: int


@sagas.workflow(key="number", receives=[Tick])
async def counter(flow: Flow, message: Open) -> None:
    count = 0
    while True:
        tick = await flow.receive(Tick)
        count += 1
        if tick.wants_count:
            flow.reply(Ticks(count=count))


def begin(process: str, number: str) -> None:
    sagas.send(WriteRows(number=number))
