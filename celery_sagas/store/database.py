"""How transactions begin: our own, or the caller's."""

import asyncio
import contextvars
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.store import liveness
from celery_sagas.store.dialects import dialect_named
from celery_sagas.store.dialects.base import Clock, Sql, schema_of
from celery_sagas.store.engines import engine_for, shown
from celery_sagas.store.faults import fault_of, is_read_only
from celery_sagas.store.sessions import callers, savepoints

_T = TypeVar("_T")
# For async callers with no session: as many as the connections that an engine of ours keeps.
_THREADS = 10

_databases: weakref.WeakSet["Database"] = weakref.WeakSet()


class Database:
    """A database reached through a SQLAlchemy engine.

    A framework that owns its connections overrides the public methods.
    """

    def __init__(self, source: sa.Engine | sa.URL | str | None) -> None:
        self.engine = engine_for(source)
        self.owned = self.engine is not source
        self.dialect = dialect_named(self.engine.dialect.name)
        self.dialect.check(self.engine)
        # Where the engine's schema_translate_map puts the tables.
        self.schema = schema_of(self.engine)
        # An engine of our own has its isolation level already.
        levels = None if self.owned else self.dialect.levels
        self._transactional, self._single = levels or ("", "")
        self._accepted: weakref.WeakSet[Any] = weakref.WeakSet([self.engine.pool])
        # Otherwise it has one connection, or in memory a separate database for each thread.
        self.suits_threads = not isinstance(
            self.engine.pool, sa.StaticPool | sa.SingletonThreadPool
        )
        # By process, since threads do not survive a fork.
        self._threads: dict[int, ThreadPoolExecutor] = {}
        # By process: an open connection, since the pool's bookkeeping costs as much as a `send`.
        self.kept: dict[int, sa.Connection] = {}
        _databases.add(self)

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        """A new transaction, committed when the block ends."""
        try:
            with self._open(self._transactional) as connection, connection.begin():
                if self.owned:
                    self.dialect.undo_skip_begin(connection)
                self.dialect.begin(connection)
                yield connection
        except Exception as error:
            self._follow_failover(error)
            raise

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A connection for reading, or for one writing statement, at the least cost."""
        try:
            if self.owned and self.dialect.joins_statements(self.engine.dialect.driver):
                yield from self._lend_kept()
                return
            with self._open(self._single) as connection, connection.begin():
                if self.owned:
                    self.dialect.skip_begin(connection)
                yield connection
        except Exception as error:
            self._follow_failover(error)
            raise

    def sql(self, connection: sa.Connection, endpoint: str, clock: Clock | None, own: bool) -> Sql:
        """A caller may translate schemas for tables of its own, but ours stay where they are."""
        schema = self.schema
        if not own and schema is None and schema_of(connection) is not None:
            schema = self.engine.dialect.default_schema_name
        return self.dialect(connection, endpoint, clock, own=own, schema=schema)

    def across_tasks(self) -> AbstractContextManager[None]:
        """Around a Celery task of ours, whose connection should be there for the next one."""
        return nullcontext()

    def leaving_no_connection(self) -> AbstractContextManager[None]:
        """Around reads that a long wait follows. A connection that they open is not kept."""
        return nullcontext()

    def release_for_stream(self) -> None:
        """Close the connection of a web request that streams, unless it is in a transaction."""

    def outside_pool(self) -> AbstractContextManager[None]:
        """Connect directly inside the block, where a pool would hide why connecting fails."""
        return nullcontext()

    def hides_connection(self) -> bool:
        """Whether a handler can reach its transaction only through a session that it asks for."""
        return self.suits_threads

    def is_nested(self) -> bool:
        """Whether ``begin`` would give a savepoint in a transaction that is already open."""
        return False

    @contextmanager
    def watching(
        self, connection: sa.Connection, begun: Callable[[str], None], ran: Callable[[str], None]
    ) -> Iterator[None]:
        """Tell of each statement that a handler runs in our transaction, before and after."""

        def before(_: sa.Connection, cursor: object, statement: str, *rest: object) -> None:
            begun(statement)

        sa.event.listen(connection, "before_cursor_execute", before)
        after = savepoints.watch(connection, ran)
        try:
            yield
        finally:
            sa.event.remove(connection, "before_cursor_execute", before)
            sa.event.remove(connection, "after_cursor_execute", after)

    @contextmanager
    def savepoint(self, session: Any) -> Iterator[None]:
        """A part of a handler that is rolled back alone if it raises. ``session`` is its own."""
        with session.begin_nested():
            yield

    def as_apps_error(self, error: Exception) -> Exception:
        """Return SQLAlchemy's error in the form that the application's own queries raise."""
        return error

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
        try:
            yield connection
        except Exception as error:
            if connection.engine.pool is self.engine.pool:
                self._follow_failover(error)
            raise

    def after_commit(self, session: object, callback: Callable[[], None]) -> None:
        callers.after_commit(session, self._aside(callers.connection_of(session), callback))

    async def off_loop(self, work: Callable[[], _T], *, takes_no_locks: bool = False) -> _T:
        """Do blocking work for a coroutine.

        Work with locks has its own threads. It may be waiting for a coroutine's transaction, which
        must not in turn have to wait for a thread.
        """
        if not self.suits_threads:
            return work()
        if (pid := os.getpid()) not in self._threads:
            self._threads.setdefault(pid, ThreadPoolExecutor(_THREADS, "sagas-aio"))
        run = partial(contextvars.copy_context().run, work)
        return await asyncio.get_running_loop().run_in_executor(
            None if takes_no_locks else self._threads[pid], run
        )

    def check_usable(self) -> None:
        """Raise if the handler that just returned has left its transaction unable to commit."""

    def was_closed(self) -> bool:
        """Whether a handler has had its framework close the transaction's connection."""
        return False

    def release(self) -> None:
        """Close what the calling thread holds, as it is about to end."""

    def return_kept(self) -> None:
        """Give the kept connection back to the pool."""
        if connection := self.kept.pop(os.getpid(), None):
            connection.close()

    def close(self) -> None:
        # Its threads end once they are idle and nothing refers to it.
        self._threads.pop(os.getpid(), None)
        if self.owned:
            self._replace_connections()

    def _follow_failover(self, error: Exception) -> None:
        """Replace the connections if one was read-only, since new ones may lead to a primary."""
        if is_read_only(error):
            self._replace_connections()
        elif fault_of(error) == "outage":
            self.return_kept()

    def _replace_connections(self) -> None:
        self.return_kept()
        self.engine.dispose()

    def _lend_kept(self) -> Iterator[sa.Connection]:
        pool = self.engine.pool
        connection = self._open("")
        try:
            self.dialect.skip_begin(connection)
            yield connection
            connection.commit()
        except BaseException:
            connection.close()
            raise
        is_current = pool is self.engine.pool and not connection.invalidated
        if not is_current or self.kept.setdefault(os.getpid(), connection) is not connection:
            connection.close()

    def _open(self, level: str) -> sa.Connection:
        engine, kept = self.engine, self.kept.pop(os.getpid(), None)
        connection = liveness.connect(engine, kept) if self.dialect.is_server else engine.connect()
        try:
            return connection.execution_options(isolation_level=level) if level else connection
        except BaseException:
            connection.close()
            raise

    def _aside(self, connection: sa.Connection, work: Callable[[], _T]) -> Callable[[], _T]:
        """The work, made fit for the connection's caller, who may be in ``run_sync`` on a loop."""
        if not connection.dialect.is_async:
            return work
        driver: Any = connection.connection.dbapi_connection
        # What follows a commit must happen even if the task is then cancelled.
        return partial(
            driver.run_async, lambda _: asyncio.shield(self.off_loop(work, takes_no_locks=True))
        )

    def _autocommits(self, session: object) -> bool:
        """Whether the session commits each statement, and so has no transaction to share."""
        with self.join(session) as connection:
            return self.sql(connection, "", None, False).autocommits()

    def _check_same(self, theirs: sa.Connection) -> None:
        def ours() -> tuple[object, ...]:
            with self.connect() as connection:
                return self.dialect.identity(connection)

        alike = theirs.dialect.name in self.dialect.names
        if not (alike and self._aside(theirs, ours)() == self.dialect.identity(theirs)):
            raise InvalidArgument(
                f"The session is on another database ({shown(theirs.engine.url)}) than the sagas "
                f"({shown(self.engine.url)}), so the two cannot commit together. Pass a session on "
                "the sagas' database, or none."
            )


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
