"""A workflow that calls five tasks in turn: inline, if the trial's "inline" option is set."""

from celery import signals
from celery.worker.request import Request

from benchmarks.contenders.celery_app import trial
from benchmarks.contenders.counting import STEPS, next_step
from benchmarks.contenders.sagas import app, prepare, sagas, stored, worker_command
from benchmarks.marks import mark
from celery_sagas import Flow, Handle

__all__ = ["app", "prepare", "stored", "worker_command"]


@app.task
def count_up(done: int, number: str) -> int:
    return next_step(done, number)


@signals.task_received.connect
def note_receipt(request: Request, **_: object) -> None:
    """Shows how many of the calls went through the broker."""
    if request.name == count_up.name:
        mark("received", request.args[1])


@sagas.workflow
async def ordinary(flow: Flow, number: str) -> int:
    mark("begun", number)
    done = 0
    for _ in range(STEPS):
        done = await flow.call(count_up.s(done, number))
    return done


@sagas.workflow
async def inline(flow: Flow, number: str) -> int:
    mark("begun", number)
    done = 0
    for _ in range(STEPS):
        done = await flow.call(count_up.s(done, number), inline=True)
    return done


def begin(process: str, number: str) -> Handle[int]:
    return (inline if trial.options.get("inline") else ordinary).delay(number)
