"""One endpoint's rows, seen through one connection."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.times import utc_now
from celery_sagas.store import bounds, bulk
from celery_sagas.store.calls import Calls
from celery_sagas.store.columns import MYSQL
from celery_sagas.store.failed import Failed
from celery_sagas.store.history import History
from celery_sagas.store.messages import Messages
from celery_sagas.store.outbox import Outbox
from celery_sagas.store.precedence import Precedence
from celery_sagas.store.sagas import SagaRows
from celery_sagas.store.sessions import HandlerSession
from celery_sagas.store.sql import NOW
from celery_sagas.store.timeouts import Timeouts
from celery_sagas.store.upkeep import Upkeep

Clock = Callable[[], datetime]

_NOW = sa.select(NOW)


class Store:
    def __init__(self, connection: sa.Connection, endpoint: str, clock: Clock | None) -> None:
        """With no ``clock``, the time is the database's; SQLite's is this machine's."""
        self.connection = connection
        self.endpoint = endpoint
        self.backend = connection.dialect.name
        self.clock = clock or (utc_now if self.backend == "sqlite" else None)
        self._transaction = connection.get_transaction()

    @property
    def messages(self) -> Messages:
        return Messages(self)

    @property
    def failed(self) -> Failed:
        return Failed(self)

    @property
    def precedence(self) -> Precedence:
        return Precedence(self)

    @property
    def sagas(self) -> SagaRows:
        return SagaRows(self)

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self)

    @property
    def history(self) -> History:
        return History(self)

    @property
    def outbox(self) -> Outbox:
        return Outbox(self)

    @property
    def calls(self) -> Calls:
        return Calls(self)

    @property
    def upkeep(self) -> Upkeep:
        return Upkeep(self)

    def now(self) -> datetime:
        now: datetime = self.clock() if self.clock else self.execute(_NOW).scalar_one()
        return now

    def bounded(self, lock_wait: float, idle: float) -> AbstractContextManager[None]:
        return bounds.bounded(self.connection, lock_wait, idle)

    def bounded_brief(self, idle: float) -> AbstractContextManager[None]:
        """Only on MySQL does a brief connection keep locks from one statement to the next."""
        return self.bounded(1, idle) if self.backend in MYSQL else nullcontext()

    def change_lock_wait(self, seconds: float) -> None:
        bounds.change_lock_wait(self.connection, seconds)

    def check_intact(self) -> None:
        bounds.check_intact(self.connection, self._transaction)

    def is_lost(self) -> bool:
        return bounds.is_lost(self.connection)

    def handler_session(self) -> HandlerSession:
        return HandlerSession(self.connection)

    def execute(self, statement: sa.Executable, /, **parameters: Any) -> Any:
        """Run a statement, giving it the parameters behind ``sql.ENDPOINT`` and ``sql.NOW``."""
        parameters["p_endpoint"] = self.endpoint
        parameters["p_clock"] = self.clock() if self.clock else None
        return self.connection.execute(statement, parameters)

    def insert(
        self,
        table: sa.Table,
        rows: Sequence[Any],
        on_conflict: bulk.OnConflict = "fail",
        unique: tuple[str, ...] = (),
    ) -> set[str]:
        return bulk.insert(self.connection, table, self.endpoint, rows, on_conflict, unique)
