"""The application's own record of what happened. celery-sagas knows nothing of this table."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.orm import Session

_T = TypeVar("_T")

# The moment of the insert itself, not the start of its transaction.
_CLOCKS = {
    "postgresql": "(extract(epoch from clock_timestamp()))",
    "mysql": "(unix_timestamp(sysdate(6)))",
}

TABLE = sa.Table(
    "ledger",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("event", sa.String(20), nullable=False, index=True),
    sa.Column("item", sa.String(80), nullable=False),
    sa.Column("saga", sa.String(80)),
    sa.Column("step", sa.Integer),
    sa.Column("due", sa.Double),
    sa.Column("note", sa.String(80)),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("process_group", sa.Integer, nullable=False),
    implicit_returning=False,
)


class Entry(NamedTuple):
    event: str
    item: str
    saga: str | None = None
    step: int | None = None  # How many handlers the saga has run, by its own state.
    due: float | None = None
    note: str | None = None
    at: float = 0  # Seconds since 1970 by the database's clock, which fills it in.
    process_group: int = 0  # Tells the workers apart.


class Ledger:
    def __init__(self, url: str) -> None:
        # PgBouncer loses the statements that psycopg would prepare.
        options = {"prepare_threshold": None} if "+psycopg:" in url else {}
        self.engine = sa.create_engine(url, pool_pre_ping=True, connect_args=options)
        self._clock = sa.literal_column(_CLOCKS[self.engine.dialect.name], sa.Double)
        self._insert = TABLE.insert().values(at=self._clock).inline()
        # A worker has a new Connection object for each transaction.
        self._unwritten: WeakKeyDictionary[sa.Connection, list[dict]] = WeakKeyDictionary()

    def create(self) -> None:
        TABLE.create(self.engine)

    def write(self, transaction, *entries: Entry) -> None:
        """Add entries through a session or connection: they last only if it commits."""
        rows = [entry._asdict() | {"process_group": os.getpgrp()} for entry in entries]
        for row in rows:
            del row["at"]
        transaction.execute(self._insert, rows)

    def write_at_commit(self, session: Session, entry: Entry) -> None:
        """Like `write`, but a transaction's entries share one statement, which is its last.

        A round trip for each handler would keep batches small. The entry's time is read now, from
        this machine's clock, which is also the database's.
        """
        connection = session.connection()
        if connection.dialect.name == "mysql":
            # The handlers' XA transaction has committed by the time of the event below.
            self.write(session, entry)
            return
        if (rows := self._unwritten.get(connection)) is None:
            rows = self._unwritten[connection] = []
            sa.event.listen(connection, "commit", lambda ending: _insert_all(ending, rows))
        rows.append(entry._replace(at=time.time(), process_group=os.getpgrp())._asdict())

    def commit(self, *entries: Entry) -> None:
        with self.engine.begin() as connection:
            self.write(connection, *entries)

    def read(self, event: str | None = None) -> list[Entry]:
        query = sa.select(*TABLE.c[Entry._fields]).order_by(TABLE.c.id)
        if event:
            query = query.where(TABLE.c.event == event)
        return [Entry(*row) for row in self.rows(query)]

    def now(self) -> float:
        return self.rows(sa.select(self._clock))[0][0]

    def count(self, event: str) -> int:
        return self.rows(sa.select(sa.func.count()).where(TABLE.c.event == event))[0][0]

    def deposits_handled(self) -> int:
        deposits = TABLE.c.event == "handled", TABLE.c.item.startswith("deposit-")
        return self.rows(sa.select(sa.func.count()).where(*deposits))[0][0]

    def position(self) -> int:
        return self.rows(sa.select(sa.func.max(TABLE.c.id)))[0][0] or 0

    def workers_since(self, position: int) -> set[int]:
        """The process groups that committed a saga's handler after this position."""
        recent = (TABLE.c.id > position, TABLE.c.step.is_not(None))
        query = sa.select(TABLE.c.process_group).where(*recent).distinct()
        return {group for (group,) in self.rows(query)}

    def rows(self, query: sa.Select) -> list[sa.Row]:
        with self.engine.connect() as connection:
            return connection.execute(query).all()


def until_done(action: Callable[[], _T]) -> _T:
    """Outlast an outage of the database."""
    for _ in range(600):
        try:
            return action()
        except sa.exc.DBAPIError:
            time.sleep(0.2)
    raise TimeoutError("The database has been out of reach for two minutes.")


def _insert_all(connection: sa.Connection, rows: list[dict]) -> None:
    # RETURNING makes it one statement. In a pipeline of many, a frozen client is not "idle".
    connection.execute(TABLE.insert().returning(TABLE.c.id), rows)
