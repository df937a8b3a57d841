"""The monitor's database and its clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, TypeVar

import sqlalchemy as sa
from pydantic import AwareDatetime, Field, TypeAdapter

from celery_sagas.admin.monitor.tables import VERSION_TABLE
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.operations import paging
from celery_sagas.operations.paging import Page, counting, page
from celery_sagas.store import schema
from celery_sagas.store.database import Database
from celery_sagas.store.dialects import dialect_named
from celery_sagas.store.dialects.base import Clock, Sql

T = TypeVar("T")
Row = dict[str, Any]

_ONE_ROW: sa.Select[Any] = sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
# Endpoints that do not run celery-sagas have ids of any form, and may write "never" as the last
# day of year 9999.
_FIRST, _LAST = (each.replace(tzinfo=timezone.utc) for each in (datetime.min, datetime.max))
_PLACE = TypeAdapter(tuple[Annotated[AwareDatetime, Field(ge=_FIRST, le=_LAST)], str])
# The server ends the transaction of a monitor that freezes, which would hold up all the others.
_LOCK_WAIT_SECONDS, _IDLE_SECONDS = 20, 30


def sql_on(connection: sa.Connection, clock: Clock | None = None) -> Sql:
    return dialect_named(connection.dialect.name)(connection, "", clock, own=False)


class MonitorStore:
    def __init__(self, url: str) -> None:
        try:
            self.database = Database(url)
        except ConfigurationError as error:
            advice = str(error).replace("sagas_database_url", "the monitor's database URL")
            raise ConfigurationError(advice[0].upper() + advice[1:]) from None
        self.is_migrated = False
        self.now: Callable[[], datetime] = self._database_time

    def migrate(self) -> None:
        schema.migrate(self.database, Path(__file__).parent / "migrations", VERSION_TABLE)
        self.is_migrated = True

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that has the tables to itself, among any number of monitors.

        A report can race its saga's completion, its own copy or an operator. Writers work in
        short batches, so taking turns on the one row that always exists costs little.
        """
        with self.database.begin() as connection:
            sql = sql_on(connection)
            with sql.bounded(_LOCK_WAIT_SECONDS, _IDLE_SECONDS):
                sql.execute(_ONE_ROW.with_for_update())
                yield connection

    def rows(self, query: sa.Executable) -> list[Row]:
        with self.database.connect() as connection:
            return [dict(row) for row in connection.execute(query).mappings()]

    def count(self, query: sa.Select[Any], up_to: int | None = None) -> int:
        with self.database.connect() as connection:
            return int(connection.execute(counting(query, up_to)).scalar_one())

    def page(
        self,
        query: sa.Select[Any],
        time: sa.Column[datetime],
        make: Callable[[Row], T],
        *,
        limit: int,
        after: str | None,
        newest_first: bool = True,
    ) -> Page[T]:
        """In the order of `time`, and then of its table's ids."""
        order, start = (time, time.table.c.id), paging.position(after, _PLACE)
        most = paging.with_one_more(limit)
        with self.database.connect() as connection:
            found = page(sql_on(connection), query, order, start, most, descending=newest_first)
            rows = [dict(row) for row in found.mappings()]
        return paging.page_of(rows, limit, make, lambda row: (row[time.name], row["id"]))

    def _database_time(self) -> datetime:
        """The one clock on which monitors and mounted pages on several machines agree."""
        with self.database.connect() as connection:
            return sql_on(connection).now()
