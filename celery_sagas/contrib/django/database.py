"""The store's transactions as ``atomic()`` blocks on one of Django's connections."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from asgiref.sync import sync_to_async
from django import db
from django.db import transaction

from celery_sagas.api.errors import ConfigurationError, InvalidArgument, SagasError, suggestion
from celery_sagas.broker.threads import in_own_thread
from celery_sagas.contrib.django import forks, pools, requests
from celery_sagas.contrib.django.bridge import BorrowingEngine, driver_of
from celery_sagas.contrib.django.spares import Spares
from celery_sagas.engine.recovery import logger
from celery_sagas.store import liveness
from celery_sagas.store.database import Database
from celery_sagas.store.faults import fault_of

_T = TypeVar("_T")


class DjangoDatabase(Database):
    def __init__(self, alias: str) -> None:
        self.alias = alias
        super().__init__(BorrowingEngine(alias, _checked_driver(alias)))
        forks.protect_connections()
        self._spares = Spares(alias)

    @property
    def django(self) -> Any:
        """This thread's connection.

        Our background threads stay outside Django's pool. They would take connections from the
        app's tasks, and could not renew a lease or stop a handler while those had them all.
        """
        django = db.connections[self.alias]
        if pools.is_pooled(django) and django.connection is None and in_own_thread():
            django = db.connections[self.alias] = pools.outside_pool(django)
        return django

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        django = self.django
        with self._borrowed() as connection, _immediate(django), transaction.atomic(self.alias):
            first = len(django.run_on_commit)
            yield connection
            # Or the block would roll back without a word, and the work would seem done.
            self.check_usable()
            django.run_on_commit[first:] = [
                (savepoints, partial(_run_hook, hook), False)
                for savepoints, hook, _ in django.run_on_commit[first:]
            ]

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        several = self.dialect.sweeps_in_steps and not self.django.in_atomic_block
        block: AbstractContextManager[Any] = (
            transaction.atomic(self.alias) if several else nullcontext()
        )
        with self._borrowed() as connection, block:
            yield connection

    @contextmanager
    def across_tasks(self) -> Iterator[None]:
        # One that is open now is being kept by other means, such as CELERY_DB_REUSE_MAX.
        if self.django.connection is not None or not self.dialect.is_server:
            yield
            return
        self._spares.give_back()
        yield
        self._spares.keep()

    @contextmanager
    def leaving_no_connection(self) -> Iterator[None]:
        was_open = self.django.connection is not None
        yield
        if not was_open:
            self.release()

    def release_for_stream(self) -> None:
        # A command or a task may rely on its session, as for an advisory lock.
        if requests.is_serving() and not self._in_transaction():
            self.release()

    @contextmanager
    def outside_pool(self) -> Iterator[None]:
        pooled = self.django
        if not pools.is_pooled(pooled) or pooled.in_atomic_block:
            yield
            return
        db.connections[self.alias] = pools.outside_pool(pooled)
        try:
            yield
        finally:
            self.release()
            db.connections[self.alias] = pooled

    def hides_connection(self) -> bool:
        return False

    def is_nested(self) -> bool:
        return bool(self.django.in_atomic_block)

    @contextmanager
    def watching(
        self, connection: sa.Connection, begun: Callable[[str], None], ran: Callable[[str], None]
    ) -> Iterator[None]:
        def watch(execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
            begun(sql)
            result = execute(sql, *rest)
            ran(sql)
            return result

        with self.django.execute_wrapper(watch):
            yield

    @contextmanager
    def savepoint(self, session: Any) -> Iterator[None]:
        with transaction.atomic(self.alias), super().savepoint(session):
            yield

    def as_apps_error(self, error: Exception) -> Exception:
        try:
            with self.django.wrap_database_errors:
                raise getattr(error, "orig", None) or error from None
        except Exception as wrapped:
            return wrapped

    def has_caller(self, session: object) -> bool:
        if session is not None:
            return super().has_caller(session)
        if self._in_transaction():
            return True
        for other in db.connections.all(initialized_only=True):
            if any(not block._from_testcase for block in other.atomic_blocks):
                raise InvalidArgument(
                    f'This code is inside atomic(using="{other.alias}"), but the sagas are in the '
                    f'database "{self.alias}", so the two cannot commit together. Call it from '
                    f'transaction.on_commit(..., using="{other.alias}"), or set '
                    "sagas_database_alias."
                )
        return False

    @contextmanager
    def join(self, session: object) -> Iterator[sa.Connection]:
        if session is not None:
            with super().join(session) as connection:
                yield connection
            return
        django = self.django
        django.validate_no_broken_transaction()
        try:
            with self._borrowed() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            # Fail as the ORM would: with Django's exception, and a block that cannot commit.
            with transaction.mark_for_rollback_on_error(self.alias):
                raise self.as_apps_error(error) from error.orig

    def after_commit(self, session: object, callback: Callable[[], None]) -> None:
        if session is not None:
            super().after_commit(session, callback)
        # With autocommit switched off by hand there is no hook, and the dispatcher finds the row.
        elif self.django.in_atomic_block:
            self.django.on_commit(callback)

    async def off_loop(self, work: Callable[[], _T], *, takes_no_locks: bool = False) -> _T:
        """In the thread of the request's other queries, and so on the request's connection."""
        return await sync_to_async(work)()

    def check_usable(self) -> None:
        django = self.django
        if django.needs_rollback:
            raise SagasError(
                "The handler left its transaction marked for rollback, most often by catching a "
                "database error. Put a statement that may fail in an atomic() block of its own."
            ) from django.rollback_exc

    def was_closed(self) -> bool:
        return bool(self.django.closed_in_transaction)

    def release(self) -> None:
        if not self.django.in_atomic_block:
            with suppress(db.Error):
                self.django.close()

    def close(self) -> None:
        self._spares.close()
        self.release()

    def _drop_if_dead(self) -> None:
        """Django tests a connection only when a request starts, and only if it is told to."""
        django = self.django
        if (pooled := pools.is_pooled(django)) and django.connection is None:
            self.engine.connect().close()
        if django.connection is None or not django.autocommit or django.in_atomic_block:
            return
        notes = vars(django.connection if pooled else django)
        if liveness.is_doubtful(django.connection, notes) and not django.is_usable():
            self.release()
            if pooled:
                django.pool.check()

    def _replace_connections(self) -> None:
        self._spares.close()
        if pools.is_pooled(django := self.django):
            pools.replace_connections(django)
        # If the caller's block is using it, Django closes it when the request ends.
        django.close_at = 0

    def _in_transaction(self) -> bool:
        django = self.django
        return bool(django.in_atomic_block or (django.connection and not django.autocommit))

    @contextmanager
    def _borrowed(self) -> Iterator[sa.Connection]:
        django = self.django
        # What we take from a pool goes straight back. And a child process must not inherit an open
        # SQLite file from one of our threads.
        close = django.connection is None and (
            pools.is_pooled(django) or not self.dialect.is_server
        )
        if not django.needs_rollback:
            django.rollback_exc = None
        try:
            if self.dialect.is_server:
                self._drop_if_dead()
            with self.engine.begin() as connection:
                yield connection
        except Exception as error:
            # Django drops dead connections between requests, and our threads see no requests.
            close |= fault_of(error) == "outage"
            self._follow_failover(error)
            raise
        finally:
            if close:
                self.release()


def _checked_driver(alias: str) -> str:
    if alias not in db.connections:
        raise ConfigurationError(
            f'sagas_database_alias is "{alias}", which is not in DATABASES.'
            f"{suggestion(alias, list(db.connections))}"
        )
    options = db.connections[alias].settings_dict
    if (driver := driver_of(db.connections[alias])) is None:
        raise ConfigurationError(
            f'The database "{alias}" uses {options["ENGINE"]}, but only PostgreSQL, MySQL, '
            "MariaDB and SQLite are supported. Choose another with sagas_database_alias."
        )
    if not options["AUTOCOMMIT"]:
        raise ConfigurationError(
            f'The database "{alias}" has AUTOCOMMIT off, so atomic() would never commit a '
            "message. Switch it on, or choose another with sagas_database_alias."
        )
    return driver


@contextmanager
def _immediate(django: Any) -> Iterator[None]:
    """SQLite cannot wait to turn a read lock into a write lock, so take that one first."""
    if django.vendor != "sqlite":
        yield
        return
    mode, django.transaction_mode = django.transaction_mode, "IMMEDIATE"
    try:
        yield
    finally:
        django.transaction_mode = mode


def _run_hook(hook: Callable[[], object]) -> None:
    """The batch has committed, so one message's hook must not stop those of the others."""
    try:
        hook()
    except Exception:
        logger.exception("A handler's on_commit hook failed. Its message is handled all the same.")
