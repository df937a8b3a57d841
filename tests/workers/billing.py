"""The app that these tests' workers run. Handlers note what they did in a table of the user's."""

import time

import sqlalchemy as sa
from pydantic import AwareDatetime

from celery_sagas import Context, Message, Saga, Unrecoverable, handles, on_timeout, starts
from examples.premium_customers.saga import OrderPriced, PremiumCustomer

notes = sa.Table(
    "notes",
    sa.MetaData(),
    sa.Column("kind", sa.String(20)),
    sa.Column("subject", sa.String(50)),
    sa.Column("text", sa.String(200)),
    sa.Column("at", sa.Double),
)


class Issued(Message):
    number: str
    due: AwareDatetime


class Paid(Message):
    number: str


class Check(Message):
    note: str = "original"


class Broken(Message):
    text: str
    hopeless: bool = False


class Stuck(Message):
    pass


class Invoice(Saga, key="number"):
    number: str

    @starts
    def issued(self, message: Issued, ctx: Context):
        ctx.request_timeout(Check(), at=message.due)

    @handles
    def paid(self, message: Paid, ctx: Context):
        note(ctx, "paid", self.number)
        ctx.complete()

    @on_timeout
    def overdue(self, timeout: Check, ctx: Context):
        note(ctx, "overdue", self.number, timeout.note)
        if timeout.note != "stay":
            ctx.complete()


def note(ctx, kind, subject, text=""):
    ctx.session.execute(
        notes.insert().values(kind=kind, subject=subject, text=text, at=time.time())
    )


def noted(site, kind, subject=None):
    query = notes.select().where(notes.c.kind == kind)
    with site.engine.connect() as connection:
        return [row for row in connection.execute(query) if subject in (None, row.subject)]


def register(sagas, app):
    sagas.register(Invoice)
    sagas.register(PremiumCustomer)

    @sagas.handler
    def priced(message: OrderPriced, ctx: Context):
        note(ctx, "priced", message.order, str(message.discount))

    @sagas.handler
    def broken(message: Broken, ctx: Context):
        raise (Unrecoverable if message.hopeless else RuntimeError)(f"broke on {message.text}")

    @sagas.handler(time_limit=0.3, attempts=1)
    def stuck(message: Stuck, ctx: Context):
        while True:
            time.sleep(0.05)

    @app.task(name="shout", shared=False)
    def shout(text):
        print(text.upper())
