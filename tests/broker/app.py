"""An app whose base class, hooks and errors are as awkward as a real one's can be."""

import threading
import time
from contextvars import ContextVar

from celery import Signature, Task

from celery_sagas import Message, Saga, TaskFailed, TaskSucceeded, starts
from tests.tasks.work import Journal

tenant = ContextVar("tenant", default=None)


class TenantTask(Task):
    """Sets a context up, retries any error, and refuses tasks that it has not heard of."""

    autoretry_for = (Exception,)
    expires = -1

    def before_start(self, task_id, args, kwargs):
        if self.name not in ("celery_sagas.wake", "answer", "fail"):
            raise LookupError(f"{self.name} has no tenant")

    def __call__(self, *args, **kwargs):
        tenant.set("acme")
        return super().__call__(*args, **kwargs)


class Declined(Exception):
    """Pickle calls this with one argument, so it cannot be loaded."""

    def __init__(self, card, reason):
        super().__init__(f"{card} {reason}")


class Locked(RuntimeError):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()


class Speechless(Exception):
    def __str__(self):
        raise ValueError


def local_error(text):
    class Local(KeyError):
        pass

    return Local(text)


ERRORS = {
    "Declined": lambda: Declined("card 7", "has expired"),
    "Locked": lambda: Locked("card 7 is in use"),
    "Local": lambda: local_error("card 7"),
    "Speechless": Speechless,
}


class Ask(Message):
    key: str
    error: str | None = None


class Count(Message):
    left: int


class Hang(Message):
    pass


class Asker(Saga, key="key"):
    key: str
    tenant: str | None = None
    outcome: str | None = None

    @starts
    def ask(self, message: Ask, ctx):
        self.tenant = tenant.get()
        task = Signature("fail", [message.error]) if message.error else Signature("answer")
        ctx.call(task, on_success=self.answered, on_failure=self.failed)

    def answered(self, outcome: TaskSucceeded[str], ctx):
        self.outcome = outcome.result

    def failed(self, outcome: TaskFailed, ctx):
        self.outcome = outcome.error


def register(sagas, app):
    sagas.register(Asker)
    if app.conf.get("has_base_class"):
        app.Task = app.subclass_with_self(TenantTask)
    own = {"shared": False, "rate_limit": 0, "autoretry_for": (), "expires": None}

    @app.task(name="answer", ignore_result=True, **own)
    def answer():
        return "yes"

    @app.task(name="fail", ignore_result=True, store_errors_even_if_ignored=False, **own)
    def fail(name):
        raise ERRORS[name]()

    @sagas.handler
    def count(message: Count, ctx):
        Journal(app.conf.journal).add(f"count:{message.left}")
        if message.left:
            ctx.send(Count(left=message.left - 1), delay=0.1)

    @sagas.handler
    def hang(message: Hang, ctx):
        time.sleep(600)
