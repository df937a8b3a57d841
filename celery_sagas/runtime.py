"""One endpoint's database and broker: its transactions, and what follows their commits."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import sqlalchemy as sa

from celery_sagas.api.registry import Registry
from celery_sagas.engine.decide import Attempt, current_attempt, on_direct_effect
from celery_sagas.engine.draft import Draft, Moment
from celery_sagas.engine.effects import Effect
from celery_sagas.engine.ports import Publisher, Setup
from celery_sagas.engine.rows import Lessee, SagaRow
from celery_sagas.engine.writes import Writes, writes_of
from celery_sagas.store import schema
from celery_sagas.store.database import Database
from celery_sagas.store.dialects.base import Clock, Sql
from celery_sagas.store.faults import fault_of
from celery_sagas.store.store import Store

_T = TypeVar("_T")
_CONFLICT_TRIES = 5
_LOCK_WAIT = 2.0
# Delayed rows that fall due within one such step share a wake-up.
_WAKE_STEP = 0.005


@dataclass
class Written:
    """A draft that has been written, though perhaps not yet committed."""

    effects: Sequence[Effect]
    writes: Writes
    moment: Moment


def write(draft: Draft, store: Store, lessee: Lessee | None = None) -> Written:
    writes = writes_of(draft, lessee)
    store.write(writes)
    return Written(draft.effects, writes, draft.moment)


@dataclass
class Runtime(Setup):
    """An endpoint's setup with its database and publisher. It opens and commits transactions."""

    database: Database
    publisher: Publisher
    # None means the database's clock.
    clock: Clock | None = None
    # A harness's way to wait: it moves its clock by up to so many seconds, until a condition holds.
    pass_time: Callable[[float, Callable[[], bool]], None] | None = None
    # The lookups that are known to have every live saga.
    indexed: set[str] = field(default_factory=set)
    # What features keep for the life of the process.
    shared: dict[object, Any] = field(default_factory=dict)
    # Whether this process has seen that the tables are not of a later version's format.
    knows_format: bool = False
    new_store: Callable[[Sql], Store] = field(kw_only=True)
    # Gives the ``returns=`` of each call that a workflow waits for, by the number of its await.
    awaited_results: Callable[[Registry, Store, SagaRow], Mapping[int, Any]] = field(kw_only=True)

    def attempt(self) -> Attempt | None:
        """The message in hand, if the caller is one of this endpoint's handlers."""
        if refuse := on_direct_effect.get():
            refuse("the Sagas object")
        attempt = current_attempt.get()
        return attempt if attempt and attempt.draft.setup is self else None

    def store(self, connection: sa.Connection, *, own: bool = True) -> Store:
        sql = self.database.sql(connection, self.settings.endpoint, self.clock, own)
        if not self.knows_format:
            schema.refuse_newer(connection, sql.schema)
            self.knows_format = True
        return self.new_store(sql)

    @contextmanager
    def transaction(self) -> Iterator[Store]:
        with self.database.begin() as connection:
            yield (store := self.store(connection))
            store.sql.flush(and_commit=self.database.owned)

    @contextmanager
    def connect(self) -> Iterator[Store]:
        """A store for reading or for one write. In a handler, it is the handler's own."""
        if attempt := self.attempt():
            yield cast(Store, attempt.draft.reader)
            return
        with self.database.connect() as connection:
            yield (store := self.store(connection))
            store.sql.flush()

    @contextmanager
    def connect_for_queue(self) -> Iterator[Store]:
        """A store for claiming rows and looking for work."""
        with self.connect() as store, store.sql.for_queue(self.settings.idle_timeout):
            yield store

    @contextmanager
    def at_once(self) -> Iterator[Store]:
        """For a few writes that commit together, at the least cost. It never holds locks idly."""
        if self.database.dialect.joins_statements(self.database.engine.dialect.driver):
            with self.connect() as store:
                store.sql.reuse_plans()
                yield store
        else:
            with (
                self.transaction() as store,
                store.sql.bounded(_LOCK_WAIT, self.settings.idle_timeout),
            ):
                yield store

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

    def transact_in_worker(self, work: Callable[[Store], _T]) -> _T:
        """Like ``transact``, but a worker that freezes in it lets go of its locks."""

        def bounded(store: Store) -> _T:
            with store.sql.bounded(_LOCK_WAIT, self.settings.idle_timeout):
                return work(store)

        return self.transact(bounded)

    def drafting(self, work: Callable[[Draft, Store], _T], store: Store) -> tuple[_T, Written]:
        """Give the work a new draft, and write what it adds."""
        draft = Draft(self, store)
        result = work(draft, store)
        draft.report()
        return result, write(draft, store)

    def commit(self, work: Callable[[Draft, Store], _T]) -> _T:
        """Draft, write, commit and announce, on a worker's behalf."""
        result, written = self.transact_in_worker(partial(self.drafting, work))
        self.announce(written)
        return result

    def announce(self, written: Written, *, wake: bool = True) -> None:
        """Follow a commit. A worker that will look at the new rows itself needs no ``wake``."""
        writes, (now, monotonic) = written.writes, written.moment
        deadlines = sorted(monotonic + (at - now).total_seconds() for at in writes.wake_ups)
        for deadline in {each // _WAKE_STEP: each for each in deadlines}.values():
            self.publisher.wake_at(deadline)
        for callback in writes.after_commit:
            callback()
        if answered := writes.answered:
            self.publisher.ring(answered)
        self.listener.committed(written.effects)
        has_tasks = writes.filled_outbox or writes.has_inline_calls
        if wake and (writes.made_ready or has_tasks or writes.has_freed):
            self.publisher.wake(has_tasks)
