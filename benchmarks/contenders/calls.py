"""Sagas that call many tasks at once, under a limit."""

import time

from benchmarks.contenders.sagas import app, issue, pay, prepare, sagas, stored, worker_command
from benchmarks.marks import mark
from celery_sagas import Context, Message, Saga, TaskSucceeded, starts

__all__ = ["app", "issue", "pay", "prepare", "stored", "worker_command"]

PLACES = 4
app.conf.sagas_limits = {"narrow": {"concurrency": PLACES}, "wide": {"concurrency": 20}}


@app.task
def work(number: str, seconds: float) -> None:
    mark("step", number)
    if seconds:
        time.sleep(seconds)
    mark("done", number)


class Spread(Message):
    first: int
    count: int
    limit: str | None
    seconds: float


@sagas.register
class FanOut(Saga, key="first"):
    first: int
    left: int = 0

    @starts
    def spread(self, message: Spread, ctx: Context) -> None:
        mark("begun", str(self.first))
        self.left = message.count
        place = {"limit": message.limit, "share": self.first} if message.limit else {}
        for number in range(self.first, self.first + message.count):
            ctx.call(work.s(str(number), message.seconds), on_success=self.worked, **place)

    def worked(self, outcome: TaskSucceeded[None], ctx: Context) -> None:
        self.left -= 1
        if not self.left:
            ctx.complete()


def fan_out(numbers: list[str], limit: str | None, seconds: float = 0) -> None:
    """One saga, with a share of its own, calls a task for each of these consecutive numbers."""
    sagas.send(Spread(first=int(numbers[0]), count=len(numbers), limit=limit, seconds=seconds))
