"""Private servers: each has a temporary folder and loopback ports, and may be killed freely."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import kombu
import psutil
import sqlalchemy as sa

from chaos.waiting import wait_until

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


def _program(name: str, package: str) -> str:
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
            wait_until(self._is_ready, f"{type(self).__name__} to start", limit=150)

    def kill(self) -> None:
        if self._process is not None:
            _end(self._process)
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


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        kill_tree(process.pid)
        process.wait()


class Database(Server):
    def _answers(self) -> bool:
        try:
            with sa.create_engine(self.url(), poolclass=sa.NullPool).connect():
                return True
        except sa.exc.OperationalError:
            return False


class PostgreSQL(Database):
    def url(self, port: int | None = None) -> str:
        return f"postgresql+psycopg://chaos@{HOST}:{port or self.port}/postgres"

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        initdb = _program("initdb", "postgresql")
        self._run([initdb, "--pgdata=data", "--username=chaos", "--auth=trust", "--no-sync"])

    def __exit__(self, *error: object) -> None:
        # A killed server would leave its shared memory segment behind.
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
        super().__exit__(*error)

    def _command(self) -> list[str]:
        postgres = _program("postgres", "postgresql")
        options = ["-c", "dynamic_shared_memory_type=mmap", "-k", ""]
        return [postgres, "-D", "data", "-h", HOST, "-p", str(self.port), *options]


class MariaDB(Database):
    def url(self, port: int | None = None) -> str:
        return f"mysql+pymysql://root@{HOST}:{port or self.port}/test"

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        install = _program("mariadb-install-db", "mariadb-server")
        self._run([install, *self._options(), "--auth-root-authentication-method=normal"])

    def _command(self) -> list[str]:
        address = [f"--bind-address={HOST}", f"--port={self.port}", "--socket=socket"]
        return [_program("mariadbd", "mariadb-server"), *self._options(), *address]

    def _options(self) -> list[str]:
        return ["--no-defaults", f"--datadir={self.folder}/data", "--character-set-server=utf8mb4"]


class PgBouncer(Database):
    """Transaction mode, with so few server connections that clients keep swapping them."""

    def __init__(self, behind: PostgreSQL) -> None:
        super().__init__()
        self._behind = behind

    def url(self, port: int | None = None) -> str:
        return self._behind.url(port or self.port)

    def _command(self) -> list[str]:
        config = self.folder / "pgbouncer.ini"
        config.write_text(
            f"[databases]\n* = host={HOST} port={self._behind.port} user=chaos\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\n"
            "default_pool_size = 4\nserver_round_robin = 1\n"
        )
        config.chmod(0o644)
        return [_program("pgbouncer", "pgbouncer"), str(config)]


class Broker(Server):
    def wipe(self) -> None:
        """Kill it and delete all that it stored."""
        self.kill()
        shutil.rmtree(self.folder / "data", ignore_errors=True)

    def _answers(self) -> bool:
        try:
            with kombu.Connection(self.url()) as connection:
                connection.ensure_connection(max_retries=0)
                return True
        except kombu.exceptions.OperationalError:
            return False


class Redis(Broker):
    def url(self, port: int | None = None) -> str:
        return f"redis://{HOST}:{port or self.port}/0"

    def _command(self) -> list[str]:
        redis = _program("redis-server", "redis-server")
        return [redis, "--bind", HOST, "--port", str(self.port), "--save", ""]


class RabbitMQ(Broker):
    def __init__(self, config: str = "") -> None:
        """`config` holds extra lines of rabbitmq.conf."""
        super().__init__()
        self._config = config
        self._epmd_port, self._node_port = free_port(), free_port()

    def url(self, port: int | None = None) -> str:
        return f"amqp://guest:guest@{HOST}:{port or self.port}//"

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        config = self.folder / "rabbitmq.conf"
        config.write_text(f"listeners.tcp.local = {HOST}:{self.port}\n{self._config}\n")
        config.chmod(0o644)
        # Erlang would otherwise leave a name server behind as a daemon, or join the machine's.
        stack.callback(_end, self._spawn([_program("epmd", "rabbitmq-server")]))

    def _command(self) -> list[str]:
        return [_program("rabbitmq-server", "rabbitmq-server")]

    def _environment(self) -> dict[str, str]:
        return super()._environment() | {
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"chaos{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._node_port),
            "RABBITMQ_CONF_ENV_FILE": f"{self.folder}/rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": f"{self.folder}/rabbitmq.conf",
            "RABBITMQ_CONFIG_FILES": f"{self.folder}/conf.d",
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{self.folder}/advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.folder}/plugins",
            "RABBITMQ_MNESIA_BASE": f"{self.folder}/data",
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
        }
