"""A task for every way in which a task can end. Each run leaves a line in a file."""

import asyncio
import json
import os
import signal
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from celery import Task, chain, group, signature
from celery.exceptions import Ignore, Reject
from kombu import serialization
from kombu.utils import json as kombu_json

from celery_sagas import CallFailed, Flow, Message, RetryPolicy, cancelled, workflow
from tests.calls.app import runs


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(card)
        self.code = code


class Try(Message):
    key: str
    task: dict[str, Any]
    attempts: int | None = None


@workflow(key="key")
async def trying(flow: Flow, start: Try) -> None:
    """It stays live, so that a test can see whether the call is in doubt."""
    undo = signature("undo", (start.key,), immutable=True)
    retry = start.attempts and RetryPolicy(attempts=start.attempts, delay=0.5)
    try:
        told = await flow.call(signature(start.task), undo=undo, retry=retry, raises=[Declined])
    except Declined as error:
        told = f"declined: {error.args} {error.code}"
    except CallFailed as error:
        told = f"failed: {error.error_type}: {error.message}"
    await flow.call(signature("told", (start.key, told)))
    await flow.sleep(3600)


def register(sagas, app):
    sagas.register(trying)
    # Its decoder raises for any message.
    serialization.register("garbled", kombu_json.dumps, int, "application/x-garbled")
    app.conf.accept_content = ["json", "garbled"]

    def note(label, **facts):
        with Path(app.conf.folder, label).open("a") as file:
            file.write(json.dumps(facts) + "\n")
        return len(runs(app.conf.folder, label))

    class Hooked(Task):
        def before_start(self, task_id, args, kwargs):
            note(f"{kwargs['label']}.hooks", hook="before_start")

        def after_return(self, status, retval, task_id, args, kwargs, einfo):
            note(f"{kwargs['label']}.hooks", hook="after_return")

    class Calling(Task):
        def __call__(self, *args, **kwargs):
            return ["called", super().__call__(*args, **kwargs)]

    @app.task(name="told", shared=False)
    def told(key, what):
        note(f"{key}.told", told=what)

    @app.task(name="undo", shared=False)
    def undo(key):
        note(f"{key}.undone")

    @app.task(name="hooked", base=Hooked, shared=False)
    def hooked(*, label):
        return note(label)

    @app.task(name="called", base=Calling, shared=False)
    def called(*, label):
        return note(label)

    @app.task(name="auto", autoretry_for=[OSError], default_retry_delay=0.1, shared=False)
    async def auto(*, label):
        await asyncio.sleep(0)
        if note(label) == 1:
            raise OSError
        return "ok"

    @app.task(name="awaits", bind=True, shared=False)
    async def awaits(self, *, label, how):
        note(label)
        try:
            await asyncio.sleep(600 if how == "waits" else 0.01)
        finally:
            note(f"{label}.finally")
        if how == "raises":
            raise ValueError("no")
        if how == "is cancelled":
            raise asyncio.CancelledError
        return self.request.id is not None

    def end(self, *given, label, how):
        number, request = note(label), self.request
        is_first, soon = number == 1, datetime.now(timezone.utc) + timedelta(seconds=5)

        def other(how):
            return ends.s(label=label, how=how)

        match how:
            case "raises" | "raises once" if is_first or how == "raises":
                raise ValueError("no")
            case "declines":
                raise Declined("visa", code=51)
            case "returns an object":
                return object()
            case "ignores":
                raise Ignore
            case "rejects" | "requeues" if is_first:
                raise Reject("no", requeue=how == "requeues")
            case "retries" if is_first:
                raise self.retry(countdown=0.1)
            case "retries for ever":
                raise self.retry(countdown=0, max_retries=1)
            case "polls":
                raise self.retry(countdown=0.2, max_retries=100_000)
            case "retries at a naive time" if is_first:
                raise self.retry(eta=soon.replace(tzinfo=None))
            case "retries at a text" if is_first:
                raise self.retry(eta=soon.isoformat())
            case "retries without raising" if is_first:
                self.retry(countdown=0.5, throw=False)
                return "too early"
            case "retries with arguments, and dies" if number <= 2:
                if is_first:
                    raise self.retry(args=["new"], countdown=0)
                os.kill(os.getpid(), signal.SIGKILL)
            case "sends itself again" if is_first:
                self.signature_from_request().apply_async(countdown=0.5)
                raise Ignore
            case "ends its chain":
                request.chain = None
            case "is replaced":
                return self.replace(other("returns"))
            case "is replaced twice":
                return self.replace(other("is replaced"))
            case "is replaced by one that dies":
                return self.replace(other("dies second"))
            case "is replaced by a chain":
                return self.replace(chain(other("returns"), other("returns")))
            case "is replaced by a group":
                return self.replace(group(other("returns") for _ in range(2)))
            case "is replaced by a group that raises":
                return self.replace(group(other("returns"), other("raises")))
            case "dies" | "dies once" | "dies second" if how == "dies" or number == 1 + (
                how == "dies second"
            ):
                os.kill(os.getpid(), signal.SIGKILL)
            case "exits once" if is_first:
                raise SystemExit
            case "sleeps":
                time.sleep(600)
            case "is slow":
                time.sleep(2.5 * app.conf.sagas_call_lease)
            case "watches":
                while not cancelled():
                    time.sleep(0.05)
        return [*given, "ok"]

    ends = app.task(name="ends", bind=True, shared=False)(end)
    app.task(name="ends late", bind=True, acks_late=True, shared=False)(end)
