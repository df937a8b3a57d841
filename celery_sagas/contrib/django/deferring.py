"""Capturing a task whose ``apply_async`` puts off publishing until the transaction commits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import connections


@contextmanager
def without_waiting_for_commit(has_published: Callable[[], bool]) -> Iterator[None]:
    """Run at once what the task gave to ``on_commit``: storing it waits for the commit too."""
    known = {each: len(each.run_on_commit) for each in connections.all(initialized_only=True)}
    yield
    for connection, count in () if has_published() else known.items():
        deferred = connection.run_on_commit[count:]
        del connection.run_on_commit[count:]
        for _, callback, _ in deferred:
            callback()
