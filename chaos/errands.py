"""Tasks that replace themselves, retry or are cancelled, whether they were enqueued or called.

None asks Celery for late acknowledgement, so only our following can bring a lost one back.
"""

import time
from typing import Literal

from celery import Signature, Task, current_task, shared_task, signals

from celery_sagas import (
    Context,
    Message,
    RetryPolicy,
    Saga,
    Sagas,
    TaskFailed,
    TaskSucceeded,
    on_timeout,
    starts,
)
from chaos import app as bank
from chaos import inline
from chaos.app import Due, Item
from chaos.ledger import Entry, until_done

PAUSE = 0.25  # Seconds before each later run.

Kind = Literal["plain", "replaced", "chained", "retrying", "flaky"]
Use = Literal["enqueued", "called", "cancelled", "aborted"]


class Assigned(Item):
    kind: Kind
    use: Use
    retries: int
    # Seconds until it is cancelled or aborted, if that is its use.
    patience: float
    # If it is called: whether its first run is inline.
    inline: bool


class Stopped(Message):
    """It is published with a cancel, and so is handled after that was committed."""

    item: str


class Abandoned(Message):
    item: str


class Errand(Saga, key="saga"):
    saga: str
    use: str = ""
    call: str = ""

    @starts
    def assigned(self, message: Assigned, ctx: Context) -> None:
        self.use, item = message.use, self.saga
        task = TASKS[message.kind].s(item, message.retries)
        policy = RetryPolicy(message.retries + 1, PAUSE, backoff=1)
        retry = policy if message.kind == "flaky" else None
        if self.use == "enqueued":
            _write(ctx, Entry("handled", item), Entry("enqueued", item))
            ctx.enqueue(task, retry=retry)
            ctx.complete()
            return
        _write(ctx, Entry("handled", item), Entry("called", item))
        if self.use != "called":
            ctx.request_timeout(Due(item=item), delay=message.patience)
            if not message.inline:
                task.set(countdown=PAUSE)
        self.call = ctx.call(
            task,
            retry=retry,
            on_success=self.succeeded,
            on_failure=self.failed,
            inline=message.inline,
        )

    def succeeded(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        self._end(ctx, outcome.result)

    def failed(self, failure: TaskFailed, ctx: Context) -> None:
        self._end(ctx, failure.error[-80:])

    @on_timeout
    def given_up(self, timeout: Due, ctx: Context) -> None:
        ctx.publish(Stopped(item=self.saga))
        if self.use == "aborted":
            ctx.abort(then=Abandoned(item=self.saga))
        elif ctx.cancel_call(self.call):
            self._end(ctx, "unstarted")

    def _end(self, ctx: Context, outcome: str) -> None:
        _write(ctx, Entry("answered", self.saga, note=outcome))
        ctx.complete()


def stopped(message: Stopped, ctx: Context) -> None:
    _write(ctx, Entry("stopped", message.item))


def abandoned(message: Abandoned, ctx: Context) -> None:
    _write(ctx, Entry("answered", message.item, note="aborted"))


def _write(ctx: Context, *entries: Entry) -> None:
    bank.RIG.ledger.write(ctx.session, *entries)


@shared_task(bind=True, name="chaos.errands.plain")
def plain(task: Task, item: str, retries: int = 0) -> str:
    _start(item)
    return _finish(task, item)


@shared_task(bind=True, name="chaos.errands.replaced")
def replaced(task: Task, item: str, retries: int) -> Signature:
    _start(item)
    return task.replace(plain.s(item).set(countdown=PAUSE))


@shared_task(bind=True, name="chaos.errands.chained")
def chained(task: Task, item: str, retries: int) -> Signature:
    _start(item)
    return task.replace(pass_on.s(item) | plain.s())


@shared_task(name="chaos.errands.pass_on")
def pass_on(item: str) -> str:
    _start(item)
    return item


@shared_task(bind=True, name="chaos.errands.retrying", max_retries=None)
def retrying(task: Task, item: str, retries: int) -> str:
    _start(item)
    if task.request.retries < retries:
        raise task.retry(countdown=PAUSE)
    return _finish(task, item)


@shared_task(bind=True, name="chaos.errands.flaky", throws=(ValueError,))
def flaky(task: Task, item: str, retries: int) -> str:
    """Fails as often as its RetryPolicy allows, so one attempt charged wrongly is its end."""
    _start(item)
    if any(bank.RIG.traps.is_first(f"{item}-failure-{each}") for each in range(retries)):
        raise ValueError("flaky")
    return _finish(task, item)


TASKS = {"plain": plain, "replaced": replaced, "chained": chained}
TASKS |= {"retrying": retrying, "flaky": flaky}

_free_since = 0.0


def _note_free(**_: object) -> None:
    global _free_since
    _free_since = time.time()


def free_since() -> float:
    """Return when this process ended its last task."""
    return _free_since


def _start(item: str) -> None:
    """Record a run, with a time at which it had not yet asked to start.

    Its first line is too late for that, as a cancel may commit between the lease and that line.
    An inline call is leased with its group, before the task ahead of it has run.
    """
    unasked_at = inline.woken_at() if inline.is_inline(current_task) else _free_since
    _commit(Entry("started", item, due=unasked_at))


def _finish(task: Task, item: str) -> str:
    bank.RIG.traps.kill_child_if(f"kill-{item.rpartition('-')[0]}")
    _commit(Entry("ran", item, note=task.request.id))
    return item


def _commit(entry: Entry) -> None:
    until_done(lambda: bank.RIG.ledger.commit(entry))


def register(sagas: Sagas) -> None:
    sagas.register(Errand)
    sagas.handler(stopped)
    sagas.handler(abandoned)
    signals.task_postrun.connect(_note_free)
