"""The invoice's app, with a workflow that makes three calls and then waits for a timeout."""

from datetime import datetime

from benchmarks.contenders.sagas import app, issue, pay, prepare, sagas, stored, worker_command
from benchmarks.marks import mark
from celery_sagas import Flow

__all__ = ["app", "issue", "pay", "prepare", "stored", "worker_command"]


@app.task
def note(kind: str, number: str) -> None:
    mark(kind, number)


@sagas.workflow
async def errand(flow: Flow, number: str, due: datetime) -> None:
    await flow.call(note.s("begun", number), inline=True)
    await flow.call(note.s("step", number))
    await flow.call(note.s("done", number), inline=True)
    await flow.sleep(at=due)
    mark("overdue", number)
