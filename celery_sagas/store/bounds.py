"""Limits on how long a handling transaction waits and idles, and checks that it is still whole."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.errors import SagasError
from celery_sagas.store.columns import MYSQL
from celery_sagas.store.faults import fault_of

_POSTGRESQL_IN_ERROR = 3
_SWALLOWED = (
    "A database error was caught and ignored, but it had already ended the transaction. "
    "Put a statement that may fail in a savepoint: ctx.session.begin_nested(), or atomic()."
)


@contextmanager
def bounded(connection: sa.Connection, lock_wait: float, idle: float) -> Iterator[None]:
    """Bound lock waits, and the idle time after which the server drops a frozen worker."""
    if connection.dialect.name in MYSQL:
        with _bounded_mysql(connection, lock_wait, idle):
            yield
        return
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            f"SELECT set_config('lock_timeout', '{lock_wait * 1000:.0f}', true), "
            f"set_config('idle_in_transaction_session_timeout', '{idle * 1000:.0f}', true)"
        )
    yield


def change_lock_wait(connection: sa.Connection, seconds: float) -> None:
    # MySQL counts in whole seconds, but it breaks deadlocks at once.
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = {seconds * 1000:.0f}")


def check_intact(connection: sa.Connection, transaction: object) -> None:
    """Raise if a handler spoiled the transaction, so that no later handler takes the blame."""
    current = connection.get_transaction()
    ended = current is not transaction or (current is not None and not current.is_active)
    if ended or connection.invalidated:
        raise SagasError(_SWALLOWED)
    if connection.dialect.name == "postgresql":
        driver: Any = connection.connection.dbapi_connection
        if driver.info.transaction_status == _POSTGRESQL_IN_ERROR:
            raise SagasError(_SWALLOWED)


def is_lost(connection: sa.Connection) -> bool:
    """Whether the server has gone, however a handler reported or hid that."""
    try:
        if not connection.invalidated:
            connection.exec_driver_sql("SELECT 1")
    except Exception as error:
        return fault_of(error, follow_context=False) == "outage"
    return connection.invalidated


@contextmanager
def _bounded_mysql(connection: sa.Connection, lock_wait: float, idle: float) -> Iterator[None]:
    # These settings outlast the transaction, and the connection may be the application's.
    connection.exec_driver_sql(
        "SET @sagas_lock = @@innodb_lock_wait_timeout, @sagas_idle = @@wait_timeout, "
        f"innodb_lock_wait_timeout = {math.ceil(lock_wait)}, wait_timeout = {math.ceil(idle)}"
    )
    driver: Any = connection.connection.dbapi_connection
    try:
        # After a deadlock MySQL rolls back and carries on in a new transaction, with no locks.
        # If a handler hid that, this savepoint is gone.
        connection.exec_driver_sql("SAVEPOINT sagas_whole")
        yield
        try:
            connection.exec_driver_sql("RELEASE SAVEPOINT sagas_whole")
        except Exception as error:
            if fault_of(error):
                raise
            raise SagasError(_SWALLOWED) from error
    finally:
        with suppress(Exception), driver.cursor() as cursor:
            cursor.execute("SET innodb_lock_wait_timeout = @sagas_lock, wait_timeout = @sagas_idle")
