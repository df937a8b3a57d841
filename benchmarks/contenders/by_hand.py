"""What teams write themselves: a Celery task and an ORM transaction for each message.

It has no outbox, no deduplication, no history and no sweeper for far timeouts, so it does less
work than a saga, and loses a timeout if a worker dies between its commit and its publish.
"""

from datetime import datetime, timedelta, timezone

from sqlalchemy import DateTime
from sqlalchemy.orm import Mapped, Session, mapped_column, sessionmaker

from benchmarks.contenders import Stored, tables
from benchmarks.contenders.celery_app import app, is_near, trial, worker_command
from benchmarks.contenders.orm import Base, LedgerEntry
from benchmarks.marks import mark

__all__ = ["app", "worker_command"]

app.conf.task_acks_late = True
sessions = sessionmaker(tables.engine)


class Invoice(Base):
    __tablename__ = "invoices"
    number: Mapped[str] = mapped_column(primary_key=True)
    due: Mapped[datetime | None] = mapped_column(DateTime(timezone=True), index=True)


class Account(Base):
    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    orders: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    number: Mapped[str] = mapped_column(primary_key=True)
    account: Mapped[str]
    expires: Mapped[datetime] = mapped_column(DateTime(timezone=True), index=True)


def effect(session: Session, number: str) -> None:
    if "effect" in trial.options:
        session.add(LedgerEntry(number=number))


@app.task
def issued(number: str, due: datetime, alert: bool) -> None:
    mark("issued", number)
    with sessions.begin() as session:
        session.add(Invoice(number=number, due=due))
        effect(session, number)
    if is_near(due):
        overdue.apply_async((number, alert), eta=due)


@app.task(bind=True, max_retries=None)
def paid(task, number: str) -> None:
    with sessions.begin() as session:
        invoice = session.get(Invoice, number, with_for_update=True)
        if invoice is None:
            raise task.retry(countdown=0.05)
        mark("paid", number)
        invoice.due = None
        effect(session, number)


@app.task
def overdue(number: str, alert: bool) -> None:
    with sessions.begin() as session:
        invoice = session.get_one(Invoice, number, with_for_update=True)
        if invoice.due is None:
            return
        mark("overdue", number)
        invoice.due = None
        if alert:
            session.add(LedgerEntry(number=number))
            session.flush()
            mark("alert", number)


@app.task
def ordered(name: str, number: str) -> None:
    with sessions.begin() as session:
        session.get_one(Account, name, with_for_update=True).orders += 1
        mark("ordered", number)
        expires = datetime.now(timezone.utc) + timedelta(days=30)
        session.add(Order(number=number, account=name, expires=expires))


def prepare() -> None:
    Base.metadata.create_all(tables.engine)
    with sessions.begin() as session:
        session.add(Account(name="hot", orders=0))


def issue(number: str, due: datetime, alert: bool = False) -> None:
    issued.delay(number, due, alert)


def pay(number: str) -> None:
    paid.delay(number)


def order(account: str, number: str) -> None:
    ordered.delay(account, number)


def stored() -> Stored:
    waiting = tables.count("invoices WHERE due IS NOT NULL") + tables.count("orders")
    return Stored(waiting, tables.count("invoices WHERE due IS NULL"), tables.written())
