"""Enqueued tasks under limits: one with many shares, one with a rate, and one that backs off."""

import time
from collections.abc import Iterable

from celery import Celery

from benchmarks import marks
from benchmarks.contenders.sagas import app, issue, pay, prepare, sagas, stored, worker_command
from celery_sagas import BackOff, Sagas
from celery_sagas.engine.effects import EndJob
from celery_sagas.operations import callers
from celery_sagas.tasks import admission

__all__ = ["app", "issue", "pay", "prepare", "stored", "worker_command"]

RATE, BACK_OFF = 50, 4
app.conf.sagas_limits = {
    "crowded": {"concurrency": 1, "concurrency_per_share": 1},
    "metered": {"rate": RATE},
    # It lets the whole share into the broker, where a back-off is hardest to enforce.
    "refusing": {"concurrency": 1000},
}


@app.task
def request(number: str, seconds: float = 0, refused: str | None = None) -> None:
    if number == refused and not marks.count("begun"):
        marks.mark("begun", number)
        raise BackOff(BACK_OFF)
    marks.mark("step", number)
    time.sleep(seconds)
    marks.mark("done", number)


def enqueue(limit: str, numbers: list[str], shares: Iterable[object], **options: object) -> None:
    """Store all the tasks in one transaction."""
    pairs = list(zip(numbers, shares, strict=False))
    callers.post(
        sagas._parts.runtime,
        None,
        lambda sender: [
            sender.enqueue(request.s(number, **options), limit=limit, share=share)
            for number, share in pairs
        ],
    )


def through(database_url: str) -> Sagas:
    """The same endpoint, on other connections."""
    other = Celery(app.main, broker=app.conf.broker_url, set_as_current=False)
    other.conf.update(sagas_database_url=database_url, sagas_limits=app.conf.sagas_limits)
    other.conf.sagas_endpoint = sagas.settings.endpoint
    return Sagas(other)


def give_places(limit: str, endpoint: Sagas = sagas) -> admission.Admitted:
    return admission.admit(endpoint._parts.runtime, limit)


def end_tasks(ids: list[str]) -> None:
    sagas._parts.runtime.commit(lambda draft, _: draft.extend(EndJob(id, "done") for id in ids))
