"""A real ``celery worker`` in a local process."""

from __future__ import annotations

import contextlib
import os
import signal as signals
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from kombu.utils.json import dumps

from celery_sagas.testing.waiting import log_tail, wait_until

__all__ = ["LocalWorker", "WorkerExited"]

APP_VARIABLE = "CELERY_SAGAS_TEST_APP"
SETTINGS_VARIABLE = "CELERY_SAGAS_TEST_SETTINGS"


class WorkerExited(RuntimeError):
    """A worker ended while a test was waiting for it."""


class LocalWorker:
    """Runs ``celery -A <app> worker``. As a context manager, it is ready inside the block.

    ``settings`` are laid over the app's Celery configuration, in the worker only. ``env`` is added
    to this process's environment, and ``args`` to the command line.
    """

    def __init__(
        self,
        app: str,
        *,
        settings: Mapping[str, Any] | None = None,
        pool: str = "prefork",
        concurrency: int = 2,
        queues: str | Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        args: Sequence[str] = (),
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        self.name = f"worker-{uuid.uuid4().hex[:8]}"
        self.env = dict(env or {})
        if settings:
            self.env |= {APP_VARIABLE: app, SETTINGS_VARIABLE: dumps(_in_seconds(settings))}
            app = "celery_sagas.testing._overridden:app"
            # Celery lets these variables outrank any setting, and the shell's may be production's.
            for key in {"broker_url", "result_backend"} & settings.keys():
                self.env[f"CELERY_{key.upper()}"] = settings[key] or ""
        selected = queues if isinstance(queues, str) else ",".join(queues)
        self.command = [
            *(sys.executable, "-m", "celery", "-A", app, "worker", "--loglevel=INFO"),
            *(f"--hostname={self.name}@%h", f"--pool={pool}", f"--concurrency={concurrency}"),
            # Looking for neighbours costs a second at each start, and would find other tests'.
            *("--without-mingle", "--without-gossip"),
            *([f"--queues={selected}"] if selected else []),
            *args,
        ]
        self._cwd = cwd
        self._process: subprocess.Popen[bytes] | None = None
        self._log: Path | None = None
        self._earlier_logs = ""

    def __repr__(self) -> str:
        if self._process is None:
            return f"<{self.name}, not started>"
        return f"<{self.name}, {'running' if self.running else f'exit code {self.exit_code}'}>"

    def __enter__(self) -> LocalWorker:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._started().poll()

    def start(self, *, wait: bool = True) -> None:
        """Start the worker, or start it again after it has ended."""
        if self.running:
            raise RuntimeError(f"{self.name} is already running. Call restart() to replace it.")
        self.close()
        # The worker imports whatever the test can, pytest's additions to the path included.
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"}
        with tempfile.NamedTemporaryFile(prefix=self.name, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                self.command,
                cwd=self._cwd,
                env={**os.environ, **inherited, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # A group of its own, so that kill() reaches the pool.
            )
        if wait:
            self.wait_ready()

    def wait_ready(self, timeout: float = 120) -> None:
        """Wait until the worker is ready for tasks."""
        self._wait_for(" ready.\n", timeout, earlier="")

    def wait_for_log(self, text: str, timeout: float = 60) -> None:
        """Wait until the worker has printed ``text``."""
        self._wait_for(text, timeout, earlier=self._earlier_logs)

    def wait_for_exit(self, timeout: float = 60) -> int:
        """Wait until the worker has ended, and return its exit code."""
        wait_until(lambda: not self.running, f"{self.name} to end", timeout=timeout, workers=[self])
        return self._started().wait()

    def logs(self) -> str:
        """Return everything that the worker has printed, over all its runs."""
        return self._earlier_logs + self._current_log()

    def kill(self, signal: str | int = "SIGKILL") -> None:
        """Signal the main process. SIGKILL takes the pool along, as losing the machine would."""
        number = signals.Signals[signal] if isinstance(signal, str) else signal
        if number != signals.SIGKILL:
            self._started().send_signal(number)
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        self._started().wait()

    def stop(self, timeout: float = 60) -> int:
        """Ask for a warm shutdown, and return the exit code."""
        self.kill("SIGTERM")
        return self.wait_for_exit(timeout)

    def restart(self, *, wait: bool = True) -> None:
        """Stop the worker, and start it again."""
        self.stop()
        self.start(wait=wait)

    def close(self) -> None:
        """Stop the worker's processes, and delete its files. ``logs()`` still works."""
        if self._log is None:
            return
        if self._process is not None:
            self.kill()
        self._earlier_logs = self.logs()
        self._log.unlink()
        self._log = None

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise RuntimeError(f"{self.name} has not been started. Call start() first.")
        return self._process

    def _current_log(self) -> str:
        return self._log.read_text("utf-8", "replace") if self._log else ""

    def _wait_for(self, text: str, timeout: float, earlier: str) -> None:
        def logged() -> bool:
            ended = not self.running  # Asked first: a worker may log the text and then end.
            found = text in earlier + self._current_log()
            if ended and not found:
                raise WorkerExited(f"{self.name} ended before logging {text!r}.\n{log_tail(self)}")
            return found

        wait_until(logged, f"{self.name} to log {text!r}", timeout=timeout, workers=[self])


def _in_seconds(value: Any) -> Any:
    """Settings travel as JSON, which has no ``timedelta``."""
    if isinstance(value, Mapping):
        return {key: _in_seconds(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_seconds(item) for item in value]
    return value.total_seconds() if isinstance(value, timedelta) else value
