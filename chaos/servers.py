"""The databases and brokers that a campaign can start."""

from __future__ import annotations

import contextlib
import shutil
import signal
import uuid

import kombu
import sqlalchemy as sa

from chaos.server import HOST, Server, end, free_port, program


class Database(Server):
    name: str  # Of the database that `url` leads to.

    def use_new_database(self) -> None:
        name = f"chaos_{uuid.uuid4().hex}"
        engine = sa.create_engine(self.url(), poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        self.name = name

    def _answers(self) -> bool:
        try:
            with sa.create_engine(self.url(), poolclass=sa.NullPool).connect():
                return True
        except sa.exc.OperationalError:
            return False


class PostgreSQL(Database):
    name = "postgres"

    def url(self, port: int | None = None) -> str:
        return f"postgresql+psycopg://chaos@{HOST}:{port or self.port}/{self.name}"

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        initdb = program("initdb", "postgresql")
        self._run([initdb, "--pgdata=data", "--username=chaos", "--auth=trust", "--no-sync"])

    def __exit__(self, *error: object) -> None:
        # A killed server would leave its shared memory segment behind.
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
        super().__exit__(*error)

    def _command(self) -> list[str]:
        postgres = program("postgres", "postgresql")
        options = ["-c", "dynamic_shared_memory_type=mmap", "-k", ""]
        return [postgres, "-D", "data", "-h", HOST, "-p", str(self.port), *options]


class MariaDB(Database):
    name = "test"

    def url(self, port: int | None = None) -> str:
        return f"mysql+pymysql://root@{HOST}:{port or self.port}/{self.name}"

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        install = program("mariadb-install-db", "mariadb-server")
        self._run([install, *self._options(), "--auth-root-authentication-method=normal"])

    def _command(self) -> list[str]:
        address = [f"--bind-address={HOST}", f"--port={self.port}", "--socket=socket"]
        return [program("mariadbd", "mariadb-server"), *self._options(), *address]

    def _options(self) -> list[str]:
        return ["--no-defaults", f"--datadir={self.folder}/data", "--character-set-server=utf8mb4"]


class PgBouncer(Database):
    """Transaction mode, with so few server connections that clients keep swapping them."""

    def __init__(self, behind: PostgreSQL, user: str = "chaos") -> None:
        """Every client reaches the server as `user`."""
        super().__init__()
        self._behind, self._user = behind, user

    def url(self, port: int | None = None) -> str:
        return self._behind.url(port or self.port)

    def _command(self) -> list[str]:
        config = self.folder / "pgbouncer.ini"
        config.write_text(
            f"[databases]\n* = host={HOST} port={self._behind.port} user={self._user}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\n"
            "default_pool_size = 4\nserver_round_robin = 1\n"
        )
        config.chmod(0o644)
        return [program("pgbouncer", "pgbouncer"), str(config)]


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
        redis = program("redis-server", "redis-server")
        return [redis, "--bind", HOST, "--port", str(self.port), "--save", ""]


class RabbitMQ(Broker):
    def __init__(self, **settings: int) -> None:
        """`settings` are those of the `rabbit` application, such as `consumer_timeout`."""
        super().__init__()
        self._settings = " ".join(f"-rabbit {name} {value}" for name, value in settings.items())
        self._epmd_port, self._node_port = free_port(), free_port()

    def url(self, port: int | None = None) -> str:
        return f"amqp://guest:guest@{HOST}:{port or self.port}//"

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        config = self.folder / "rabbitmq.conf"
        config.write_text(f"listeners.tcp.local = {HOST}:{self.port}\n")
        config.chmod(0o644)
        # Erlang would otherwise leave a name server behind as a daemon, or join the machine's.
        stack.callback(end, self._spawn([program("epmd", "rabbitmq-server")]))

    def _command(self) -> list[str]:
        return [program("rabbitmq-server", "rabbitmq-server")]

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
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": self._settings,
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
        }
