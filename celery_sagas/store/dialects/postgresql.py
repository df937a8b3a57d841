"""PostgreSQL."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from celery_sagas.store import arrays
from celery_sagas.store.columns import Name, UtcTime
from celery_sagas.store.dialects import base
from celery_sagas.store.dialects.base import Clock, OnConflict, Rows, Sql, first_in_lanes
from celery_sagas.store.dialects.drivers import replacing
from celery_sagas.store.dialects.script import Script
from celery_sagas.store.dialects.syntax import REFUSAL
from celery_sagas.store.dialects.templates import Line, template
from celery_sagas.store.faults import fault_of
from celery_sagas.store.sql import Array, Sweep, on_tables, one_plan
from celery_sagas.store.tables import metadata

_IDLE, _OPEN, _IN_ERROR = 0, 2, 3
_PG8000_STATUSES = {b"T": _OPEN, b"E": _IN_ERROR}
_MIGRATION_LOCK = 0x5A6A5_5C4E3A
_TRIAL = "celery_sagas_trial"
_MARK = "default_transaction_read_only"
_RAW_MARK = _MARK.encode()
_seals = itertools.count()

# The statistics of a queue's table say that it is nearly empty, even when it has a backlog.
_BY_INDEX = sa.text(
    "SELECT set_config('enable_seqscan', 'off', true), set_config('enable_sort', 'off', true),"
    " set_config('enable_bitmapscan', 'off', true), set_config('jit', 'off', true),"
    # A claim that a crash loses is only made again.
    " set_config('synchronous_commit', 'off', true)"
)
_OLDEST = sa.text(
    "SELECT pid, CAST(coalesce(backend_xmin, backend_xid) AS text) AS horizon,"
    " timezone('UTC', xact_start) AS since,"
    " age(coalesce(backend_xmin, backend_xid)) AS behind FROM pg_stat_get_activity(NULL)"
    " WHERE datid = (SELECT oid FROM pg_database WHERE datname = current_database())"
    " AND pid <> pg_backend_pid() AND coalesce(backend_xmin, backend_xid) IS NOT NULL"
    " ORDER BY behind DESC, xact_start LIMIT 1"
).columns(pid=sa.Integer, horizon=sa.String, since=UtcTime, behind=sa.Integer)
# Below 5,000 rows, a poor plan costs less than the analysis.
_OUTGROWN = sa.text(
    "SELECT CAST(CAST(oid AS regclass) AS text) FROM pg_class WHERE oid IN ("
    " SELECT to_regclass(concat(quote_ident(:schema) || '.', name))"
    " FROM unnest(CAST(:tables AS text[])) name)"
    " AND pg_stat_get_live_tuples(oid) > greatest(5000, 10 * reltuples)"
    " AND pg_has_role(relowner, 'USAGE')"
)
# The server would go on with a dead worker's statement, and keep its batch locked until that ended.
# The setting came with version 14, and other systems may refuse it.
_WATCH_CLIENT = sa.text(
    "SELECT set_config('client_connection_check_interval', '1000', true)"
    " WHERE current_setting('client_connection_check_interval', true) = '0'"
    " AND strpos(version(), 'linux') > 0"
)
_SEVER = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(:session)"
    " WHERE timezone('UTC', xact_start) <= :since"
).bindparams(sa.bindparam("since", type_=UtcTime()))
# It keeps to the ranges, as other lanes may hold the index entries of many finished rows. With
# "lane = id", the planner may read the index of times instead, through every other lane's backlog.
_IN_LANE = "lane BETWEEN id AND id AND available_at IS NOT NULL"
_LANES = (
    on_tables(
        "WITH RECURSIVE lanes(id, high) AS ("
        f" SELECT {first_in_lanes('lane', 'lane BETWEEN low AND high')}, high"
        " FROM unnest(CAST(:lows AS bigint[]), CAST(:highs AS bigint[])) AS ranges(low, high)"
        f" UNION ALL SELECT {first_in_lanes('lane', 'lane > id AND lane <= high')}, high"
        " FROM lanes WHERE id IS NOT NULL)"
        f" SELECT id, {first_in_lanes('available_at', _IN_LANE)} AS first"
        " FROM lanes WHERE id IS NOT NULL"
    )
    .bindparams(*(sa.bindparam(name, type_=Array()) for name in ("lows", "highs")))
    .columns(id=sa.BigInteger, first=UtcTime)
)


class PostgreSql(Sql):
    names = ("postgresql",)
    drivers = "psycopg", "psycopg2", "pg8000"
    levels = "READ COMMITTED", "AUTOCOMMIT"
    identity_query = "SELECT current_database(), extract(epoch FROM pg_postmaster_start_time())"
    lanes_query = one_plan(_LANES)
    protection = "The server refuses a handler's commit, and SQL that would roll back is not sent."

    def __init__(
        self,
        connection: sa.Connection,
        endpoint: str,
        clock: Clock | None,
        *,
        own: bool,
        schema: str | None = None,
    ) -> None:
        super().__init__(connection, endpoint, clock, own=own, schema=schema)
        # A caller's connection may have any driver, and listeners that expect its statements.
        scripted = own and self.joins_statements(connection.dialect.driver)
        self._script = Script(connection) if scripted else None
        # Only a script's error leaves out the seal's own text, which would read as a refusal.
        self.seals_midway = scripted
        self._seal = ""
        # Whether the seal's mark was there at the last look, and whether the seal has gone since.
        self._marked = self._was_replaced = False

    def ask(self, statement: sa.Executable, /, **parameters: Any) -> Rows:
        if self._script is None:
            return super().ask(statement, **parameters)
        return self._script.ask(self._line(statement, parameters))

    def do(self, statement: sa.Executable, /, **parameters: Any) -> None:
        if self._script is None:
            super().do(statement, **parameters)
        else:
            self._script.add(self._line(statement, parameters))

    @staticmethod
    def joins_statements(driver: str) -> bool:
        return driver in ("psycopg", "psycopg2")

    def flush(self, *, and_commit: bool = False) -> None:
        if self._script is not None:
            self._script.send(and_commit=and_commit)

    def insert(
        self,
        table: sa.Table,
        rows: Sequence[Any],
        on_conflict: OnConflict = "fail",
        unique: tuple[str, ...] = (),
    ) -> None:
        if len(rows) > 1:
            statement = _from_arrays(table, base.fields_of(type(rows[0])), on_conflict, unique)
            self.do(statement, **arrays.of_rows(table, rows))
        elif rows:
            statement = self.inserting(table, base.fields_of(type(rows[0])), on_conflict, unique)
            self.do(statement, **vars(rows[0]), endpoint=self.endpoint)

    def insert_new(self, table: sa.Table, rows: Sequence[Any], name: str) -> set[str]:
        if not rows:
            return set()
        statement = _from_arrays(table, base.fields_of(type(rows[0])), "skip", (name,))
        return {row[0] for row in self.ask(statement, **arrays.of_rows(table, rows))}

    def sweep(self, sweep: Sweep, /, **parameters: Any) -> Rows:
        return self.ask(_at_once(sweep), **parameters)

    @contextmanager
    def bounded(self, lock_wait: float, idle: float) -> Iterator[None]:
        self.wait_for_locks(lock_wait)
        self._say(f"SET LOCAL idle_in_transaction_session_timeout = {idle * 1000:.0f}")
        yield

    @contextmanager
    def for_queue(self, idle: float) -> Iterator[None]:
        # These last for the round trip. In a test's transaction they would last too long.
        if self._script is not None and self.autocommits():
            self.do(_BY_INDEX)
        self.reuse_plans()
        yield

    def reuse_plans(self) -> None:
        if self._script is not None:
            self._script.reuses_plans = True

    def prefer_indexes(self) -> None:
        # A test's clock goes with a test's transaction, in which these would last too long.
        if self.clock is None:
            for name in ("enable_seqscan", "enable_sort", "enable_bitmapscan", "jit"):
                self._say(f"SET LOCAL {name} = off")

    def wait_for_locks(self, seconds: float) -> None:
        self._say(f"SET LOCAL lock_timeout = {seconds * 1000:.0f}")

    @contextmanager
    def sealed(self, *, nested: bool) -> Iterator[None]:
        self.is_nested, self._marked = nested, True
        # A commit must run a held cursor's query, and this one fails.
        self._seal = f"celery_sagas_seal_{next(_seals)}"
        failing = f"SELECT CAST('{REFUSAL} ' || pg_backend_pid() AS int)"
        self._say(f"DECLARE {self._seal} NO SCROLL CURSOR WITH HOLD FOR {failing}")
        # The server tells the driver when this reverts, as it does when the transaction ends.
        self._say(f"SET LOCAL {_MARK} = on")
        self.do(_WATCH_CLIENT)
        # The cursor would not survive a rollback on the driver's own connection.
        with replacing(self.own_driver, {"commit": self._refuse}):
            yield
        self._say(f"CLOSE {self._seal}")

    def state(self) -> Literal["open", "failed", "ended"]:
        status, marked = _known_to(self.own_driver)
        if status in (_IDLE, _IN_ERROR):
            return "ended" if status == _IDLE else "failed"
        was_marked, self._marked = self._marked, marked
        if status == _OPEN and was_marked and not marked:
            # This is another transaction, unless the handler only reset its settings.
            held = f"SELECT 1 FROM pg_cursors WHERE name = '{self._seal}'"
            self._was_replaced = not self.connection.exec_driver_sql(held).all()
        return "ended" if self._was_replaced else "open"

    def has_ended(self) -> bool:
        # The driver of a lost connection may raise. The next statement will say so properly.
        return not getattr(self.own_driver, "closed", False) and self.state() == "ended"

    def deferred_violation(self) -> Exception | None:
        self.flush()
        violation = None
        # Rolling back puts each constraint in the mode that it had, with its checks still to come.
        self._say(f"SAVEPOINT {_TRIAL}")
        try:
            self._say("SET CONSTRAINTS ALL IMMEDIATE")
            self._undo_trial()
        except sa.exc.DBAPIError as error:
            if fault_of(error, follow_context=False):
                raise
            violation = error
            self._undo_trial()
        return violation

    @staticmethod
    def is_refusal(error: BaseException) -> bool:
        return REFUSAL in str(error) or '"celery_sagas_seal_' in str(error)

    def autocommits(self) -> bool:
        if getattr(self.driver, "autocommit", False) is not True:
            return False
        driver: Any = self.connection.connection.driver_connection
        if self.connection.dialect.driver == "asyncpg":
            return not driver.is_in_transaction()
        return _known_to(driver)[0] == _IDLE

    def sever(self, other: Sql, session: int, since: datetime) -> bool:
        # A session belongs to the account that signed in, whichever role it has set since.
        self._say("SET LOCAL ROLE NONE")
        return bool(self.execute(_SEVER, session=session, since=since).scalar())

    def oldest_transaction(self) -> Rows:
        return self.ask(_OLDEST)

    def refresh_statistics(self) -> None:
        """Analyse those of our tables that have grown tenfold, if this role owns them.

        Planned on an empty table's figures, a batch's statements read the whole backlog, and
        autovacuum may not come again for a minute.
        """
        found = self.execute(_OUTGROWN, tables=list(metadata.tables), schema=self.schema)
        if tables := found.scalars().all():
            # A tenth of the usual sample shows a backlog as well, and holds the caller up less.
            self._say("SET LOCAL default_statistics_target = 10")
            self._say(f"ANALYZE (SKIP_LOCKED) {', '.join(tables)}")

    @staticmethod
    def engine_options(url: sa.URL) -> dict[str, Any]:
        if url.get_driver_name() == "pg8000":
            # It has none of libpq's options, and its own timeout would cut long statements short.
            return base.SERVER_OPTIONS | {"connect_args": {}}
        # Notice a server that vanished without closing the connection.
        arguments: dict[str, Any] = {"connect_timeout": 10, "tcp_user_timeout": 30_000}
        arguments |= {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
        if url.get_driver_name() == "psycopg":
            # psycopg would prepare statements behind a pooler too, which loses them.
            arguments["prepare_threshold"] = None
        return base.SERVER_OPTIONS | {"connect_args": arguments | {"client_encoding": "utf8"}}

    @staticmethod
    def prepare(engine: sa.Engine) -> None:
        sa.event.listen(engine, "checkout", _check_out)

    @staticmethod
    def skip_begin(connection: sa.Connection) -> None:
        # SQLAlchemy's option for this would add a quarter to a send's CPU time.
        driver: Any = connection.connection.dbapi_connection
        if not driver.autocommit:
            driver.autocommit = True

    @staticmethod
    def undo_skip_begin(connection: sa.Connection) -> None:
        _check_out(connection.connection.dbapi_connection)

    @staticmethod
    @contextmanager
    def migrating(connection: sa.Connection) -> Iterator[None]:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        yield

    @staticmethod
    @contextmanager
    def inside(connection: sa.Connection, schema: str) -> Iterator[None]:
        before = connection.scalar(sa.select(sa.func.current_setting("search_path")))
        path = sa.func.quote_ident(sa.cast(schema, sa.Text))
        connection.execute(sa.select(sa.func.set_config("search_path", path, True)))
        yield
        connection.execute(sa.select(sa.func.set_config("search_path", before, True)))

    @staticmethod
    def upsert(table: sa.Table, unique: Sequence[str], changed: Sequence[str]) -> sa.Insert:
        return base.on_conflict_update(postgresql.insert(table), unique, changed)

    @staticmethod
    def _ignoring(table: sa.Table) -> sa.Insert:
        statement = postgresql.insert(table).on_conflict_do_nothing()
        return statement.execution_options(preserve_rowcount=True)

    def _refuse(self) -> None:
        raise self.connection.dialect.loaded_dbapi.ProgrammingError(REFUSAL)

    def _undo_trial(self) -> None:
        self._say(f"ROLLBACK TO SAVEPOINT {_TRIAL}")
        self._say(f"RELEASE SAVEPOINT {_TRIAL}")
        self.flush()

    def _line(self, statement: sa.Executable, parameters: dict[str, Any]) -> Line:
        return template(statement, tuple(self._complete(parameters)), self.schema).line(parameters)

    def _say(self, text: str) -> None:
        if self._script is None:
            self.connection.exec_driver_sql(text)
        else:
            self._script.add(Line(text))


def _known_to(driver: Any) -> tuple[int, bool]:
    """The transaction's status, as libpq numbers it, and whether it bears a seal's mark."""
    # This runs twice for each message, and psycopg builds a new ``info`` each time.
    if raw := getattr(driver, "pgconn", None):
        return raw.transaction_status, raw.parameter_status(_RAW_MARK) == b"on"
    if info := getattr(driver, "info", None):
        return info.transaction_status, info.parameter_status(_MARK) == "on"
    status = _PG8000_STATUSES.get(driver._transaction_status, _IDLE)
    return status, driver.parameter_statuses.get(_MARK) == "on"


def _check_out(driver: Any, *_: object) -> None:
    # This undoes skip_begin. Done here, no interruption can leave a transaction without BEGIN.
    if driver.autocommit:
        driver.autocommit = False


@cache
def _at_once(sweep: Sweep) -> sa.Executable:
    # As an array, the subquery runs once; as a join, PostgreSQL may run it for each row.
    found = sweep.key == sa.any_(sa.func.array(sweep.find.scalar_subquery()))
    change = sweep.change.where(found).returning(*sweep.returning or [sweep.key])
    return one_plan(change, only_if=bool(sweep.find.get_execution_options().get("one_plan")))


@cache
def _from_arrays(
    table: sa.Table, columns: tuple[str, ...], on_conflict: str, unique: tuple[str, ...]
) -> sa.Executable:
    names = [f'"{name}"' for name in columns]
    sql = (
        f"INSERT INTO {table.name} (endpoint, {', '.join(names)}) "
        f"SELECT :p_endpoint, {arrays.as_rows(table, columns)}"
    )
    if on_conflict == "skip":
        skipping = on_tables(f"{sql} ON CONFLICT DO NOTHING RETURNING {unique[0]}")
        return skipping.columns(sa.column(unique[0], Name()))
    if on_conflict != "fail":
        target = ", ".join(f'"{name}"' for name in unique)
        changes = ", ".join(f"{name} = excluded.{name}" for name in names)
        sql += f" ON CONFLICT ({target}) DO UPDATE SET {changes}"
    return on_tables(sql + " WHERE false" if on_conflict == "lock" else sql)
