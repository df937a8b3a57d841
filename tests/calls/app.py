"""Tasks that die, dawdle and retry on request. Each run leaves a line in a file."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from celery import signature

import celery_sagas
from celery_sagas import Message, Saga, TaskFailed, TaskSucceeded, starts


class Run(Message):
    key: str
    tasks: list[dict[str, Any]]
    options: dict[str, Any] = {}


class Runner(Saga, key="key"):
    key: str
    told: list[Any] = []

    @starts
    def run(self, message: Run, ctx):
        for each in message.tasks:
            ctx.call(
                signature(each),
                **{"on_success": self.ok, "on_failure": self.bad, **message.options},
            )

    def ok(self, outcome: TaskSucceeded[Any], ctx):
        self.told.append(outcome.result)

    def bad(self, outcome: TaskFailed, ctx):
        self.told.append(f"failed: {outcome.error}")


def runs(folder, label):
    path = Path(folder, label)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def register(sagas, app):
    sagas.register(Runner)
    statements = []
    sa.event.listen(sa.Pool, "checkout", lambda *_: statements.append(1))

    @app.task(name="work", bind=True, shared=False)
    def work(self, *given, label, dies=0, seconds=0.0, retries=0, stuck=0):
        folder, began = app.conf.folder, time.time()
        with Path(folder, label).open("a") as file:
            file.write(json.dumps({"id": self.request.id, "at": began}) + "\n")
        number = len(runs(folder, label))
        if number <= dies:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.request.retries < retries:
            raise self.retry(countdown=seconds)
        time.sleep(600 if number <= stuck else 0 if retries else seconds)
        return [*given, label.rpartition("-")[2]]

    @app.task(name="refused", bind=True, shared=False, autoretry_for=(Exception,), max_retries=1)
    def refused(self, label, seconds):
        with Path(app.conf.folder, label).open("a") as file:
            file.write(json.dumps({"at": time.time()}) + "\n")
        if len(runs(app.conf.folder, label)) <= 2:
            # This module also runs under the last release, which cannot import the name.
            raise celery_sagas.BackOff(seconds)
        return self.request.retries

    @app.task(name="adjusts", bind=True, shared=False)
    def adjusts(self, *given, countdown):
        request = self.request
        if request.retries == 0:
            raise self.retry(countdown=countdown, time_limit=77, headers={"page": "2"}, priority=3)
        if request.retries == 1:
            raise self.retry(countdown=countdown, soft_time_limit=66, expires=600)
        priority = request.delivery_info["priority"]
        return [*request.timelimit, request.get("page"), bool(request.expires), priority]

    @app.task(name="timed", shared=False)
    def timed(seconds):
        began = time.time()
        time.sleep(seconds)
        return began, time.time()

    @app.task(name="blocks", shared=False)
    def blocks(seconds):
        """As a driver written in C does, it lets no other greenlet run."""
        ctypes.CDLL(None).sleep(seconds)

    @app.task(name="connections", shared=False)
    def connections():
        return len(statements)
