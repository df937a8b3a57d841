"""Holding time still, so that a test's outcome does not depend on the machine's speed."""

import time
from contextlib import contextmanager

from celery_sagas.api.times import utc_now


@contextmanager
def stopped_clock(sagas):
    """Give the present time. All that `sagas` stores in the block is stored as of that time."""
    runtime, now = sagas._parts.runtime, utc_now()
    before, runtime.clock = runtime.clock, lambda: now
    try:
        yield now
    finally:
        runtime.clock = before


class Stopwatch:
    """What an engine times its handlers by. It counts real seconds, unless it is stopped."""

    def __init__(self):
        # One attribute, because the watchdog's thread reads it.
        self._state = 0.0, time.monotonic()

    def __call__(self):
        counted, since = self._state
        return counted if since is None else counted + time.monotonic() - since

    def set_running(self, running):
        self._state = self(), time.monotonic() if running else None

    @contextmanager
    def running(self, running=True):
        before = self._state[1] is not None
        self.set_running(running)
        try:
            yield
        finally:
            self.set_running(before)
