"""Taking a followed task's ``update_state`` to its row."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from celery_sagas.api import progress
from celery_sagas.api.limits import MAX_NAME
from celery_sagas.api.progress import Progress
from celery_sagas.broker.threads import fork_gate
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.runtime import Runtime
from celery_sagas.tasks.progress import store_progress
from celery_sagas.tasks.runs import Run
from celery_sagas.worker import green

# The pause between two writes for one task, and how long an idle writer keeps its connection.
_PAUSE, _IDLE_EXIT = 0.5, 5.0


@dataclass
class _Listener:
    task_id: str
    max_bytes: int
    take: Callable[[bytes], None]
    has_warned: bool = False

    def hear(self, task: str, state: object, meta: object) -> None:
        # A subclass of str, such as an enum's member, is written as its text.
        text = state if isinstance(state, str | None) else repr(state)
        said = Progress(task, self.task_id, text and text[:MAX_NAME], meta)
        try:
            self.take(progress.dump(said, self.max_bytes))
        except (ValueError, TypeError, RecursionError) as error:
            if not self.has_warned:
                self.has_warned, names = True, (task, self.task_id, summary(error))
                logger.warning("The progress of %s %s is shown without its meta. %s", *names)
            with suppress(ValueError):
                self.take(progress.dump(replace(said, meta=None), self.max_bytes))


# By task id, since a thread that a task has started names the task in that way.
_listeners: dict[object, _Listener] = {}


class _UpdateState:
    """Stands in for one task's ``update_state``, which it calls first."""

    def __init__(self, task: Any) -> None:
        self._task, self._own = task, task.update_state

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._own(*args, **kwargs)
        given = dict(zip(("task_id", "state", "meta"), args, strict=False)) | kwargs
        if listener := _listeners.get(str(given.get("task_id") or self._task.request.id)):
            listener.hear(self._task.name, given.get("state"), given.get("meta"))
        return result


def intercept(task: Any) -> None:
    if not isinstance(task.update_state, _UpdateState):
        task.update_state = _UpdateState(task)


@contextmanager
def listening(task_id: str, max_bytes: int, take: Callable[[bytes], None]) -> Iterator[None]:
    """Pass on the stored form of each update that an intercepted task makes under that id."""
    _listeners[task_id] = listener = _Listener(task_id, max_bytes, take)
    try:
        yield
    finally:
        # The task's retry may have begun in another thread.
        if _listeners.get(task_id) is listener:
            _listeners.pop(task_id, None)


@dataclass
class _Report:
    run: Run
    latest: bytes | None = None
    written: bytes | None = None
    is_over: bool = False

    @property
    def key(self) -> tuple[str, str]:
        """The inline calls of one wake-up share a token."""
        return self.run.token, self.run.task_id


class ProgressWriter:
    """Writes from a thread of its own, so a task never waits, nor shares its transaction."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._reports: dict[tuple[str, str], _Report] = {}
        self._is_running = False
        self._warned = -math.inf

    @contextmanager
    def following(self, task: Any, run: Run) -> Iterator[None]:
        """Store the task's latest update for as long as the block lasts."""
        report = _Report(run)

        def take(stored: bytes) -> None:
            report.latest = stored
            if report.key not in self._reports:
                self._add(report)

        intercept(task)
        if green.is_green():
            # An ``async def`` task runs in a real thread, in which a new greenlet would not run.
            self._add(report)
        try:
            with listening(run.task_id, self._runtime.settings.max_bytes, take):
                yield
        finally:
            report.is_over = True
            self._reports.pop(report.key, None)

    def _add(self, report: _Report) -> None:
        # If no thread can be started, the next task tries again.
        with self._lock, suppress(RuntimeError):
            self._reports[report.key] = report
            if not self._is_running:
                threading.Thread(target=self._run, name="sagas-progress", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        busy_at = time.monotonic()
        while True:
            with self._lock:
                if reports := list(self._reports.values()):
                    busy_at = time.monotonic()
                elif time.monotonic() > busy_at + _IDLE_EXIT:
                    self._is_running = False
                    break
            for report in reports:
                if report.is_over:
                    # A thread of the task has added it just as the task ended.
                    self._reports.pop(report.key, None)
                else:
                    self._write(report)
            time.sleep(_PAUSE)
        self._runtime.database.release()

    def _write(self, report: _Report) -> None:
        """Store a task's latest update, if it is new. A failed write is tried in the next round."""
        if (stored := report.latest) is None or stored == report.written:
            return
        try:
            with fork_gate.working():
                if store_progress(self._runtime, report.run, stored):
                    report.written = stored
        except Exception as error:
            if time.monotonic() > self._warned + 60:
                self._warned = time.monotonic()
                logger.warning("The progress of tasks cannot be stored. %s", summary(error))
