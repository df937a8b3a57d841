"""MySQL and MariaDB."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, cast

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from celery_sagas.api.errors import SchemaError
from celery_sagas.api.ids import new_id
from celery_sagas.store import liveness
from celery_sagas.store.columns import MYSQL, Bytes
from celery_sagas.store.dialects.base import SERVER_OPTIONS, OnConflict, Rows, Sql, fields_of
from celery_sagas.store.dialects.mysql_screen import NOT_IN_THIS_STATE, Screen
from celery_sagas.store.dialects.syntax import REFUSAL, Syntax, mysql_syntax
from celery_sagas.store.faults import fault_of
from celery_sagas.store.sql import ENDPOINT, Sweep, among, using
from celery_sagas.store.tables import messages

# Half of the 1 MB at which drivers split a batch, as a byte may take two to write.
_BATCH_BYTES = 500_000
_IN_TRANSACTION = 1
_UNKNOWN_SESSION = 1094
_SAVEPOINT = "celery_sagas_seal"
_BOUNDS = "SET innodb_lock_wait_timeout = {:d}, wait_timeout = {:d}"
_ABOUT_SESSION = (
    "SELECT @@innodb_lock_wait_timeout, @@wait_timeout, @@sql_mode, CONNECTION_ID(),"
    " @@hostname, @@port, @@server_id"
)
_SCREENED = (
    "A handler's statements are screened, and one that would commit or roll back is not sent. "
    "A commit inside a stored procedure is noticed only afterwards."
)

_m = messages.c
_LANES = using(
    sa.select(_m.lane.label("id"), sa.func.min(_m.available_at).label("first"))
    .where(_m.endpoint == ENDPOINT)
    .group_by(_m.endpoint, _m.lane),
    messages,
    "messages_lane",
)


class _Session(NamedTuple):
    # The connection's own values of the settings that we change.
    lock_wait: int
    idle: int
    syntax: Syntax
    # The server's number for it. None if the driver was greeted with another, as by a proxy.
    number: int | None
    server: list[object]
    # Made in advance, since mysqlclient does not show its socket while a statement is running.
    hang_up: Callable[[], None]


class MySql(Sql):
    names = MYSQL
    drivers = "pymysql", "mysqldb"
    lanes_query = _LANES
    ddl_commits = True
    # A caller's transaction may be REPEATABLE READ.
    reads_snapshots = True
    waits_before_filtering = True
    sweeps_in_steps = True
    levels = "READ COMMITTED", "READ COMMITTED"
    identity_query = "SELECT database(), @@hostname, @@port, @@datadir"
    protection = "Handlers run in an XA transaction, in which the server refuses their commits."
    _screen: Screen | None = None

    def insert(
        self,
        table: sa.Table,
        rows: Sequence[Any],
        on_conflict: OnConflict = "fail",
        unique: tuple[str, ...] = (),
    ) -> None:
        if len(rows) < 2:
            super().insert(table, rows, on_conflict, unique)
            return
        many = _many(
            self.connection.dialect, self.schema, table, fields_of(type(rows[0])), on_conflict
        )
        for statement, values in many.statements(self.endpoint, rows):
            self.connection.exec_driver_sql(statement, values)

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

    @contextmanager
    def bounded(self, lock_wait: float, idle: float) -> Iterator[None]:
        # These settings outlast the transaction, and the connection may be the application's.
        before = self._session
        self.connection.exec_driver_sql(_BOUNDS.format(math.ceil(lock_wait), math.ceil(idle)))
        try:
            yield
        finally:
            self._try(_BOUNDS.format(before.lock_wait, before.idle))

    def for_queue(self, idle: float) -> AbstractContextManager[None]:
        return self.bounded(1, idle)

    @contextmanager
    def sealed(self, *, nested: bool) -> Iterator[None]:
        """Use an XA transaction, in which the server refuses whatever would commit, or a screen."""
        say, name = self.connection.exec_driver_sql, f"'celery_sagas_{new_id()}'"
        if nested or not self._start_xa(name):
            dbapi = self.connection.dialect.loaded_dbapi
            self._screen = Screen(self.own_driver, dbapi, self._session.syntax)
            self.protection = _SCREENED
            # If the transaction ends all the same, this savepoint is gone.
            say(f"SAVEPOINT {_SAVEPOINT}")
            with self._screen.installed():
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

    def state(self) -> Literal["open", "failed", "ended"]:
        if self._screen and self._screen.deadlock:
            return "failed"
        # mysqlclient raises the error of a text's later statement only when its result is read.
        # Left unread, it would be blamed on the batch's next handler.
        while hasattr(driver := self.own_driver, "discard_result") and driver.more_results():
            driver.next_result()
            driver.discard_result()
        return "ended" if self.has_ended() else "open"

    def has_ended(self) -> bool:
        return bool(self._screen and self._screen.has_ended())

    def would_escape(self, statement: object) -> bool:
        # XA or the screen refuses it.
        return False

    def may_commit(self, statement: object) -> bool:
        return bool(self._screen and self._screen.cannot_see_into(statement))

    @staticmethod
    def is_refusal(error: BaseException) -> bool:
        text = str(error)
        refused = error.args[:1] == (NOT_IN_THIS_STATE,) and "ACTIVE" in text
        return refused or REFUSAL in text or f"SAVEPOINT {_SAVEPOINT} does not exist" in text

    def autocommits(self) -> bool:
        driver: Any = self.connection.connection.driver_connection
        on = driver.get_autocommit() if hasattr(driver, "get_autocommit") else driver.autocommit
        return bool(on) and not getattr(driver, "server_status", 0) & _IN_TRANSACTION

    def sever(self, other: Sql, session: int, since: datetime) -> bool:
        # The number may be someone else's: to a proxy, which numbers its own sessions and acts on
        # KILL itself; on another server, after a failover; or after a restart.
        ours, theirs = self._session, cast(MySql, other)._session
        if not (ours.number and theirs.number == session and ours.server == theirs.server):
            return False
        uptime = self.connection.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Uptime'").one()[1]
        if self.now() - timedelta(seconds=int(uptime) + 1) > since:
            return False
        try:
            self.connection.exec_driver_sql(f"KILL CONNECTION {int(session)}")
        except sa.exc.DBAPIError as error:
            if not (error.orig and error.orig.args[0] == _UNKNOWN_SESSION):
                raise
        return True

    def hang_up(self) -> None:
        self._session.hang_up()

    @staticmethod
    def engine_options(url: sa.URL) -> dict[str, Any]:
        return SERVER_OPTIONS | {"connect_args": {"connect_timeout": 10, "charset": "utf8mb4"}}

    @staticmethod
    @contextmanager
    def migrating(connection: sa.Connection) -> Iterator[None]:
        # MySQL commits at each DDL statement, so this lock belongs to the connection.
        database = connection.exec_driver_sql("SELECT DATABASE()").scalar() or ""
        # Every version must give the lock the same name. MySQL 9.6 has no MD5() of its own.
        name = f"'celery_sagas.{hashlib.md5(database.encode(), usedforsecurity=False).hexdigest()}'"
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
    @contextmanager
    def inside(connection: sa.Connection, schema: str) -> Iterator[None]:
        # It must not return to the pool: it may have had no default database to go back to.
        connection.detach()
        connection.exec_driver_sql(f"USE {connection.dialect.identifier_preparer.quote(schema)}")
        yield

    @staticmethod
    def upsert(table: sa.Table, unique: Sequence[str], changed: Sequence[str]) -> sa.Insert:
        insert = mysql.insert(table)
        return insert.on_duplicate_key_update(
            {n: insert.inserted[n] for n in changed or ["endpoint"]}
        )

    @staticmethod
    def _ignoring(table: sa.Table) -> sa.Insert:
        return sa.insert(table).prefix_with("IGNORE").execution_options(preserve_rowcount=True)

    @property
    def _session(self) -> _Session:
        """Asked once for each connection. Kept in user variables, it would pin a proxy's."""
        driver = self.own_driver
        if not hasattr(driver, "celery_sagas_session"):
            row = self.connection.exec_driver_sql(_ABOUT_SESSION).one()
            lock_wait, idle, mode, number, *server = row
            syntax = mysql_syntax(backslashes="NO_BACKSLASH_ESCAPES" not in mode)
            is_direct = hasattr(driver, "thread_id") and driver.thread_id() == number
            driver.celery_sagas_session = _Session(
                lock_wait,
                idle,
                syntax,
                number if is_direct else None,
                server,
                liveness.breaker(driver),
            )
        return cast(_Session, driver.celery_sagas_session)

    def _start_xa(self, name: str) -> bool:
        """Start an XA transaction on MariaDB, unless it has none, as in some clusters.

        MySQL's would forbid temporary tables to an ordinary account, and upset a replica that has
        filters.
        """
        if not getattr(self.connection.dialect, "is_mariadb", False):
            return False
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


class _Many:
    """An INSERT of many rows, which drivers cannot be left to build.

    Most of them send an upsert row by row if it is in the form that MySQL 8 asks for.
    """

    def __init__(
        self,
        dialect: Any,
        schema: str | None,
        table: sa.Table,
        fields: tuple[str, ...],
        on_conflict: OnConflict,
    ) -> None:
        quote, columns = dialect.identifier_preparer.quote, [table.c[name] for name in fields]
        names = [quote(name) for name in ("endpoint", *fields)]
        target = ".".join(map(quote, filter(None, (schema, table.name))))
        self._head = f"INSERT INTO {target} ({', '.join(names)}) VALUES "
        hexed = dialect.driver == "aiomysql"
        marks = ("UNHEX(%s)" if hexed and each.type is Bytes else "%s" for each in columns)
        self._row = f"(%s, {', '.join(marks)})"
        self._writers = [
            (each.name, each.type.dialect_impl(dialect).bind_processor(dialect)) for each in columns
        ]
        aliased = not dialect.is_mariadb and dialect.server_version_info >= (8, 0, 19)
        alias, new = (" AS new", "new.{}") if aliased else ("", "VALUES({})")
        changed = names if on_conflict == "replace" else names[:1]
        changes = ", ".join(f"{name} = {new.format(name)}" for name in changed)
        self._tail = "" if on_conflict == "fail" else f"{alias} ON DUPLICATE KEY UPDATE {changes}"

    def statements(
        self, endpoint: str, rows: Sequence[Any]
    ) -> Iterator[tuple[str, tuple[Any, ...]]]:
        values: list[Any] = []
        count = size = 0
        for row in rows:
            given = vars(row)
            own = [write(given[name]) if write else given[name] for name, write in self._writers]
            length = sum(len(each) if isinstance(each, str | bytes) else 20 for each in own)
            if count and size + length > _BATCH_BYTES:
                yield self._text(count), tuple(values)
                values, count, size = [], 0, 0
            values += [endpoint, *own]
            count, size = count + 1, size + length
        yield self._text(count), tuple(values)

    def _text(self, count: int) -> str:
        return self._head + ", ".join([self._row] * count) + self._tail


_many = lru_cache(maxsize=256)(_Many)


@cache
def _in_steps(sweep: Sweep) -> tuple[sa.Executable, set[str], sa.Executable]:
    """A change by any other index would lock, or wait for, the rows that it passes over."""
    found = among(sweep.key, "found")
    table: Any = sweep.change.table
    # An UPDATE refuses a parameter that it does not use.
    names = set(sweep.change.compile(dialect=mysql.dialect(), column_keys=[]).binds)
    return sweep.change.where(found), names, using(sa.select(*sweep.returning).where(found), table)
