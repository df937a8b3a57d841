"""The invoice's app, with sagas that answer questions, are found by a lookup, and keep order."""

from benchmarks.contenders.sagas import (
    app,
    engine,
    issue,
    pay,
    prepare,
    sagas,
    stored,
    worker_command,
)
from benchmarks.marks import mark
from celery_sagas import Context, Message, Saga, handles, starts

__all__ = ["app", "engine", "issue", "pay", "prepare", "stored", "worker_command"]


class Question(Message):
    number: str


class Answer(Message):
    number: str


@sagas.register
class Desk(Saga, key="number"):
    number: str

    @starts
    def asked(self, message: Question, ctx: Context) -> None:
        ctx.reply(Answer(number=self.number))


class Shipped(Message):
    number: str


class Scanned(Message):
    code: str


@sagas.register
class Parcel(Saga, key="number", lookups=("code",), ordered=True):
    number: str
    code: str | None = None
    scans: int = 0

    @starts
    def shipped(self, message: Shipped, ctx: Context) -> None:
        mark("begun", self.number)
        self.code = code_of(self.number)

    @handles(by="code", key="code")
    def scanned(self, message: Scanned, ctx: Context) -> None:
        mark("done", self.number)
        self.scans += 1


def code_of(number: str) -> str:
    return f"P-{number}"


def ask(number: str) -> str:
    return sagas.ask(Question(number=number), Answer).number
