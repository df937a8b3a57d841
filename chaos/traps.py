"""Faults that must strike at an exact place inside a worker.

A trap is a file. Deleting it succeeds for one process only, so it springs once.
"""

import os
import signal
from pathlib import Path

from celery_sagas.testing.waiting import wait_until


class Traps:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def set(self, name: str) -> None:
        self._path(name).touch()

    def is_set(self, name: str) -> bool:
        return self._path(name).exists()

    def wait(self, name: str) -> None:
        # The work that springs it may be at the end of a backlog, on a busy machine.
        wait_until(lambda: not self.is_set(name), f"a worker to reach the trap {name}", timeout=300)

    def springs(self, name: str) -> bool:
        try:
            os.unlink(self._path(name))
        except FileNotFoundError:
            return False
        return True

    def is_first(self, name: str) -> bool:
        """True for only the first process that asks."""
        try:
            self._path(name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def kill_child_if(self, name: str) -> None:
        if self.springs(name):
            os.kill(os.getpid(), signal.SIGKILL)

    def kill_worker_if(self, name: str) -> None:
        if self.springs(name):
            os.killpg(0, signal.SIGKILL)

    def freeze_worker_if(self, name: str) -> None:
        if self.springs(name):
            os.killpg(0, signal.SIGSTOP)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.trap"
