"""Which servers the suite may use, and fresh databases on them."""

import os
import uuid
from contextlib import contextmanager, suppress

import pytest
import sqlalchemy as sa

DATABASES = ("sqlite", "postgresql", "mysql")
BROKERS = ("redis", "rabbitmq")
SERVERS = ("postgresql", "mysql", *BROKERS)


def variable(server):
    return f"SAGAS_TEST_{server.upper()}"


def missing_servers():
    return [server for server in SERVERS if not os.environ.get(variable(server))]


def server_url(server):
    """The server's URL. Without one the test is left out, or fails in CI."""
    if server in missing_servers():
        unavailable(f"needs {server}: set {variable(server)} to its URL")
    return os.environ[variable(server)]


def unavailable(reason):
    """Leave the test out. CI leaves nothing out, so there it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def unique_name():
    return f"sagas_test_{uuid.uuid4().hex[:12]}"


@contextmanager
def fresh_database(kind, folder=None):
    """The URL of an empty database, dropped afterwards. SQLite's is a file in `folder`."""
    name = unique_name()
    if kind == "sqlite":
        yield f"sqlite:///{folder / name}.sqlite3"
        return
    server = sa.make_url(server_url(kind))
    admin = sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    try:
        yield server.set(database=name).render_as_string(hide_password=False)
    finally:
        with admin.connect() as connection:
            _DROP[kind](connection, name)


def _drop_postgresql(connection, name):
    connection.exec_driver_sql(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


def _drop_mysql(connection, name):
    # A transaction that the test left open would block the drop for ever.
    query = sa.text("SELECT id FROM information_schema.processlist WHERE db = :name")
    for session_id in connection.scalars(query, {"name": name}).all():
        with suppress(sa.exc.DBAPIError):  # It may have ended meanwhile.
            connection.exec_driver_sql(f"KILL {session_id}")
    connection.exec_driver_sql(f"DROP DATABASE IF EXISTS {name}")


_DROP = {"postgresql": _drop_postgresql, "mysql": _drop_mysql}
