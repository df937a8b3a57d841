"""One endpoint's settings, code, database and broker."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from celery_sagas.api.registry import Registry
from celery_sagas.api.settings import Settings
from celery_sagas.engine.ports import Listener, Publisher, TaskCodec
from celery_sagas.store.database import Database
from celery_sagas.store.faults import fault_of
from celery_sagas.store.store import Clock, Store

if TYPE_CHECKING:
    from celery_sagas.engine.handling import Handling

_T = TypeVar("_T")
_CONFLICT_TRIES = 5
_LOCK_WAIT = 2.0

logger = logging.getLogger("celery_sagas")

# The message that this thread or greenlet is handling.
current_handling: ContextVar[Handling | None] = ContextVar("celery_sagas.handling", default=None)


@dataclass
class Runtime:
    settings: Settings
    registry: Registry
    database: Database
    publisher: Publisher
    tasks: TaskCodec
    listener: Listener
    # None means the database's clock.
    clock: Clock | None = None

    def handling(self) -> Handling | None:
        """The message in hand, if the caller is one of this endpoint's handlers."""
        handling = current_handling.get()
        return handling if handling and handling.unit.runtime is self else None

    def store(self, connection: Any) -> Store:
        return Store(connection, self.settings.endpoint, self.clock)

    @contextmanager
    def transaction(self) -> Iterator[Store]:
        with self.database.begin() as connection:
            yield self.store(connection)

    @contextmanager
    def brief(self) -> Iterator[Store]:
        """A store for reading or for one write. In a handler, it is the handler's own."""
        if handling := self.handling():
            yield handling.unit.store
        else:
            with self.database.brief() as connection:
                yield self.store(connection)

    def transact_in_worker(self, work: Callable[[Store], _T]) -> _T:
        """Like ``transact``, but a worker that freezes in it lets go of its locks."""

        def bounded(store: Store) -> _T:
            with store.bounded(_LOCK_WAIT, self.settings.idle_timeout):
                return work(store)

        return self.transact(bounded)

    def transact(self, work: Callable[[Store], _T]) -> _T:
        """Do the work in a transaction of our own, again from its start after a deadlock."""
        for tries in range(1, _CONFLICT_TRIES):
            try:
                with self.transaction() as store:
                    return work(store)
            except Exception as error:
                if fault_of(error, follow_context=False) != "conflict":
                    raise
            time.sleep(random.uniform(0, 0.01 * tries))
        with self.transaction() as store:
            return work(store)
