"""Background threads that survive errors and are safe beside a process that forks."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.store.faults import fault_of

# Longer than any one piece of our threads' I/O should take.
PATIENCE = 10.0
_PAUSE_AFTER_ERROR = 1.0


def in_own_thread() -> bool:
    """Whether one of our background threads is calling. All their names begin the same way."""
    return threading.current_thread().name.startswith("sagas-")


class _ForkGate:
    """Makes a fork wait for our threads, since a lock held then stays locked in the child."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._forks = 0

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._inside.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._inside.discard(threading.get_ident())
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._inside <= {threading.get_ident()}, PATIENCE)

    def open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


fork_gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    # Registered after the store's hook, so it runs before that one closes SQLite connections.
    os.register_at_fork(
        before=fork_gate.close, after_in_parent=fork_gate.open, after_in_child=fork_gate.reset
    )


class Supervised:
    """Calls ``turn`` until stopped, pausing for the seconds that it returns or after an error."""

    def __init__(
        self, name: str, turn: Callable[[], float], finish: Callable[[], None] = lambda: None
    ) -> None:
        self._name = name
        self._turn = turn
        self._finish = finish
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"sagas-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(PATIENCE)

    def _run(self) -> None:
        pause, last_problem = 0.0, None
        while not self._stopping.wait(pause):
            try:
                pause, last_problem = self._turn(), None
            # A receiver's sys.exit() would end only this thread, in silence.
            except (Exception, SystemExit) as error:
                problem = summary(error)
                if problem != last_problem:
                    expected = fault_of(error) or isinstance(error, BrokerUnavailable)
                    logger.warning(
                        "The %s will keep trying. %s", self._name, problem, exc_info=not expected
                    )
                pause, last_problem = _PAUSE_AFTER_ERROR, problem
        self._finish()
