"""How transactions begin: our own, or the caller's."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.errors import ConfigurationError, InvalidArgument
from celery_sagas.store import sessions
from celery_sagas.store.engines import check_backend, create_engine

_databases: weakref.WeakSet["Database"] = weakref.WeakSet()


class Database:
    """A database reached through a SQLAlchemy engine.

    A framework that owns its connections overrides ``begin``, ``brief``, ``has_caller``,
    ``join`` and ``after_commit``.
    """

    def __init__(self, source: sa.Engine | sa.URL | str | None) -> None:
        self.engine = source if isinstance(source, sa.Engine) else create_engine(source)
        self.owned = self.engine is not source
        self.backend = self.engine.dialect.name
        check_backend(self.backend)
        if self.engine.dialect.is_async:
            raise ConfigurationError("The engine is async. Give Sagas a synchronous one.")
        self._transactional = self._brief = self.engine
        if self.backend != "sqlite" and not self.owned:
            self._transactional = self.engine.execution_options(isolation_level="READ COMMITTED")
            level = "AUTOCOMMIT" if self.backend == "postgresql" else "READ COMMITTED"
            self._brief = self.engine.execution_options(isolation_level=level)
        self._accepted: weakref.WeakSet[Any] = weakref.WeakSet([self.engine.pool])
        _databases.add(self)

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        """A new transaction, committed when the block ends."""
        with self._transactional.begin() as connection:
            driver: Any = connection.connection.dbapi_connection
            if self.backend == "sqlite" and not driver.in_transaction:
                # SQLite has no row locks, and cannot wait to turn a read lock into a write lock.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def brief(self) -> Iterator[sa.Connection]:
        """A connection for reading, or for one writing statement, at the least cost."""
        with self._brief.begin() as connection:
            if self.backend == "postgresql" and self.owned:
                # SQLAlchemy's option for this would add a quarter to a send's CPU time.
                driver: Any = connection.connection.dbapi_connection
                driver.autocommit = True
            yield connection

    def has_caller(self, session: object) -> bool:
        """Whether the work belongs in a transaction that the caller will commit."""
        return session is not None

    @contextmanager
    def join(self, session: object) -> Iterator[sa.Connection]:
        """The caller's connection, which is neither committed nor closed."""
        connection = sessions.connection_of(session)
        if connection.engine.pool not in self._accepted:
            self._check_same(connection)
            self._accepted.add(connection.engine.pool)
        yield connection

    def after_commit(self, session: object, callback: Callable[[], None]) -> None:
        sessions.after_commit(session, callback)

    def check_usable(self) -> None:
        """Raise if the handler that just returned has left its transaction unable to commit."""

    def release(self) -> None:
        """Close what the calling thread holds, as it is about to end."""

    def close(self) -> None:
        if self.owned:
            self.engine.dispose()

    def _check_same(self, theirs: sa.Connection) -> None:
        same = theirs.dialect.name.replace("mariadb", "mysql") == self.backend.replace(
            "mariadb", "mysql"
        )
        if same:
            with self.brief() as ours:
                same = sessions.identity(ours) == sessions.identity(theirs)
        if not same:
            raise InvalidArgument(
                f"The session is on another database ({_shown(theirs.engine)}) than the sagas "
                f"({_shown(self.engine)}), so the two cannot commit together. Pass a session on "
                "the sagas' database, or none."
            )


def _shown(engine: sa.Engine) -> str:
    return engine.url.set(query={}).render_as_string(hide_password=True)


def _before_fork() -> None:
    # SQLite keeps its file locks in process memory: a child that inherits an open connection
    # believes that it holds them.
    for database in list(_databases):
        if database.backend == "sqlite" and isinstance(database.engine.pool, sa.QueuePool):
            database.engine.dispose()


def _in_child() -> None:
    for database in list(_databases):
        if database.backend != "sqlite":
            database.engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
