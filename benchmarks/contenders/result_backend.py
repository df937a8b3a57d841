"""Plain Celery with a Redis result backend: a chain, and a task whose result is awaited."""

import importlib

from celery import chain
from celery.result import AsyncResult

from benchmarks.contenders.celery_app import app, trial, worker_command
from benchmarks.contenders.counting import STEPS, next_step
from benchmarks.contenders.noop import issue, pay, prepare, stored

__all__ = ["app", "issue", "pay", "prepare", "stored", "worker_command"]

app.conf.result_backend = trial.result_backend_url
app.conf.result_backend_transport_options = {"global_keyprefix": trial.name}
# Each worker process would otherwise import the backend in its first task, on the clock.
importlib.import_module("celery.backends.redis")


@app.task
def count_up(done: int, number: str) -> int:
    return next_step(done, number)


@app.task
def echo(number: str) -> str:
    return number


def begin(process: str, number: str) -> AsyncResult:
    return chain(count_up.s(0, number), *(count_up.s(number) for _ in range(STEPS - 1))).delay()


def ask(number: str) -> str:
    return echo.delay(number).get(timeout=30)
