"""Sagas that call their tasks inline. Each run of a task or a handler leaves a line in a file."""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from celery import current_app, current_task, signature
from celery.exceptions import Reject
from celery.worker.request import Request

from celery_sagas import (
    CallFailed,
    Flow,
    Message,
    RetryPolicy,
    Saga,
    TaskFailed,
    TaskSucceeded,
    cancelled,
    handles,
    starts,
    workflow,
)
from celery_sagas.worker import groups, pool
from tests.calls.app import runs


class Start(Message):
    key: str
    tasks: list[dict[str, Any]]
    options: dict[str, Any] = {}
    # What the handler of a success does: "raise", "die" the first time, or call "again".
    then: str = ""


class Note(Message):
    key: str


class Caller(Saga, key="key"):
    key: str
    then: str = ""
    told: list[Any] = []

    @starts
    def start(self, message: Start, ctx):
        self.then = message.then
        for each in message.tasks:
            self._call(ctx, signature(each), **message.options)

    @handles
    def noted(self, message: Note, ctx):
        self.told.append("note")

    def ok(self, outcome: TaskSucceeded[str], ctx):
        # A wake-up that came through the broker has a time limit of its own.
        is_sent = bool(current_task.request.delivery_info)
        number = note(f"{self.key}.handler", is_sent=is_sent)
        if self.then == "raise" and outcome.result == "bad":
            raise RuntimeError("on purpose")
        if self.then == "die" and number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.then == "again" and not runs(current_app.conf.folder, f"{self.key}.ordinary"):
            self._call(ctx, signature("work", [f"{self.key}.again"]))
        else:
            self.told.append(outcome.result)

    def bad(self, outcome: TaskFailed, ctx):
        self.told.append("timed out" if outcome.timed_out else f"failed: {outcome.error}")

    def _call(self, ctx, task, **options):
        ctx.call(task, on_success=self.ok, on_failure=self.bad, **{"inline": True} | options)


class InTurn(Message):
    key: str
    tasks: list[dict[str, Any]]
    attempts: int = 1


@workflow(key="key")
async def in_turn(flow: Flow, message: InTurn) -> list[Any]:
    told, retry = [], RetryPolicy(attempts=message.attempts, delay=0.01)
    for each in message.tasks:
        options = {"raises": KeyError, "retry": retry, "undo": signature("undo", [each["args"][0]])}
        try:
            told.append(await flow.call(signature(each), inline=True, **options))
        except KeyError as error:
            told.append(repr(error))
        except CallFailed as error:
            told.append(f"failed: {error.error_type}")
    return told


@workflow
async def child(flow: Flow) -> str:
    return "child"


class OwnRequest(Request):
    pass


def note(label, **facts):
    """Returns how many lines the label now has."""
    with Path(current_app.conf.folder, label).open("a") as file:
        file.write(json.dumps(facts) + "\n")
    return len(runs(current_app.conf.folder, label))


def note_run(label):
    request = current_task.request
    way = "broker" if "delivery_mode" in request.properties else "inline"
    return note(label, way=way, id=request.id, tenant=request.get("tenant"))


def register(sagas, app):
    sagas.register(Caller, in_turn, child)
    if "worker" in sys.argv:
        # On a busy machine no task is quick, and there would be no groups.
        pool.PoolProcess._group_size = lambda _: pool._LARGEST_GROUP
        if app.conf.get("keeps_groups_whole"):
            groups._SLOW_SECONDS = groups._LATEST_START = 600

    def work(self, label, does="", times=1):
        """Do as told in the first `times` runs, and return the end of the label."""
        key, _, name = label.partition(".")
        gate = Path(app.conf.folder, f"{key}.gate")
        match does if note_run(label) <= times else "":
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "exit":
                sys.exit(1)
            case "raise":
                raise ValueError("on purpose")
            case "miss":
                raise KeyError(name)
            case "retry":
                raise self.retry(countdown=0)
            case "replace":
                return self.replace(self.s(f"{key}.replacement"))
            case "reject" | "requeue":
                raise Reject("on purpose", requeue=does == "requeue")
            case "send":
                sagas.send(Note(key=key))
            case "misfit":
                return [name]
            case "wait":
                self.update_state(state="WAITING", meta={"for": name})
                while not gate.exists():
                    time.sleep(0.02)
            case "watch":
                while not (cancelled() or gate.exists()):
                    time.sleep(0.02)
        return name

    def shadow_name(*_):
        time.sleep(2 * groups._SLOW_SECONDS)

    for name, options in {
        "work": {},
        "late": {"acks_late": True},
        "limited": {"time_limit": 600},
        "softly_limited": {"soft_time_limit": 600},
        "rated": {"rate_limit": "1000/s"},
        "requested": {"Request": OwnRequest},
        "slow_to_prepare": {"shadow_name": shadow_name},
    }.items():
        app.task(name=name, bind=True, shared=False, **options)(work)

    @app.task(name="awaited", shared=False)
    async def awaited(label):
        await asyncio.sleep(0)
        note(label)
        return "awaited"

    @app.task(name="undo", shared=False)
    def undo(result, label):
        note(f"{label}.undo", result=result)
        note_run(f"{label}.undoing")
