"""An application that the release and this code both run, noting which of them did what.

Work that carries `not_on` is put off by that side for as long as it takes, so that it is still
unfinished, and of that side's writing, whenever the other side takes over.
"""

import os
import sys
from functools import cache
from pathlib import Path

import sqlalchemy as sa
from celery import signature

from celery_sagas import (
    Context,
    Message,
    Saga,
    TaskSucceeded,
    Unrecoverable,
    handles,
    on_timeout,
    starts,
)

TREES_VARIABLE = "SAGAS_TEST_TREES"
SIDES = ("released", "new")
DEEDS = "CREATE TABLE deeds (deed VARCHAR(80), side VARCHAR(20))"
_INSERT = sa.text("INSERT INTO deeds VALUES (:deed, :side)")


@cache
def side() -> str:
    """Which code this process runs, judged by where all its celery_sagas modules came from."""
    files = [
        Path(module.__file__)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "celery_sagas"
    ]
    for name, tree in zip(SIDES, os.environ[TREES_VARIABLE].split(os.pathsep), strict=True):
        if all(file.is_relative_to(Path(tree, "celery_sagas")) for file in files):
            return name
    raise RuntimeError(f"This process mixes two versions: {files}")


class Begin(Message):
    name: str
    plan: str = "nothing"
    not_on: str = ""


class Note(Message):
    name: str
    text: str
    not_on: str = ""


class Due(Message):
    text: str = "fired"


class Undone(Message):
    name: str


def record(transaction, deed: str) -> None:
    transaction.execute(_INSERT, {"deed": deed, "side": side()})


def task_for(where: str, name: str, *args: str):
    """A task that only one side's worker consumes."""
    return signature(name, args, queue=f"{os.environ['SAGAS_TEST_ENDPOINT']}.{where}")


class Case(Saga, key="name"):
    name: str
    not_on: str = ""
    steps: int = 0

    def did(self, ctx: Context, what: str) -> None:
        self.steps += 1
        record(ctx.session, f"{self.name} {what}")

    def other_side(self) -> str:
        return next(each for each in SIDES if each != self.not_on)

    @starts
    def begun(self, message: Begin, ctx: Context) -> None:
        self.not_on = message.not_on
        self.did(ctx, "begun")
        if message.plan == "timeout":
            ctx.request_timeout(Due(), delay=1)
        elif message.plan == "far timeouts":
            ctx.request_timeout(Due(), delay=86_400, name="moved")
            ctx.request_timeout(Due(), delay=86_400, name="cancelled")
        elif message.plan == "call":
            self.book(ctx, "room", self.other_side(), "booked")
        elif message.plan == "outcome":
            self.book(ctx, "room", side(), "booked")
        elif message.plan == "undo":
            self.book(ctx, "flight", side(), "flight_booked")

    @handles
    def noted(self, message: Note, ctx: Context) -> None:
        if message.not_on == side():
            raise (Unrecoverable if message.text == "parked" else RuntimeError)("Not here.")
        self.did(ctx, message.text)
        if message.text == "changed":
            ctx.reschedule_timeout(name="moved", delay=0)
            ctx.cancel_timeout(name="cancelled")
        elif message.text.startswith("tick"):
            ctx.request_timeout(Due(text=f"{message.text} fired"), delay=0.1)

    @on_timeout
    def due(self, timeout: Due, ctx: Context) -> None:
        if self.not_on == side():
            ctx.request_timeout(timeout, delay=1)
        else:
            self.did(ctx, timeout.text)

    def book(self, ctx: Context, what: str, where: str, then: str) -> None:
        task = task_for(where, "book", f"{self.name} {what}")
        ctx.call(task, on_success=then, undo=task_for(self.other_side(), "cancel"), timeout=3600)

    def booked(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        if self.not_on == side():
            raise RuntimeError("Not here.")
        self.give_up(outcome, ctx)

    def flight_booked(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        self.book(ctx, "room", side(), "give_up")

    def give_up(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        self.did(ctx, "aborted")
        ctx.abort(then=Undone(name=self.name))


def undone(message: Undone, ctx: Context) -> None:
    record(ctx.session, f"{message.name} undone")


def register(sagas, app):
    sagas.register(Case)
    sagas.handler(undone)
    engine = sa.create_engine(app.conf.sagas_database_url, poolclass=sa.NullPool)

    @app.task(name="book", shared=False)
    def book(booking):
        with engine.begin() as connection:
            record(connection, f"{booking} booked")
        return booking

    @app.task(name="cancel", shared=False)
    def cancel(booking):
        with engine.begin() as connection:
            record(connection, f"{booking} cancelled")
