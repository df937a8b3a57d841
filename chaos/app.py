"""The application under test: accounts and invoices, which write every effect to the ledger."""

import time
import uuid
from datetime import datetime, timedelta
from typing import ClassVar

from celery import Celery, Task, shared_task
from celery.exceptions import Reject
from sqlalchemy.exc import OperationalError

from celery_sagas import Context, Message, Saga, Sagas, handles, on_not_found, on_timeout, starts
from chaos import mischief
from chaos.ledger import Entry
from chaos.rig import Rig

RIG: Rig  # Set once in each process: handlers have no other way to be given it.
SAGAS: Sagas


class Item(Message):
    item: str
    saga: str


class Deposit(Item):
    term: float


class Enquiry(Item):
    """Takes its turn at an account, and requests no timeout."""


class Forgery(Item):
    """Does all that a handler can do, then fails. It rolls its batch back."""


class Transfer(Item):
    """Writes to the ledger at once, so a neighbour's commit or rollback would take its row along.

    The guilty are of the same type as the innocent, so that they are claimed together.
    """

    does: str = ""


class Audit(Item):
    """Has its effects, and then hangs."""

    does: str


class Issued(Item):
    due: datetime


class Extended(Item):
    due: datetime


class Paid(Item):
    in_full: bool


class Overdue(Item):
    pass


class Due(Message):
    item: str


class Counting:
    """Numbers a saga's effects from its state: two handlers at once would take one number."""

    has_much_traffic: ClassVar[bool] = False

    def record(
        self,
        ctx: Context,
        event: str,
        item: str,
        due: datetime | None = None,
        at_once: bool = False,
    ) -> None:
        self.steps += 1
        entry = Entry(event, item, self.saga, self.steps, due and due.timestamp())
        at_commit = self.has_much_traffic and not at_once
        write = RIG.ledger.write_at_commit if at_commit else RIG.ledger.write
        write(ctx.session, entry)
        RIG.traps.kill_child_if("kill-child")
        RIG.traps.freeze_worker_if("freeze-worker")


class Account(Counting, Saga, key="saga", ordered=False):
    has_much_traffic: ClassVar[bool] = True

    saga: str
    steps: int = 0

    @starts
    def deposit(self, message: Deposit, ctx: Context) -> None:
        due = ctx.now + timedelta(seconds=message.term)
        if message.term:
            # Deposits mature together, twice a second, so timeouts are handled in batches.
            due += timedelta(microseconds=-due.microsecond % 500_000)
        ctx.request_timeout(Due(item=message.item), at=due)
        self.record(ctx, "handled", message.item, due)

    @starts
    def enquiry(self, message: Enquiry, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)

    @starts
    def forgery(self, message: Forgery, ctx: Context) -> None:
        ctx.request_timeout(Due(item=message.item), delay=0)
        self.record(ctx, "handled", message.item)
        enqueue_mail(ctx)
        raise ValueError("forged")

    @starts
    def transfer(self, message: Transfer, ctx: Context) -> None:
        due = ctx.now + timedelta(seconds=0.5)
        ctx.request_timeout(Due(item=message.item), at=due, name=message.item)
        if message.does in mischief.ENDINGS:
            # It writes no row: what it commits by itself is its own affair.
            self.steps += 1
            ctx.enqueue(mail.s(message.item))
            mischief.ENDINGS[message.does](ctx.session)
            return
        self.record(ctx, "handled", message.item, due, at_once=True)
        if message.does == mischief.SAVEPOINT:
            with ctx.session.begin_nested():
                cause_effects(ctx, f"{message.item}-kept")
            with ctx.session.begin_nested() as savepoint:
                cause_effects(ctx, f"{message.item}-undone")
                ctx.request_timeout(Due(item=f"{message.item}-undone"), delay=0)
                ctx.cancel_timeout(name=message.item)
                ctx.complete()
                savepoint.rollback()

    @handles(time_limit=1, attempts=2)
    def audit(self, message: Audit, ctx: Context) -> None:
        ctx.request_timeout(Due(item=message.item), delay=0)
        self.record(ctx, "handled", message.item, at_once=True)
        cause_effects(ctx, message.item)
        mischief.HANGS[message.does](ctx.session)

    @on_timeout
    def matured(self, timeout: Due, ctx: Context) -> None:
        self.record(ctx, "fired", timeout.item)


class Invoice(Counting, Saga, key="saga"):
    saga: str
    steps: int = 0
    is_waiting: bool = True

    @starts
    def issued(self, message: Issued, ctx: Context) -> None:
        ctx.request_timeout(Due(item=self.saga), at=message.due, name="due")
        self.record(ctx, "handled", message.item, message.due)

    @handles
    def extended(self, message: Extended, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)
        if self.is_waiting:
            ctx.reschedule_timeout(name="due", at=message.due)
            moved = Entry("moved", self.saga, self.saga, self.steps, message.due.timestamp())
            RIG.ledger.write(ctx.session, moved)

    @handles
    def paid(self, message: Paid, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)
        if self.is_waiting:
            RIG.ledger.write(ctx.session, Entry("cancelled", self.saga))
        if message.in_full:
            ctx.complete()
        elif self.is_waiting:
            ctx.cancel_timeout(name="due")
        self.is_waiting = False

    @on_timeout
    def overdue(self, timeout: Due, ctx: Context) -> None:
        self.is_waiting = False
        self.record(ctx, "fired", timeout.item)
        event = Overdue(item=f"{self.saga}-overdue", saga=self.saga)
        ctx.publish(event)
        RIG.ledger.write(ctx.session, Entry("sent", event.item))

    @on_not_found
    @classmethod
    def too_late(cls, message: Extended, ctx: Context) -> None:
        RIG.ledger.write(ctx.session, Entry("handled", message.item))


def chase(message: Overdue, ctx: Context) -> None:
    RIG.ledger.write(ctx.session, Entry("handled", message.item))
    enqueue_mail(ctx)


def cause_effects(ctx: Context, name: str) -> None:
    """Each with its row in the ledger, so one that outlives a rollback shows as uncommitted."""
    published, sent = (Overdue(item=f"{name}-{how}", saga=name) for how in ("published", "sent"))
    ctx.publish(published)
    SAGAS.send(sent, session=ctx.session)
    RIG.ledger.write(ctx.session, Entry("sent", published.item), Entry("sent", sent.item))
    enqueue_mail(ctx)


def enqueue_mail(ctx: Context) -> None:
    item = uuid.uuid4().hex
    ctx.enqueue(mail.s(item))
    RIG.ledger.write(ctx.session, Entry("enqueued", item))


@shared_task(bind=True, name="chaos.mail", acks_late=True, reject_on_worker_lost=True)
def mail(task: Task, item: str) -> None:
    try:
        RIG.ledger.commit(Entry("ran", item, note=task.request.id))
    except OperationalError as error:
        time.sleep(0.2)  # A rejected task comes straight back.
        raise Reject(error, requeue=True) from error


def build(rig: Rig) -> Sagas:
    global RIG, SAGAS
    RIG = rig
    app = Celery("bank", broker=rig.broker_url, set_as_current=False)
    # With no retries to spend, one attempt charged for an outage parks its message for good.
    no_retries = {"sagas_immediate_retries": 0, "sagas_retry_delays": ()}
    app.conf.update(no_retries | rig.settings, sagas_database_url=rig.database_url)
    SAGAS = sagas = Sagas(app)
    sagas.register(Account)
    sagas.register(Invoice)
    sagas.handler(chase)
    return sagas
