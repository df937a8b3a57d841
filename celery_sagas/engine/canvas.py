"""The order of a canvas's tasks.

A task's path has a part for each canvas around it: "s2." is the third step of a chain or chord,
and "p0." is the first member of a group. A task that stands alone has the empty path.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple


class Line(NamedTuple):
    """The tasks of one priority in one queue, which the broker delivers in order."""

    # "" for a route that leads to no queue that the app declares.
    queue: str
    priority: int


class CanvasTask(NamedTuple):
    """One task of a signature."""

    id: str
    name: str
    path: str
    line: Line


def after(paths: Collection[str], others: Collection[str]) -> set[str]:
    """Return the paths whose tasks can start only when one of the others has succeeded."""
    return _beyond(paths, others, 1)


def before(paths: Collection[str], others: Collection[str]) -> set[str]:
    """Return the paths whose tasks must have succeeded for one of the others to start."""
    return _beyond(paths, others, -1)


def _beyond(paths: Collection[str], others: Collection[str], direction: int) -> set[str]:
    bounds: dict[str, float] = defaultdict(lambda: math.inf)
    for path in others:
        for chain, at in _sequences(path):
            bounds[chain] = min(bounds[chain], at * direction)
    return {p for p in paths if any(at * direction > bounds[chain] for chain, at in _sequences(p))}


def _sequences(path: str) -> Iterator[tuple[str, int]]:
    """Yield the path of each chain or chord around a task, and the task's step in it."""
    outer = ""
    for part in path.split(".")[:-1]:
        if part.startswith("s"):
            yield outer, int(part[1:])
        outer += f"{part}."
