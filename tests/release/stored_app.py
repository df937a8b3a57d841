"""A program written against the first release. Add to it, but change nothing in it."""

from celery import signature

from celery_sagas import (
    Message,
    Saga,
    TaskFailed,
    TaskSucceeded,
    Unrecoverable,
    handles,
    on_timeout,
    starts,
)

YEAR = 365 * 86_400
WAITS = {"waiting": 3600, "staged": 2, "failed": 0, "moved": 500 * YEAR, "cancelled": 500 * YEAR}
# Set while the stored rows are being made, so that some of them fail.
broken = False


class Begin(Message):
    name: str


class Note(Message):
    name: str
    text: str


class Due(Message):
    text: str = "due"


class Ask(Message):
    pass


class Answer(Message):
    pass


class Case(Saga, key="name"):
    name: str
    log: list[str] = []

    @starts
    def begun(self, message: Begin, ctx):
        if self.name in WAITS:
            ctx.request_timeout(Due(), delay=WAITS[self.name], name="due")
        elif self.name == "asks":
            ctx.send(Ask())
        elif self.name == "completed":
            ctx.complete()
        elif self.name == "parked":
            ctx.call(signature("echo", [self.name]), on_success="succeeded")
        elif self.name in ("calls", "answered", "refused", "aborts"):
            ctx.call(
                signature("echo", [self.name]),
                on_success="succeeded",
                on_failure="refused",
                undo=signature("echo"),
                timeout=500 * YEAR,
            )

    @handles
    def noted(self, message: Note, ctx):
        if broken and message.text in ("retrying", "failed"):
            raise (Unrecoverable if message.text == "failed" else RuntimeError)("Not yet.")
        self.log.append(message.text)

    @handles(reply=True)
    def answered(self, message: Answer, ctx):
        self.log.append("answer")

    @on_timeout
    def due(self, timeout: Due, ctx):
        if broken:
            raise Unrecoverable("Not yet.")
        self.log.append(timeout.text)

    def succeeded(self, outcome: TaskSucceeded[str], ctx):
        self.log.append(outcome.result)
        if self.name == "aborts":
            ctx.abort(then=Note(name="notes", text="undone"))

    def refused(self, outcome: TaskFailed, ctx):
        self.log.append("failure")


def answer(message: Ask, ctx):
    ctx.reply(Answer(), delay=60)


def register(sagas, app):
    sagas.register(Case)
    sagas.handler(answer)

    @app.task(name="echo", shared=False)
    def echo(value):
        return value

    @app.task(name="note", shared=False)
    def note(text):
        sagas.send(Note(name="notes", text=text))
