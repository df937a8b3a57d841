"""Waiting for what a real worker does, and saying why when it does not happen."""

from __future__ import annotations

import inspect
import textwrap
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from celery_sagas import Sagas

__all__ = ["WaitTimeout", "wait_until"]

T = TypeVar("T")

_LOG_LINES = 30
_ROWS = 10
# Asking may cost a query, which a short wait is spared.
_PROGRESS_SECONDS = 1.0


class WaitTimeout(AssertionError):
    """A condition did not come true in time."""


class HasLogs(Protocol):
    """A local worker, or any pytest-celery node."""

    def logs(self) -> str: ...


def wait_until(
    condition: Callable[[], T | None],
    what: str = "",
    *,
    timeout: float = 60,
    interval: float = 0.05,
    sagas: Sagas | None = None,
    workers: Iterable[HasLogs] = (),
    progress: Callable[[], object] | None = None,
) -> T:
    """Call ``condition`` until it returns something true, and return that.

    An ``AssertionError`` from the condition means "not yet". The time-out error shows the last
    outcome, the failed messages and pending timeouts of ``sagas``, and the logs of ``workers``.

    ``timeout`` starts again whenever ``progress`` returns something new, such as a count of rows,
    so that a slow machine does not fail a test.
    """
    __tracebackhide__ = True
    patience = _Patience(timeout, progress)
    while True:
        try:
            if value := condition():
                return value
            outcome = f"It last returned {value!r}."
        except AssertionError as error:
            outcome = f"It last failed with: {error}"
        if patience.is_spent():
            break
        time.sleep(interval)
    stalled = " without progress" if progress else ""
    lines = [f"Waited {timeout:g} s{stalled} for {what or _source(condition)}", outcome]
    if sagas is not None:
        lines += _unfinished_work(sagas)
    lines += [log_tail(worker) for worker in workers]
    raise WaitTimeout("\n".join(lines))


class _Patience:
    def __init__(self, timeout: float, progress: Callable[[], object] | None) -> None:
        self._timeout, self._progress = timeout, progress
        self._asked = self._changed = time.monotonic()
        self._seen = object()

    def is_spent(self) -> bool:
        now = time.monotonic()
        deadline = self._changed + self._timeout
        if self._progress and now >= min(deadline, self._asked + _PROGRESS_SECONDS):
            self._asked, seen = now, self._progress()
            if seen != self._seen:
                self._seen, self._changed = seen, now
        return now >= self._changed + self._timeout


def log_tail(worker: HasLogs) -> str:
    tail = "\n".join(worker.logs().splitlines()[-_LOG_LINES:])
    return f"The log of {worker!r} ends:\n{textwrap.indent(tail, '  ')}"


def _source(condition: Callable[[], object]) -> str:
    try:
        return textwrap.dedent(inspect.getsource(condition)).strip()
    except (OSError, TypeError):
        return repr(condition)


def _unfinished_work(sagas: Sagas) -> list[str]:
    try:
        failed, timeouts = sagas.failed.list(), sagas.timeouts.list(limit=_ROWS)
    except Exception as error:  # The time-out is the news; an unreadable database explains it.
        return [f"The saga database could not be read: {error}"]
    return [
        "Failed messages:" if failed else "No message has failed.",
        *(textwrap.indent(f"{entry.id}: {entry.error}", "  ") for entry in failed[:_ROWS]),
        "Next timeouts (sagas_shorten brings them forward):" if timeouts else "No timeout is set.",
        *(f"  {t.type} of {t.saga_type} {t.key!r}, due {t.due_at.isoformat()}" for t in timeouts),
    ]
