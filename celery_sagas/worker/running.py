"""The followed task that is running in this thread, and whether it has been cancelled."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar

from celery.exceptions import SoftTimeLimitExceeded

from celery_sagas.engine.recovery import logger, summary
from celery_sagas.worker import green

# How old an answer from the database may be.
FRESH_FOR = 0.4


class Cancellation:
    def __init__(self, query: Callable[[], bool], fresh_for: float = FRESH_FOR) -> None:
        self.is_set = False
        self._query = query
        self._fresh_for = fresh_for
        self._asked = -math.inf

    def ask(self) -> bool:
        """Query the database, unless that was done a moment ago. An outage counts as a no."""
        if not self.is_set and time.monotonic() >= self._asked + self._fresh_for:
            try:
                # Another thread may set it meanwhile.
                if self._query():
                    self.is_set = True
            except SoftTimeLimitExceeded:
                raise
            except Exception as error:
                logger.debug("It is not known whether the task is cancelled. %s", summary(error))
            self._asked = time.monotonic()
        return self.is_set


cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def cancelled() -> bool:
    """Return whether the Celery task that calls this has been cancelled, and should stop.

    It becomes true within a second after the saga aborts or cancels the call, and makes at most a
    few queries a second. A task that returns all the same has succeeded, and its undo runs. It is
    always false outside a task that was called, enqueued or scheduled through this package.
    """
    if (current := cancellation.get()) is None:
        return False
    if not has_event_loop():
        return current.ask()
    if green.is_green():
        return current.is_set
    # Django refuses a query from a thread whose event loop is running.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(current.ask).result()


def has_event_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False
