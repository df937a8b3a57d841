"""How transactions begin: our own, or the caller's."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.errors import ConfigurationError, InvalidArgument
from celery_sagas.store.dialects import dialect_named
from celery_sagas.store.engines import create_engine
from celery_sagas.store.sessions import callers, savepoints

_databases: weakref.WeakSet["Database"] = weakref.WeakSet()


class Database:
    """A database reached through a SQLAlchemy engine.

    A framework that owns its connections overrides the public methods.
    """

    def __init__(self, source: sa.Engine | sa.URL | str | None) -> None:
        self.engine = source if isinstance(source, sa.Engine) else create_engine(source)
        self.owned = self.engine is not source
        self.dialect = dialect_named(self.engine.dialect.name)
        if self.engine.dialect.is_async:
            raise ConfigurationError("The engine is async. Give Sagas a synchronous one.")
        self._transactional = self._single = self.engine
        if self.dialect.levels and not self.owned:
            self._transactional, self._single = (
                self.engine.execution_options(isolation_level=each) for each in self.dialect.levels
            )
        self._accepted: weakref.WeakSet[Any] = weakref.WeakSet([self.engine.pool])
        _databases.add(self)

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        """A new transaction, committed when the block ends."""
        with self._transactional.begin() as connection:
            self.dialect.begin(connection)
            yield connection

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A connection for reading, or for one writing statement, at the least cost."""
        with self._single.begin() as connection:
            if self.owned:
                self.dialect.skip_begin(connection)
            yield connection

    def is_nested(self) -> bool:
        """Whether ``begin`` would give a savepoint in a transaction that is already open."""
        return False

    @contextmanager
    def watching(
        self, connection: sa.Connection, begun: Callable[[], None], ran: Callable[[str], None]
    ) -> Iterator[None]:
        """Tell of each statement that a handler runs in our transaction, before and after."""

        def before(*_: object) -> None:
            begun()

        sa.event.listen(connection, "before_cursor_execute", before)
        after = savepoints.watch(connection, ran)
        try:
            yield
        finally:
            sa.event.remove(connection, "before_cursor_execute", before)
            sa.event.remove(connection, "after_cursor_execute", after)

    def has_caller(self, session: object) -> bool:
        """Whether the work belongs in a transaction that the caller will commit."""
        return session is not None and not self._autocommits(session)

    @contextmanager
    def join(self, session: object) -> Iterator[sa.Connection]:
        """The caller's connection, which is neither committed nor closed."""
        connection = callers.connection_of(session)
        if connection.engine.pool not in self._accepted:
            self._check_same(connection)
            self._accepted.add(connection.engine.pool)
        yield connection

    def after_commit(self, session: object, callback: Callable[[], None]) -> None:
        callers.after_commit(session, callback)

    def check_usable(self) -> None:
        """Raise if the handler that just returned has left its transaction unable to commit."""

    def was_closed(self) -> bool:
        """Whether a handler has had its framework close the transaction's connection."""
        return False

    def release(self) -> None:
        """Close what the calling thread holds, as it is about to end."""

    def close(self) -> None:
        if self.owned:
            self.engine.dispose()

    def _autocommits(self, session: object) -> bool:
        """Then it has no transaction to share, and one of our own keeps a change whole."""
        with self.join(session) as connection:
            return self.dialect(connection, "", None, own=False).autocommits()

    def _check_same(self, theirs: sa.Connection) -> None:
        with self.connect() as ours:
            same = self.dialect.shares_database(ours, theirs)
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
        if not database.dialect.is_server and isinstance(database.engine.pool, sa.QueuePool):
            database.engine.dispose()


def _in_child() -> None:
    for database in list(_databases):
        if database.dialect.is_server:
            database.engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
