"""The step that every five-step process takes. Each is given the result of the one before."""

from benchmarks.marks import mark

STEPS = 5


def next_step(done: int, number: str) -> int:
    mark("step", number)
    if done + 1 == STEPS:
        mark("done", number)
    return done + 1
