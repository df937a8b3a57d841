"""Which servers the suite may use, and fresh databases on them."""

import atexit
import os
import uuid
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import pytest
import sqlalchemy as sa

DATABASES = ("sqlite", "postgresql", "mysql")
#: A fixture's `params`: SQLite, and the other databases if the test is marked `every_database`.
DATABASES_BY_MARKER = (
    "sqlite",
    *(pytest.param(kind, marks=pytest.mark.further_database) for kind in DATABASES[1:]),
)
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


def started(server, stack):
    """Run one of `chaos.servers` until the stack closes. Its program may not be installed."""
    try:
        return stack.enter_context(server)
    except FileNotFoundError as error:
        unavailable(str(error))


def unique_name():
    return f"sagas_test_{uuid.uuid4().hex[:12]}"


@contextmanager
def administrator(kind):
    """A connection of the account that the server's URL names, for what only it may do."""
    options = {"isolation_level": "AUTOCOMMIT", "poolclass": sa.NullPool}
    with sa.create_engine(server_url(kind), **options).connect() as connection:
        yield connection


@contextmanager
def fresh_database(kind, folder=None, account=None):
    """The URL of an empty database, dropped afterwards. SQLite's is a file in `folder`.

    It belongs to an `ordinary_account`, like those that managed databases give.
    """
    name = unique_name()
    if kind == "sqlite":
        yield f"sqlite:///{folder / name}.sqlite3"
        return
    url = (account or _lasting_account(kind)).set(database=name)
    with administrator(kind) as connection:
        owner = f" OWNER {url.username}" if kind == "postgresql" else ""
        connection.exec_driver_sql(f"CREATE DATABASE {name}{owner}")
    try:
        yield url.render_as_string(hide_password=False)
    finally:
        with administrator(kind) as connection:
            _DROP[kind](connection, name)


@contextmanager
def ordinary_account(kind):
    """The server's URL with a new account, whose only rights are to make and use test databases."""
    user, password, pid = unique_name(), uuid.uuid4().hex, os.getpid()
    with administrator(kind) as connection:
        if kind == "postgresql":
            account = user
            connection.exec_driver_sql(f"CREATE USER {user} CREATEDB PASSWORD '{password}'")
        else:
            host = connection.scalar(sa.text("SELECT substring_index(user(), '@', -1)"))
            account = f"{user}@'{host}'"
            connection.exec_driver_sql(f"CREATE USER {account} IDENTIFIED BY '{password}'")
            connection.execute(sa.text(rf"GRANT ALL ON `sagas\_test\_%`.* TO {account}"))
    try:
        yield sa.make_url(server_url(kind)).set(username=user, password=password)
    finally:
        # A forked child gets here too, when it exits or when it frees this generator.
        if os.getpid() == pid:
            # A test that was interrupted may have left a database of its own.
            with suppress(sa.exc.DBAPIError), administrator(kind) as connection:
                connection.exec_driver_sql(f"DROP USER {account}")


@cache
def _lasting_account(kind):
    """One for each server, until this process ends."""
    stack = ExitStack()
    atexit.register(stack.close)
    url = stack.enter_context(ordinary_account(kind))
    if kind == "postgresql":
        with administrator(kind) as connection:
            # No test kills a shared server, so commits need not wait for its disk.
            connection.exec_driver_sql(f"ALTER USER {url.username} SET synchronous_commit = off")
    return url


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
