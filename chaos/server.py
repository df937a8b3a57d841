"""A private server: it has a temporary folder and loopback ports, and may be killed freely."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from celery_sagas.testing.waiting import wait_until

HOST = "127.0.0.1"


def free_port() -> int:
    # Below the ephemeral range, or a client's socket could take the port during a restart.
    for port in random.SystemRandom().sample(range(20000, 32000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise OSError("No loopback port is free between 20000 and 32000.")


def kill_tree(pid: int) -> None:
    """SIGKILL a process and its descendants, which PostgreSQL puts in groups of their own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()  # So that it starts nothing between the listing and the killing.
        tree = [*root.children(recursive=True), root]
        for process in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not any(map(_is_running, tree)), f"process {pid} to die")


def _is_running(process: psutil.Process) -> bool:
    try:
        # A zombie's other threads may still hold its ports and file locks.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def program(name: str, package: str) -> str:
    # Debian keeps these off a user's PATH, and its /usr/sbin/rabbitmq-server is for the service.
    folders = [
        "/usr/lib/rabbitmq/bin",
        os.environ["PATH"],
        *glob.glob("/usr/lib/postgresql/*/bin"),
        "/usr/sbin",
    ]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise FileNotFoundError(f"{name} is not installed. On Debian: apt-get install {package}")
    return found


class Server:
    """Runs inside a `with` block, whose end removes its data."""

    def __init__(self) -> None:
        self.port = free_port()
        self._process: subprocess.Popen[bytes] | None = None
        # PostgreSQL and PgBouncer refuse to run as root.
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def url(self, port: int | None = None) -> str:
        """The server's address, or that of a proxy in front of it."""
        raise NotImplementedError

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix=f"chaos-{type(self).__name__.lower()}-"))
            stack.callback(shutil.rmtree, self.folder)
            if self._account:
                os.chown(self.folder, self._account.pw_uid, self._account.pw_gid)
            self._prepare(stack)
            stack.callback(self.kill)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        if self._process is None:
            self._process = self._spawn(self._command())
            wait_until(self._is_ready, f"{type(self).__name__} to start", timeout=150)

    def kill(self) -> None:
        if self._process is not None:
            end(self._process)
            self._process = None

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        """Make what the first start needs."""

    def _command(self) -> list[str]:
        raise NotImplementedError

    def _answers(self) -> bool:
        raise NotImplementedError

    def _environment(self) -> dict[str, str]:
        return {"PATH": os.environ["PATH"], "HOME": str(self.folder), "LANG": "C.UTF-8"}

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        account = self._account
        with (self.folder / "output.log").open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=account and account.pw_uid,
                group=account and account.pw_gid,
                extra_groups=account and [],
            )

    def _run(self, command: list[str]) -> None:
        if self._spawn(command).wait():
            raise self._failure()

    def _is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise self._failure()
        return self._answers()

    def _failure(self) -> RuntimeError:
        output = (self.folder / "output.log").read_text(errors="replace")
        return RuntimeError(f"{type(self).__name__} did not start:\n{output[-3000:]}")


def end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        kill_tree(process.pid)
        process.wait()
