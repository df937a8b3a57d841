"""Times requests that are made one after another."""

import statistics
import time
from collections.abc import Callable

from benchmarks.bench import Bench, WorkNotDone

UNTIMED = 10
"""The first requests open connections and prepare statements."""


def timed(bench: Bench, name: str, numbers: list[str], answer: Callable[[str], str]) -> dict:
    """The median, in milliseconds. `answer` must give each number back."""
    times = []
    for index, number in enumerate(numbers):
        if index == UNTIMED:
            times, cpu = [], bench.cpu()
        began = time.perf_counter()
        given = answer(number)
        times.append((time.perf_counter() - began) * 1000)
        if given != number:
            raise WorkNotDone(f"The answer for {number} was {given}.")
    return {name: statistics.median(times), **bench.cpu_since(cpu, name, len(times))}
