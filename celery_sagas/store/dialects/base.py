"""The interface behind which each database's ways are kept. An empty method is optional."""
# ruff: noqa: B027

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timedelta
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import sqlalchemy as sa

from celery_sagas.store import liveness
from celery_sagas.store.columns import UtcTime
from celery_sagas.store.dialects.syntax import SAVEPOINT, STANDARD
from celery_sagas.store.sql import NOW, Sweep, on_tables, one_plan
from celery_sagas.store.tables import messages

_R = TypeVar("_R")
Clock = Callable[[], datetime]
# A statement's rows. The statement may not be sent until they are first looked at.
Rows = Iterable[Sequence[Any]]
# What happens to a stored row with the same unique columns.
OnConflict = Literal["fail", "lock", "replace"]

SERVER_OPTIONS = {"isolation_level": "READ COMMITTED", "pool_size": 10, "max_overflow": 40}

_NOW = sa.select(NOW)
# The lowest and highest lane.
ALL_LANES = (0, 2**63 - 1)


def first_in_lanes(column: str, condition: str) -> str:
    """Make a subquery that reads one entry of the index of lanes."""
    where = f"endpoint = :p_endpoint AND {condition}"
    return (
        f"(SELECT {column} FROM {messages.name} WHERE {where} ORDER BY lane, available_at LIMIT 1)"
    )


# It steps from lane to lane in the index, however many rows each has.
_LANES = on_tables(
    f"WITH RECURSIVE lanes(id) AS (SELECT {first_in_lanes('lane', 'lane >= 0')} UNION ALL"
    f" SELECT {first_in_lanes('lane', 'lane > id')} FROM lanes WHERE id IS NOT NULL)"
    f" SELECT id, {first_in_lanes('available_at', 'lane = id AND available_at IS NOT NULL')}"
    " AS first FROM lanes WHERE id IS NOT NULL"
).columns(id=sa.BigInteger, first=UtcTime)
_LANES = one_plan(_LANES)


class OldTransaction(NamedTuple):
    session: int
    # Its oldest visible transaction, which stays the same for as long as it is open.
    horizon: str
    # Not shown to every role.
    since: datetime | None
    # How many transactions have begun since.
    behind: int


class Sql(ABC):
    """One endpoint's statements on one connection."""

    # What SQLAlchemy calls the database, and the drivers that we test. We advise the first.
    names: ClassVar[tuple[str, ...]]
    drivers: ClassVar[tuple[str, ...]]
    # Whether creating a table commits the transaction.
    ddl_commits: ClassVar[bool] = False
    # Whether plain reads can be older than a lock that was just taken.
    reads_snapshots: ClassVar[bool] = False
    # Whether a locking read waits for a row before it looks whether the row is wanted.
    waits_before_filtering: ClassVar[bool] = False
    # Whether a sweep takes two statements, whose locks must last from one to the other.
    sweeps_in_steps: ClassVar[bool] = False
    # Whether a transaction can be sealed at any time, and not only as it begins.
    seals_midway = False
    # A server has row locks, so that a second connection can write while a handler is running.
    is_server: ClassVar[bool] = True
    # The isolation levels for a transaction, and for a single statement.
    levels: ClassVar[tuple[str, str] | None] = None
    identity_query: ClassVar[str]
    # Gives each lane's "id", and the "first" time at which one of its rows is available. It may
    # leave out the lanes that lie in none of the ranges from "lows" to "highs".
    lanes_query: ClassVar[Any] = _LANES
    # What stops a handler from ending a sealed transaction, as ``check`` tells it.
    protection: str

    def __init__(
        self,
        connection: sa.Connection,
        endpoint: str,
        clock: Clock | None,
        *,
        own: bool,
        schema: str | None = None,
    ) -> None:
        """With no ``clock``, the time is the database's. A caller's connection is not ``own``."""
        self.connection = connection
        self.endpoint = endpoint
        self.clock = clock
        self.own = own
        self.schema = schema
        # Given with each statement, as the connection may translate for the application's tables.
        self._options = {"schema_translate_map": {None: schema} if schema else None}
        self.driver: Any = connection.connection.dbapi_connection
        # The same, without the wrapper that a framework's bridge puts around it.
        self.own_driver: Any = getattr(self.driver, "own_driver", self.driver)
        # Whether it was sealed inside a transaction that someone else began.
        self.is_nested = False

    # Statements

    def execute(self, statement: sa.Executable, /, **parameters: Any) -> Any:
        """Run any statement now, and give SQLAlchemy's result."""
        self.flush()
        return self.connection.execute(
            statement, self._complete(parameters), execution_options=self._options
        )

    def ask(self, statement: sa.Executable, /, **parameters: Any) -> Rows:
        """Run a module's constant statement, perhaps in one round trip with its neighbours."""
        rows: Rows = self.execute(statement, **parameters).all()
        return rows

    def do(self, statement: sa.Executable, /, **parameters: Any) -> None:
        """Like ``ask``, for a statement with no result."""
        self.execute(statement, **parameters)

    @staticmethod
    def joins_statements(driver: str) -> bool:
        """Whether statements that are kept back go as one, and so commit together."""
        return False

    def flush(self, *, and_commit: bool = False) -> None:
        """Send what ``ask`` and ``do`` have kept back. The commit may go in the same round trip."""

    def now(self) -> datetime:
        now: datetime = self.clock() if self.clock else next(iter(self.ask(_NOW)))[0]
        return now

    def after(self, wait: timedelta) -> dict[str, Any]:
        """The parameters behind ``sql.LATER``."""
        microseconds = wait // timedelta(microseconds=1)
        return {"p_later": self.clock and self.clock() + wait, "p_microseconds": microseconds}

    def insert(
        self,
        table: sa.Table,
        rows: Sequence[Any],
        on_conflict: OnConflict = "fail",
        unique: tuple[str, ...] = (),
    ) -> None:
        """Insert dataclass objects, in order. Their fields are the columns to fill."""
        if rows:
            self.flush()
            statement = self.inserting(table, fields_of(type(rows[0])), on_conflict, unique)
            values = [{**vars(row), "endpoint": self.endpoint} for row in rows]
            self.connection.execute(statement, values, execution_options=self._options)

    @classmethod
    @cache
    def inserting(
        cls, table: sa.Table, columns: tuple[str, ...], how: OnConflict, unique: tuple[str, ...]
    ) -> sa.Executable:
        if how == "fail":
            return sa.insert(table).inline()
        return cls.upsert(table, unique, columns if how == "replace" else ()).inline()

    def insert_new(self, table: sa.Table, rows: Sequence[Any], name: str) -> set[str]:
        """Insert the rows that are not there, and give their values of one column."""
        statement = self._ignoring(table)
        values = ({**vars(row), "endpoint": self.endpoint} for row in rows)
        return {each[name] for each in values if self.execute(statement, **each).rowcount}

    @abstractmethod
    def sweep(self, sweep: Sweep, /, **parameters: Any) -> Rows: ...

    @staticmethod
    def beyond(columns: Sequence[Any], values: Sequence[Any], past: Callable[..., Any]) -> Any:
        """A comparison of two pairs, in the form for which this database finds an index range."""
        return past(sa.tuple_(*columns), sa.tuple_(*values))

    def lanes(self) -> Rows:
        """Each lane that has rows, with the earliest time at which one is available."""
        return self.ask(self.lanes_query, lows=ALL_LANES[:1], highs=ALL_LANES[1:])

    # Transactions

    def bounded(self, lock_wait: float, idle: float) -> AbstractContextManager[None]:
        """Bound lock waits, and the idle time after which the server drops a frozen worker."""
        return nullcontext()

    def for_queue(self, idle: float) -> AbstractContextManager[None]:
        """Suit a connection from ``Database.connect`` to claiming and to looking for work."""
        return nullcontext()

    def reuse_plans(self) -> None:
        """The statements from here on recur, and each finds its rows through one index."""

    def prefer_indexes(self) -> None:
        """Have the planner use indexes, for the rest of a transaction that runs no handler."""

    def wait_for_locks(self, seconds: float) -> None:
        """Change how long a statement waits for a lock, where deadlocks are noticed only late."""

    @abstractmethod
    def sealed(self, *, nested: bool) -> AbstractContextManager[None]:
        """Have the database refuse a commit from inside the block, where it can."""

    @abstractmethod
    def state(self) -> Literal["open", "failed", "ended"]:
        """What the driver knows of the sealed transaction."""

    @abstractmethod
    def has_ended(self) -> bool:
        """Whether a handler has ended the sealed transaction, as far as the driver shows."""

    def would_escape(self, statement: object) -> bool:
        """Whether a handler's statement would end the sealed transaction, or run after its end."""
        if self.has_ended():
            # These fail by themselves, and must not hide the error that they are cleaning up after.
            return not SAVEPOINT.match(str(statement))
        return STANDARD.ends_transaction(statement)

    def may_commit(self, statement: object) -> bool:
        """Whether a handler's statement might commit in spite of the seal."""
        return False

    def deferred_violation(self) -> Exception | None:
        """Return the error that a deferred constraint would give a commit now. Change nothing."""
        return None

    @staticmethod
    @abstractmethod
    def is_refusal(error: BaseException) -> bool:
        """Whether it is the error with which ``sealed`` stops a handler or finds it out."""

    @abstractmethod
    def autocommits(self) -> bool:
        """Whether each statement on this connection would commit by itself."""

    # Other sessions, and upkeep

    def sever(self, other: "Sql", session: int, since: datetime) -> bool:
        """End the other's transaction, from one of ours. Returns False if it cannot be found."""
        return False

    def hang_up(self) -> None:
        """Break this connection from another thread, so that its server ends the transaction."""
        liveness.breaker(self.driver)()

    def interrupt(self) -> None:
        """Stop this connection's statement, from another thread, where ``sever`` cannot."""

    def oldest_transaction(self) -> Rows:
        """As an ``OldTransaction``: the session, if any, that keeps deleted rows in our way."""
        return ()

    def refresh_statistics(self) -> None:
        """Tell the planner of a backlog."""

    # Engines

    @classmethod
    def shares_database(cls, ours: sa.Connection, theirs: sa.Connection) -> bool:
        return theirs.dialect.name in cls.names and cls.identity(ours) == cls.identity(theirs)

    @classmethod
    def identity(cls, connection: sa.Connection) -> tuple[object, ...]:
        """What tells databases apart, whichever host name, socket or pooler leads to them."""
        return tuple(connection.exec_driver_sql(cls.identity_query).one())

    @classmethod
    def check(cls, engine: sa.Engine) -> None:
        """Raise or warn if the engine is of a kind that we cannot vouch for."""
        if engine.driver not in cls.drivers:
            logging.getLogger("celery_sagas").warning(
                'The database driver "%s" is not supported: its deadlocks and outages would spend '
                "messages' retries. Use %s.",
                engine.driver,
                " or ".join(cls.drivers),
            )

    @staticmethod
    @abstractmethod
    def engine_options(url: sa.URL) -> dict[str, Any]: ...

    @staticmethod
    def prepare(engine: sa.Engine) -> None:
        """Set up an engine of our own."""

    @staticmethod
    def begin(connection: sa.Connection) -> None:
        """Make a new transaction ready for writing."""

    @staticmethod
    def skip_begin(connection: sa.Connection) -> None:
        """Spare single statements, on an engine of our own, their transactions' round trips."""

    @staticmethod
    def undo_skip_begin(connection: sa.Connection) -> None:
        """Turn transactions on again for a kept connection, which the pool has not reset."""

    @staticmethod
    def migrating(connection: sa.Connection) -> AbstractContextManager[None]:
        """Keep other migrators waiting."""
        return nullcontext()

    @staticmethod
    def inside(connection: sa.Connection, schema: str) -> AbstractContextManager[None]:
        """Make it the default schema, since most of what migrations do is not translated."""
        return nullcontext()

    @staticmethod
    @abstractmethod
    def upsert(table: sa.Table, unique: Sequence[str], changed: Sequence[str]) -> sa.Insert:
        """With nothing ``changed``, a stored row is only locked."""

    @staticmethod
    @abstractmethod
    def _ignoring(table: sa.Table) -> sa.Insert: ...

    def _complete(self, parameters: dict[str, Any]) -> dict[str, Any]:
        parameters["p_endpoint"] = self.endpoint
        parameters["p_clock"] = self.clock() if self.clock else None
        return parameters


class Part:
    """Some of the store's statements."""

    def __init__(self, sql: Sql) -> None:
        self._sql = sql


def schema_of(source: sa.Engine | sa.Connection) -> str | None:
    """What its ``schema_translate_map`` gives a table that, like ours, names no schema."""
    return (source.get_execution_options().get("schema_translate_map") or {}).get(None)


def fields_of(row_class: Any) -> tuple[str, ...]:
    return tuple(row_class.__dataclass_fields__)


def columns_of(table: sa.Table, row_class: Any) -> list[sa.Column[Any]]:
    return [table.c[name] for name in fields_of(row_class)]


def rows_as(row_class: type[_R], rows: Rows) -> list[_R]:
    """The result of selecting ``columns_of`` the class, as objects of that class."""
    names, found = fields_of(row_class), []
    for row in rows:
        found.append(made := object.__new__(row_class))
        made.__dict__ = dict(zip(names, row, strict=True))
    return found


def on_conflict_update(insert: Any, unique: Sequence[str], changed: Sequence[str]) -> sa.Insert:
    """``upsert`` as PostgreSQL and SQLite both spell it."""
    values: Mapping[str, Any] = {name: insert.excluded[name] for name in changed or ["endpoint"]}
    statement: sa.Insert = insert.on_conflict_do_update(
        index_elements=unique, set_=values, where=None if changed else sa.false()
    )
    return statement
