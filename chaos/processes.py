"""Workers and senders as real processes, each leading a process group of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pkgutil
import signal
from pathlib import Path

import psutil

from celery_sagas.testing.waiting import wait_until

# Hundreds of workers are started, and importing is most of the cost of starting one.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("celery.apps.worker", "celery.bin.celery", "celery.concurrency.prefork"),
        *("kombu.transport.pyamqp", "kombu.transport.redis", "psycopg", "pymysql"),
        *("sqlalchemy.dialects.mysql", "sqlalchemy.dialects.postgresql", "sqlalchemy.orm"),
        *("celery_sagas.endpoint", "chaos.processes", "pytest"),
    ]
)


class Process:
    """Calls `target`, given as "module:function", with its output appended to `log`."""

    def __init__(self, log: Path, target: str, *arguments: object) -> None:
        self.log = log
        self._process = _FORKS.Process(target=_run, args=(log, target, arguments))
        self._process.start()
        self.pid = self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    @property
    def is_frozen(self) -> bool:
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.pid).children()

    def signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def wait(self, timeout: float = 90) -> int:
        wait_until(lambda: self.exit_code is not None, f"{self.log.stem} to exit", timeout=timeout)
        return self.exit_code

    def kill(self) -> None:
        """SIGKILL it and its children at one instant, as a power cut would."""
        if self.exit_code is None:
            self.signal_group(signal.SIGKILL)
            self._process.kill()  # It may be too young to lead a group.
            self.wait()


def _run(log: Path, target: str, arguments: tuple[object, ...]) -> None:
    os.setsid()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    pkgutil.resolve_name(target)(*arguments)
