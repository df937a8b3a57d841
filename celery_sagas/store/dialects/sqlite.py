"""SQLite."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.times import utc_now
from celery_sagas.store.dialects.base import Clock, Rows, Sql, on_conflict_update, schema_of
from celery_sagas.store.dialects.sqlite_keys import broken_keys
from celery_sagas.store.sql import Sweep

_BUSY_SECONDS = 30


class _Seal:
    """An authorizer, set once for each connection since that discards its prepared statements."""

    on = False

    def __call__(self, action: int, *_: object) -> int:
        refused = self.on and action == sqlite3.SQLITE_TRANSACTION
        return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


class Sqlite(Sql):
    names = ("sqlite",)
    drivers = ("pysqlite",)
    is_server = False
    protection = "SQLite's authorizer refuses a handler's commit or rollback."

    def __init__(
        self,
        connection: sa.Connection,
        endpoint: str,
        clock: Clock | None,
        *,
        own: bool,
        schema: str | None = None,
    ) -> None:
        super().__init__(connection, endpoint, clock or utc_now, own=own, schema=schema)

    def sweep(self, sweep: Sweep, /, **parameters: Any) -> Rows:
        return self.ask(_at_once(sweep), **parameters)

    @contextmanager
    def sealed(self, *, nested: bool) -> Iterator[None]:
        if (seal := self.connection.info.get(_Seal)) is None:
            self.driver.set_authorizer(seal := self.connection.info.setdefault(_Seal, _Seal()))
        seal.on, self.is_nested = True, nested
        try:
            yield
        finally:
            seal.on = False

    def state(self) -> Literal["open", "ended"]:
        return "ended" if self.has_ended() else "open"

    def has_ended(self) -> bool:
        return not self.driver.in_transaction

    def deferred_violation(self) -> Exception | None:
        if not (keys := broken_keys(self.driver)):
            return None
        error = sqlite3.IntegrityError(f"FOREIGN KEY constraint failed: {', '.join(keys)}")
        return sa.exc.IntegrityError(None, None, error)

    @staticmethod
    def is_refusal(error: BaseException) -> bool:
        return isinstance(error, sqlite3.DatabaseError) and str(error) == "not authorized"

    def autocommits(self) -> bool:
        driver: Any = self.connection.connection.driver_connection
        manual = driver.isolation_level is None or getattr(driver, "autocommit", None) is True
        return manual and not driver.in_transaction

    def interrupt(self) -> None:
        self.driver.interrupt()

    @classmethod
    def identity(cls, connection: sa.Connection) -> tuple[object, ...]:
        path = connection.exec_driver_sql("PRAGMA database_list").all()[0][2]
        return (os.path.realpath(path) if path else id(connection.connection.dbapi_connection),)

    @classmethod
    def check(cls, engine: sa.Engine) -> None:
        super().check(engine)
        if (schema := schema_of(engine)) not in (None, "main"):
            raise ConfigurationError(
                f'The engine\'s schema_translate_map puts the saga tables in "{schema}", but on '
                "SQLite they must be in the main database. Give Sagas an engine without that entry."
            )

    @staticmethod
    def engine_options(url: sa.URL) -> dict[str, Any]:
        pool = {"poolclass": sa.StaticPool} if url.database in (None, "", ":memory:") else {}
        return {"connect_args": {"timeout": _BUSY_SECONDS, "check_same_thread": False}, **pool}

    @staticmethod
    def begin(connection: sa.Connection) -> None:
        driver: Any = connection.connection.dbapi_connection
        if not driver.in_transaction:
            # SQLite has no row locks, and cannot wait to turn a read lock into a write lock.
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    @staticmethod
    def upsert(table: sa.Table, unique: Sequence[str], changed: Sequence[str]) -> sa.Insert:
        return on_conflict_update(sqlite.insert(table), unique, changed)

    @staticmethod
    def _ignoring(table: sa.Table) -> sa.Insert:
        statement = sqlite.insert(table).on_conflict_do_nothing()
        return statement.execution_options(preserve_rowcount=True)


@cache
def _at_once(sweep: Sweep) -> sa.Executable:
    return sweep.change.where(sweep.key.in_(sweep.find)).returning(*sweep.returning or [sweep.key])
