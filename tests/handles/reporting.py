"""Tasks that report their progress, and then wait for the test to make a file."""

import asyncio
import threading
import time
from pathlib import Path
from typing import Any

from celery import signature

from celery_sagas import Flow, workflow


@workflow
async def reported(flow: Flow, task: str, gate: str) -> Any:
    return await flow.call(signature(task, [gate]))


def wait_for(gate):
    while not Path(gate).exists():
        time.sleep(0.02)
    return "done"


def register(sagas, app):
    sagas.register(reported)

    @app.task(name="count", bind=True, shared=False)
    def count(self, gate):
        for done in range(1, 2001):
            self.update_state(state="COUNTING", meta={"done": done, "of": "<b>rows</b>"})
        return wait_for(gate)

    @app.task(name="in_a_thread", bind=True, shared=False)
    def in_a_thread(self, gate):
        said = self.request.id, "COUNTING", {"done": 2000}
        threading.Thread(target=self.update_state, args=said).start()
        return wait_for(gate)

    @app.task(name="awaited", bind=True, shared=False)
    async def awaited(self, gate):
        self.update_state(state="COUNTING", meta={"done": 2000})
        while not Path(gate).exists():
            await asyncio.sleep(0.02)
        return "done"
