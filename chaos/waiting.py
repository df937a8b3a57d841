"""Waiting on a condition, with a limit."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str, limit: float = 90) -> T:
    """Return the condition's first true value."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {limit:g} s for {what}.")
        time.sleep(0.05)
    return value
