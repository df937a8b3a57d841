"""Asking workers the time, through Celery's remote control."""

import time
from datetime import timedelta
from typing import Any

from celery.worker.control import inspect_command

_COMMAND = "sagas_clock"
_WAIT_SECONDS = 1.0


def answer_for_clock() -> None:
    """Make this process's worker reply to ``worker_clocks``."""
    inspect_command(name=_COMMAND, visible=False)(lambda state: {"time": time.time()})


def worker_clocks(app: Any) -> dict[str, timedelta]:
    """How far ahead of ours each answering worker's clock is, to within a second."""
    if not app.conf.worker_enable_remote_control:
        return {}
    ahead: dict[str, timedelta] = {}

    def note(reply: dict[str, Any]) -> None:
        # A worker with no sagas replies with an error.
        for worker, answer in reply.items():
            if "time" in answer:
                ahead[worker] = timedelta(seconds=answer["time"] - time.time())

    with app.connection_for_write() as connection:
        if "fanout" in connection.transport.implements.exchange_type:
            options = {"reply": True, "timeout": _WAIT_SECONDS, "callback": note}
            app.control.broadcast(_COMMAND, connection=connection, **options)
    return ahead
