"""One task that does nothing, which is either enqueued and followed, or sent with `delay()`."""

from celery import signals
from celery.worker.request import Request
from sqlalchemy.orm import Session

from benchmarks.contenders import tables
from benchmarks.contenders.sagas import app, issue, pay, prepare, sagas, stored, worker_command
from benchmarks.marks import mark

__all__ = ["app", "issue", "pay", "prepare", "stored", "worker_command"]


@app.task
def nothing(number: str) -> None:
    mark("done", number)


@signals.task_received.connect
def note_receipt(request: Request, **_: object) -> None:
    """A spare copy is received like any other, though it never runs."""
    if request.name == nothing.name:
        mark("received", request.args[0])


def delay(number: str) -> None:
    nothing.delay(number)


def enqueue(number: str) -> None:
    sagas.enqueue(nothing.s(number))


def enqueue_together(numbers: list[str]) -> None:
    with Session(tables.engine) as session, session.begin():
        for number in numbers:
            sagas.enqueue(nothing.s(number), session=session)


def rows(state: str) -> int:
    return tables.count(f"celery_sagas_tasks WHERE state = '{state}'")


def queued() -> int:
    """The number of messages in the tasks' queue, by the broker's count."""
    with app.connection_for_write() as connection:
        return connection.default_channel.queue_declare(app.conf.task_default_queue).message_count
