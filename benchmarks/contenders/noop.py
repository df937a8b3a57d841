"""Celery tasks that do nothing and store nothing: the cost of Celery itself."""

from datetime import datetime

from benchmarks.contenders import tables
from benchmarks.contenders.celery_app import app, is_near, trial, worker_command
from benchmarks.marks import mark

__all__ = ["app", "worker_command"]


@app.task
def note(kind: str, number: str) -> None:
    mark(kind, number)


@app.task
def overdue(number: str, alert: bool) -> None:
    mark("overdue", number)
    if alert:
        with tables.engine.begin() as connection:
            connection.execute(tables.ledger.insert(), {"number": number})
            mark("alert", number)


def prepare() -> None:
    pass


def issue(number: str, due: datetime, alert: bool = False) -> None:
    if is_near(due) or trial.options.get("hold_etas"):
        overdue.apply_async((number, alert), eta=due)
    note.delay("issued", number)


def pay(number: str) -> None:
    note.delay("paid", number)


def order(account: str, number: str) -> None:
    note.delay("ordered", number)


def stored() -> None:
    return None
