"""The campaign's application, with handlers that misbehave on request and a saga that calls."""

import ctypes
import os
import signal
import socket
import sys
import time
from typing import Any

import sqlalchemy as sa
from celery import exceptions, shared_task

from celery_sagas import Context, Saga, TaskSucceeded, handles, starts
from chaos import app as bank
from chaos.app import Counting, Item, Paid
from chaos.ledger import Entry
from chaos.server import HOST

_CONNECTION_ID = {
    "postgresql": "SELECT pg_backend_pid()",
    # MariaDB numbers connections from 1 again after a restart. The first part is its start time.
    "mysql": "SELECT concat(uuid_short() >> 24, '-', connection_id())",
}


class Act(Item):
    """Has its effect, and then does what the function of that name in this module does."""

    does: str


class Actor(Counting, Saga, key="saga"):
    saga: str
    steps: int = 0
    anything: Any = None

    @starts
    def act(self, message: Act, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)
        globals()[message.does](self, ctx)


def nothing(saga, ctx):
    pass


def wait_for_release(saga=None, ctx=None):
    traps = bank.RIG.traps
    traps.set("blocked")
    while not traps.is_set("release"):
        time.sleep(0.02)


def outlast_idle_limit(saga, ctx):
    time.sleep(bank.RIG.settings["sagas_idle_timeout"] + 0.5)


def send_mail(saga, ctx):
    bank.enqueue_mail(ctx)


def wait_then_send_mail(saga, ctx):
    wait_for_release()
    send_mail(saga, ctx)


def note_connection(saga, ctx):
    identity = ctx.session.scalar(sa.text(_CONNECTION_ID[ctx.session.get_bind().dialect.name]))
    bank.RIG.ledger.write(ctx.session, Entry("connection", str(identity), note=str(os.getpid())))


def send_mail_tomorrow(saga, ctx):
    ctx.enqueue(bank.mail.s("tomorrow").set(countdown=86_400))


def fail_once(saga, ctx):
    if bank.RIG.traps.springs(f"fail-{saga.saga}"):
        raise ValueError("not this time")


def kill_process(saga, ctx):
    os.kill(os.getpid(), signal.SIGKILL)


def segfault(saga, ctx):
    ctypes.string_at(0)


def exit_process(saga, ctx):
    sys.exit(0)


def recurse(saga, ctx):
    recurse(saga, ctx)


def raise_celery_control(saga, ctx):
    raise exceptions.Reject(requeue=True)


def raise_unprintable(saga, ctx):
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError("\x00\ud800")

    raise Unprintable


def keep_unstorable_state(saga, ctx):
    saga.anything = object()


def commit_session(saga, ctx):
    ctx.session.commit()


def commit_connection(saga, ctx):
    ctx.session.connection().commit()


def run_bad_sql(saga, ctx):
    ctx.session.execute(sa.text("SELECT * FROM no_such_table"))


def swallow_bad_sql(saga, ctx):
    """On PostgreSQL the transaction is aborted all the same."""
    try:
        run_bad_sql(saga, ctx)
    except sa.exc.DBAPIError:
        return


def break_deferred_constraint(saga, ctx):
    ctx.session.execute(sa.text("INSERT INTO checked_at_commit VALUES (1), (1)"))


def kill_own_connection(saga, ctx):
    postgresql = ctx.session.get_bind().dialect.name == "postgresql"
    kill = "SELECT pg_terminate_backend(pg_backend_pid())" if postgresql else "KILL connection_id()"
    ctx.session.execute(sa.text(kill))


def reach_another_database(saga, ctx):
    """The error is that of an outage, but not of the database that holds the message."""
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        url = sa.make_url(bank.RIG.database_url).set(port=unused.getsockname()[1])
        sa.create_engine(url).connect()


def check_payment(message: Paid, ctx: Context) -> None:
    if bank.RIG.traps.is_set("payments-fail"):
        bank.RIG.traps.set("payment-failed")
        raise ConnectionError("The bank does not answer.")


class Book(Item):
    inline: bool = False


class CallOff(Item):
    pass


class CalledOff(Item):
    pass


class Trip(Counting, Saga, key="saga"):
    saga: str
    steps: int = 0

    @starts
    def book(self, message: Book, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)
        ctx.call(
            reserve.s(self.saga), on_success="reserved", undo=release.s(), inline=message.inline
        )
        bank.RIG.ledger.write(ctx.session, Entry("enqueued", f"{self.saga}-reserve"))
        bank.RIG.ledger.write(ctx.session, Entry("sent", f"{self.saga}-reserved"))

    def reserved(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        self.record(ctx, "handled", f"{outcome.result}-reserved")

    @handles
    def call_off(self, message: CallOff, ctx: Context) -> None:
        self.record(ctx, "handled", message.item)
        event = CalledOff(item=f"{self.saga}-called-off", saga=self.saga)
        ctx.abort(then=event)
        bank.RIG.ledger.write(ctx.session, Entry("enqueued", f"{self.saga}-release"))
        bank.RIG.ledger.write(ctx.session, Entry("sent", event.item))


def called_off(message: CalledOff, ctx: Context) -> None:
    bank.RIG.ledger.write(ctx.session, Entry("handled", message.item))


@shared_task(bind=True, name="faults.reserve", acks_late=True)
def reserve(task, trip):
    bank.RIG.ledger.commit(Entry("ran", f"{trip}-reserve", note=task.request.id))
    return trip


@shared_task(bind=True, name="faults.release", acks_late=True)
def release(task, trip):
    bank.RIG.ledger.commit(Entry("ran", f"{trip}-release", note=task.request.id))


def build(rig):
    sagas = bank.build(rig)
    sagas.register(Actor)
    sagas.register(Trip)
    sagas.handler(check_payment)
    sagas.handler(called_off)
    return sagas
