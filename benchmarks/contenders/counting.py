"""The step that every five-step process takes. Each is given the result of the one before."""

import time

from benchmarks.marks import mark
from benchmarks.trial import current

STEPS = 5


def next_step(done: int, number: str) -> int:
    mark("step", number)
    if seconds := current().options.get("task_seconds"):
        time.sleep(seconds)
    if done + 1 == STEPS:
        mark("done", number)
    return done + 1
