"""MySQL and MariaDB."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from functools import cache
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from celery_sagas.api.errors import SchemaError
from celery_sagas.api.ids import new_id
from celery_sagas.store.columns import MYSQL
from celery_sagas.store.dialects.base import SERVER_OPTIONS, Rows, Sql
from celery_sagas.store.faults import fault_of
from celery_sagas.store.sql import ENDPOINT, Sweep, among, using
from celery_sagas.store.tables import messages

# A pooled connection that sat idle this long is tested before use; a busy one is not.
_PING_AFTER = 1.0
_IN_TRANSACTION = 1
_NOT_IN_THIS_STATE, _UNKNOWN_SESSION = 1399, 1094
_SAVEPOINT = "celery_sagas_seal"

_m = messages.c
_LANES = using(
    sa.select(_m.lane, sa.func.min(_m.available_at))
    .where(_m.endpoint == ENDPOINT)
    .group_by(_m.endpoint, _m.lane),
    messages,
    "messages_lane",
)


class MySql(Sql):
    names = MYSQL
    driver_name = "pymysql"
    ddl_commits = True
    # A caller's transaction may be REPEATABLE READ.
    reads_snapshots = True
    waits_before_filtering = True
    sweeps_in_steps = True
    levels = "READ COMMITTED", "READ COMMITTED"
    identity_query = "SELECT database(), @@hostname, @@port, @@datadir"

    def sweep(self, sweep: Sweep, /, **parameters: Any) -> Rows:
        found = self.execute(sweep.find, **parameters).all()
        if not found:
            return ()
        change, names, read = _in_steps(sweep)
        keys = [row[0] for row in found]
        self.do(
            change, **{name: parameters[name] for name in names & parameters.keys()}, found=keys
        )
        return self.ask(read, found=keys) if sweep.returning else found

    @staticmethod
    def beyond(columns: Sequence[Any], values: Sequence[Any], past: Callable[..., Any]) -> Any:
        return past(columns[0], values[0]) | (columns[0] == values[0]) & past(columns[1], values[1])

    def lanes(self) -> Rows:
        return self.ask(_LANES)

    @contextmanager
    def bounded(self, lock_wait: float, idle: float) -> Iterator[None]:
        # These settings outlast the transaction, and the connection may be the application's.
        # While the last is on, MySQL allows no temporary table in an XA transaction.
        self.connection.exec_driver_sql(
            "SET @sagas_lock = @@innodb_lock_wait_timeout, @sagas_idle = @@wait_timeout, "
            f"innodb_lock_wait_timeout = {math.ceil(lock_wait)}, wait_timeout = {math.ceil(idle)}"
            "/*!80029 , @sagas_xa = @@xa_detach_on_prepare, xa_detach_on_prepare = OFF */"
        )
        try:
            yield
        finally:
            self._try(
                "SET innodb_lock_wait_timeout = @sagas_lock, wait_timeout = @sagas_idle"
                "/*!80029 , xa_detach_on_prepare = @sagas_xa */"
            )

    def for_queue(self, idle: float) -> AbstractContextManager[None]:
        return self.bounded(1, idle)

    @contextmanager
    def sealed(self, *, nested: bool) -> Iterator[None]:
        """In an XA transaction the server refuses whatever would commit, or follow a deadlock."""
        say, name = self.connection.exec_driver_sql, f"'celery_sagas_{new_id()}'"
        if nested or not self._start(name):
            # If the transaction ends, this savepoint is gone.
            say(f"SAVEPOINT {_SAVEPOINT}")
            yield
            say(f"RELEASE SAVEPOINT {_SAVEPOINT}")
            return
        try:
            yield
            say(f"XA END {name}")
            say(f"XA COMMIT {name} ONE PHASE")
        except BaseException:
            self._try(f"XA END {name}")
            self._try(f"XA ROLLBACK {name}")
            raise

    def state(self) -> Literal["open"]:
        return "open"

    @staticmethod
    def is_refusal(error: BaseException) -> bool:
        refused = error.args[:1] == (_NOT_IN_THIS_STATE,) and "ACTIVE" in str(error)
        return refused or f"SAVEPOINT {_SAVEPOINT} does not exist" in str(error)

    def autocommits(self) -> bool:
        driver: Any = self.connection.connection.driver_connection
        return driver.get_autocommit() and not getattr(driver, "server_status", 0) & _IN_TRANSACTION

    def sever(self, session: int, since: datetime) -> None:
        try:
            self.connection.exec_driver_sql(f"KILL CONNECTION {int(session)}")
        except sa.exc.DBAPIError as error:
            if not (error.orig and error.orig.args[0] == _UNKNOWN_SESSION):
                raise

    @staticmethod
    def engine_options(url: sa.URL) -> dict[str, Any]:
        return SERVER_OPTIONS | {"connect_args": {"connect_timeout": 10, "charset": "utf8mb4"}}

    @staticmethod
    def prepare(engine: sa.Engine) -> None:
        @sa.event.listens_for(engine, "checkin")
        def note_idle(driver: Any, record: Any) -> None:
            record.info["idle_since"] = time.monotonic()

        @sa.event.listens_for(engine, "checkout")
        def ping_if_idle(driver: Any, record: Any, proxy: Any) -> None:
            now = time.monotonic()
            if now - record.info.pop("idle_since", now) > _PING_AFTER:
                try:
                    engine.dialect.do_ping(driver)
                except engine.dialect.loaded_dbapi.Error as error:
                    raise sa.exc.InvalidatePoolError from error

    @staticmethod
    @contextmanager
    def migrating(connection: sa.Connection) -> Iterator[None]:
        # MySQL commits at each DDL statement, so this lock belongs to the connection.
        name = "CONCAT('celery_sagas.', MD5(DATABASE()))"
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({name}, 600)").scalar():
            raise SchemaError(
                "Another migration has been running for ten minutes. Try again later."
            )
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            connection.exec_driver_sql(f"SELECT RELEASE_LOCK({name})")

    @staticmethod
    def upsert(table: sa.Table, unique: Sequence[str], changed: Sequence[str]) -> sa.Insert:
        insert = mysql.insert(table)
        return insert.on_duplicate_key_update(
            {n: insert.inserted[n] for n in changed or ["endpoint"]}
        )

    @staticmethod
    def _ignoring(table: sa.Table) -> sa.Insert:
        return sa.insert(table).prefix_with("IGNORE").execution_options(preserve_rowcount=True)

    def _start(self, name: str) -> bool:
        """Returns False if the server, as in some clusters, has no XA."""
        try:
            self.connection.exec_driver_sql(f"XA START {name}")
        except sa.exc.DBAPIError as error:
            if fault_of(error):
                raise
            return False
        return True

    def _try(self, statement: str) -> None:
        """Clean up, on a connection that may be lost or that SQLAlchemy has given up."""
        with suppress(Exception), self.driver.cursor() as cursor:
            cursor.execute(statement)


@cache
def _in_steps(sweep: Sweep) -> tuple[sa.Executable, set[str], sa.Executable]:
    """A change by any other index would lock, or wait for, the rows that it passes over."""
    found = among(sweep.key, "found")
    table: Any = sweep.change.table
    # An UPDATE refuses a parameter that it does not use.
    names = set(sweep.change.compile(dialect=mysql.dialect(), column_keys=[]).binds)
    return sweep.change.where(found), names, using(sa.select(*sweep.returning).where(found), table)
