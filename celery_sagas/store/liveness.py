"""Finding, before it is used, that a connection died while it was idle.

Trying again afterwards would not do: a statement that commits by itself may have got through.
"""

import os
import select
import socket
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

# A server that vanished, or a firewall that forgot the connection, has said nothing.
_TRUSTED_SECONDS = 5.0
_LAST_USE = "celery_sagas.last_use"


def connect(engine: sa.Engine, kept: sa.Connection | None = None) -> sa.Connection:
    """The kept connection or one from the pool, whether or not that was set to test them."""
    try:
        return _tested(kept or engine.connect())
    except sa.exc.DBAPIError as error:
        if not error.connection_invalidated:
            raise
    except ConnectionError:  # pg8000 lets a reset through, which SQLAlchemy does not recognise.
        engine.dispose()
    # All of the pool's older connections have now been given up.
    return engine.connect()


def is_doubtful(driver: Any, notes: MutableMapping[str, Any]) -> bool:
    """Whether an idle connection is worth a round trip to test. Its use is put in ``notes``."""
    now = time.monotonic()
    last, notes[_LAST_USE] = notes.get(_LAST_USE, now), now
    return now - last > _TRUSTED_SECONDS or _has_spoken(driver)


def breaker(driver: Any) -> Callable[[], None]:
    """Return a function that shuts the connection's socket, and so wakes a thread that waits on it.

    It does nothing if the connection has been closed, or its driver shows no socket.
    """

    def hang_up() -> None:
        with suppress(OSError), open(os.dup(descriptor), "rb", buffering=0) as copy:
            # The number may have been given to another file since.
            if os.path.samestat(os.fstat(copy.fileno()), identity):
                with socket.socket(fileno=os.dup(copy.fileno())) as ours:
                    ours.shutdown(socket.SHUT_RDWR)

    try:
        identity = os.fstat(descriptor := _descriptor(driver))
    except Exception:
        return lambda: None
    return hang_up


def _descriptor(driver: Any) -> int:
    # pg8000 and PyMySQL give their sockets no public name.
    holder = getattr(driver, "_usock", None) or getattr(driver, "_sock", None) or driver
    return int(holder.fileno())


def _tested(connection: sa.Connection) -> sa.Connection:
    try:
        if is_doubtful(connection.connection.dbapi_connection, connection.info):
            connection.exec_driver_sql("SELECT 1")
            connection.rollback()
    except BaseException:
        connection.close()
        raise
    return connection


def _has_spoken(driver: Any) -> bool:
    """A server that shuts down or ends a session makes its socket readable."""
    try:
        descriptor = _descriptor(driver)
        if not hasattr(select, "poll"):  # Windows
            return bool(select.select([descriptor], [], [], 0)[0])
        waiting = select.poll()
        waiting.register(descriptor, select.POLLIN)
        return bool(waiting.poll(0))
    except Exception:
        # It is closed, or the driver does not show it.
        return True
