"""The databases that a harness runs on: a fresh one in memory, or the test's own transaction."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from celery_sagas.api.errors import InvalidArgument, SagasError, SchemaError
from celery_sagas.store import schema, tables
from celery_sagas.store.database import Database
from celery_sagas.store.dialects.base import schema_of
from celery_sagas.store.engines import create_engine
from celery_sagas.store.sessions.callers import connection_of, pretend_commits

# An engine keeps the statements that it has compiled, which is most of a short test's cost.
_spare_engines: list[sa.Engine] = []


def open_database(source: Database | sa.Engine | sa.URL | str | None, session: Any) -> Database:
    if session is not None and source is not None:
        raise InvalidArgument("Both database= and session= were given. Give only one of them.")
    if session is not None:
        return SessionDatabase(session)
    if source is None:
        return MemoryDatabase()
    if isinstance(source, Database):
        return source
    database = Database(source)
    schema.migrate(database)
    return database


class MemoryDatabase(Database):
    def __init__(self) -> None:
        super().__init__(_spare_engines.pop() if _spare_engines else create_engine("sqlite://"))
        self._closed = False
        with self.engine.connect() as connection:
            _empty_tables().backup(_driver(connection))

    def begin(self) -> AbstractContextManager[sa.Connection]:  # type: ignore[override]
        if self._closed:
            raise SagasError("This harness is closed, and its database is gone. Open a new one.")
        return super().begin()

    connect = begin  # type: ignore[assignment]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            _spare_engines.append(self.engine)

    def _check_same(self, theirs: sa.Connection) -> None:
        place = "session: Harness(sagas, session=session)"
        if theirs.dialect.is_async:
            place = "database, by a synchronous URL: Harness(sagas, database=url)"
        raise InvalidArgument(
            "The session is not on the harness's in-memory database, so the two cannot commit "
            f"together. Open the harness on the test's {place}."
        )


class SessionDatabase(Database):
    """The test's connection, on which each of the engine's transactions is a savepoint."""

    def __init__(self, session: Any) -> None:
        self._session = session
        connection = self._connection()
        super().__init__(connection.engine)
        self.suits_threads, self.schema = False, schema_of(connection)
        if not sa.inspect(connection).has_table(tables.messages.name, self.schema):
            if self.dialect.ddl_commits:
                raise SchemaError(
                    "The test database has no saga tables, and on MySQL creating them would "
                    "commit the test's transaction. Call sagas.migrate() before it begins."
                )
            tables.metadata.create_all(connection)

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        session = self._orm_session()
        if session is not None:
            session.flush()
        connection = self._connection()
        try:
            with connection.begin_nested():
                yield connection
        finally:
            # A handler's session forbids these, and the connection outlives the handler.
            for name in ("commit", "rollback"):
                vars(connection).pop(name, None)
        if session is not None:
            session.expire_all()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        yield self._connection()

    def after_commit(self, session: object, callback: Callable[[], None]) -> None:
        super().after_commit(session, callback)
        pretend_commits(session)

    def is_nested(self) -> bool:
        return True

    def _orm_session(self) -> Session | None:
        target = self._session() if isinstance(self._session, scoped_session) else self._session
        return target if isinstance(target, Session) else None

    def _connection(self) -> sa.Connection:
        # Outside the session's own savepoint where possible, so that closing it undoes nothing.
        bind = getattr(self._orm_session(), "bind", None)
        connection = connection_of(bind if isinstance(bind, sa.Connection) else self._session)
        if connection.dialect.name == "sqlite" and not _driver(connection).in_transaction:
            # The driver would begin none for a savepoint, whose release would then commit.
            connection.exec_driver_sql("BEGIN")
        return connection


@cache
def _empty_tables() -> sqlite3.Connection:
    driver = sqlite3.connect(":memory:", check_same_thread=False)
    engine = sa.create_engine("sqlite://", creator=lambda: driver, poolclass=sa.StaticPool)
    with engine.begin() as connection:
        tables.metadata.create_all(connection, checkfirst=False)
        version = sa.Table(tables.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.Text))
        version.create(connection)
        connection.execute(version.insert().values(version_num=schema.REVISION))
    return driver


def _driver(connection: sa.Connection) -> Any:
    return connection.connection.dbapi_connection
