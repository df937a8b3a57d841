"""The monitor's database and its clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.monitor.tables import VERSION_TABLE
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.store import schema
from celery_sagas.store.database import Database

_ONE_ROW: sa.Select[Any] = sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))


class MonitorStore:
    def __init__(self, url: str) -> None:
        try:
            self.database = Database(url)
        except ConfigurationError as error:
            advice = str(error).replace("sagas_database_url", "the monitor's database URL")
            raise ConfigurationError(advice[0].upper() + advice[1:]) from None
        self.now: Callable[[], datetime] = lambda: datetime.now(timezone.utc)

    def migrate(self) -> None:
        schema.migrate(self.database, Path(__file__).parent / "migrations", VERSION_TABLE)

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that has the tables to itself, among any number of monitors.

        A report can race its saga's completion, its own copy or an operator. Writers work in
        short batches, so taking turns on the one row that always exists costs little.
        """
        with self.database.begin() as connection:
            connection.execute(_ONE_ROW.with_for_update())
            yield connection

    def rows(self, query: sa.Executable) -> list[dict[str, Any]]:
        with self.database.connect() as connection:
            return [dict(row) for row in connection.execute(query).mappings()]

    def count(self, query: sa.Select[Any], up_to: int | None = None) -> int:
        limited: sa.Select[Any] = query.with_only_columns(
            sa.literal_column("1").label("one"), maintain_column_froms=True
        ).limit(up_to)
        [row] = self.rows(sa.select(sa.func.count().label("n")).select_from(limited.subquery()))
        return int(row["n"])
