"""Telling from outside which runs of tasks were inline: those that no worker received."""

import time
import uuid
from typing import Any

from celery import Task, signals

from chaos import app as bank
from chaos.ledger import Entry, until_done

_MARK = "chaos_received"

_woken_at = 0.0


def is_inline(task: Task) -> bool:
    return task.name.startswith("chaos.") and not task.request.get(_MARK)


def woken_at() -> float:
    """Return a time at which this process had not yet leased the inline call that it is running."""
    return _woken_at


def _mark(request: Any, **_: object) -> None:
    request.request_dict[_MARK] = True


def _before(task: Task, task_id: str, **_: object) -> None:
    global _woken_at
    if task.name == "celery_sagas.wake":
        _woken_at = time.time()
    elif is_inline(task):
        entry = Entry("inlined", task_id, task.name, note=uuid.uuid4().hex)
        until_done(lambda: bank.RIG.ledger.commit(entry))


def _after(task: Task, **_: object) -> None:
    if is_inline(task):
        bank.RIG.traps.kill_child_if("kill-inline")


def watch() -> None:
    signals.task_received.connect(_mark)
    signals.task_prerun.connect(_before)
    signals.task_postrun.connect(_after)
