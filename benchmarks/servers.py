"""Finds the servers, and gives each trial a database and queues of its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from kombu import Connection

from chaos.servers import PostgreSQL

_own: dict[str, str] = {}


def url_of(server: str) -> str | None:
    if server == "sqlite":
        return "sqlite://"
    return _own.get(server) or os.environ.get(f"SAGAS_TEST_{server.upper()}")


@contextmanager
def own_postgresql() -> Iterator[None]:
    """Use a new server with stock settings. One for tests often has autovacuum or fsync off."""
    with PostgreSQL() as server:
        _own["postgresql"] = server.url()
        try:
            yield
        finally:
            del _own["postgresql"]


def _admin(server: str) -> sa.Connection:
    engine = sa.create_engine(url_of(server), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    return engine.connect()


def ensure_database(server: str, name: str, folder: Path) -> str:
    if server == "sqlite":
        return f"sqlite:///{folder / name}.sqlite3"
    with _admin(server) as connection:
        if server == "mysql":
            connection.exec_driver_sql(f"CREATE DATABASE IF NOT EXISTS {name}")
        elif not connection.scalar(sa.text(f"SELECT 1 FROM pg_database WHERE datname = '{name}'")):
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        return connection.engine.url.set(database=name).render_as_string(hide_password=False)


def drop_database(server: str, name: str) -> None:
    if server != "sqlite":
        force = " WITH (FORCE)" if server == "postgresql" else ""
        with _admin(server) as connection:
            connection.exec_driver_sql(f"DROP DATABASE IF EXISTS {name}{force}")


def delete_queues(broker: str, name: str) -> None:
    with Connection(url_of(broker)) as connection:
        channel = connection.default_channel
        if broker == "redis":
            for key in channel.client.scan_iter(f"*{name}*"):
                channel.client.delete(key)
            return
        for queue in (name, f"{name}.tasks", f"{name}.SagaTimeouts", f"{name}.reports"):
            channel.queue_delete(queue)
            channel.exchange_delete(queue)


def postgresql_settings() -> dict[str, str]:
    names = ("server_version", "fsync", "synchronous_commit", "autovacuum", "shared_buffers")
    with _admin("postgresql") as connection:
        return {name: connection.scalar(sa.text(f"SHOW {name}")) for name in names}
