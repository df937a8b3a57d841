"""pytest-celery nodes around local processes, for suites that run without Docker."""

from __future__ import annotations

import socket
from typing import Any

from kombu import Connection
from pytest_celery import CeleryTestBroker, CeleryTestWorker

from celery_sagas.testing.waiting import WaitTimeout
from celery_sagas.testing.workers import LocalWorker, WorkerExited

__all__ = ["BrokerNode", "WorkerNode"]


class WorkerNode(CeleryTestWorker):  # type: ignore[misc]
    """Lets pytest-celery use a ``LocalWorker`` in place of a container.

    Return it from your ``celery_worker`` fixture.
    """

    def __init__(self, process: LocalWorker, app: Any = None) -> None:
        super().__init__(_NO_CONTAINER, app)
        self.process = process

    def __repr__(self) -> str:
        return repr(self.process)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @property
    def worker_name(self) -> str:
        return self.process.name

    def name(self) -> str:
        """Return the worker's name."""
        return self.process.name

    def hostname(self) -> str:
        """Return the worker's node name, as in ``name@host``."""
        return f"{self.process.name}@{socket.gethostname()}"

    def ready(self) -> bool:
        """Wait until the worker is ready, and return whether it is still running."""
        self.process.wait_ready()
        return self.process.running

    def logs(self) -> str:
        """Return everything that the worker has printed."""
        return self.process.logs()

    def kill(self, signal: str | int = "SIGKILL", reload_container: bool = True) -> None:
        """Send a signal to the worker."""
        self.process.kill(signal)

    def restart(self, reload_container: bool = True, force: bool = False) -> None:
        """Stop the worker, and start it again."""
        self.process.restart()

    def teardown(self) -> None:
        """Stop the worker, and delete its files."""
        self.process.close()

    def wait_for_log(self, log: str, message: str = "", timeout: int = 60) -> None:
        """Wait until the worker has printed ``log``."""
        self.process.wait_for_log(log, timeout)

    def assert_log_does_not_exist(self, log: str, message: str = "", timeout: int = 1) -> None:
        """Fail if the worker has printed ``log``, or does so within ``timeout`` seconds."""
        # pytest-celery's own version recognises only the time-out error of its Docker library.
        try:
            self.process.wait_for_log(log, timeout)
        except (WaitTimeout, WorkerExited):
            return
        raise AssertionError(f"{self.name()} logged {log!r}. {message}")


class BrokerNode(CeleryTestBroker):  # type: ignore[misc]
    """Lets pytest-celery use a broker that is already running at ``url``.

    Return it from your ``celery_broker`` fixture.
    """

    def __init__(self, url: str, app: Any = None) -> None:
        super().__init__(_NO_CONTAINER, app)
        self.url = url

    def config(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the broker's address, in the form that pytest-celery expects."""
        return {"url": self.url, "host_url": self.url}

    def ready(self) -> bool:
        """Connect to the broker once, and return whether it is connected."""
        with Connection(self.url) as connection:
            return bool(connection.ensure_connection(max_retries=0).connected)

    def teardown(self) -> None:
        """Leave the broker running, since the test did not start it."""


class _NoContainer:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This node is not in Docker, so it has no container.{name}.")


_NO_CONTAINER: Any = _NoContainer()
