"""Telling outages and lock conflicts, which spend no retries, from a message's own failure."""

from collections.abc import Iterator
from traceback import walk_tb
from typing import Literal

import sqlalchemy as sa

Fault = Literal["conflict", "outage"]

# Deadlock, lock time-out, serialization failure.
_POSTGRESQL_CONFLICTS = ("40P01", "55P03", "40001")
_POSTGRESQL_READ_ONLY = "25006"
# Connection errors, a full or failing disk, no free connection, shutdown, a standby, idle time-out.
_POSTGRESQL_OUTAGES = ("08", "53100", "53300", "58030", "57P0", _POSTGRESQL_READ_ONLY, "25P03")
_PG8000_OUTAGES = ("network error", "connection is closed", "Can't create a connection")
# Lock time-out, deadlock, NOWAIT, a row that changed since it was read, and a commit that lost
# to another member's in Group Replication.
_MYSQL_CONFLICTS = {1205, 1213, 3572, 1020, 3101}
# The server, the transaction or InnoDB is read-only.
_MYSQL_READ_ONLY = {1290, 1792, 1836, 1874}
# A full disk, no free connection, shutdown, a killed or lost connection.
_MYSQL_OUTAGES = {1021, 1040, 1047, 1053, 1927, 2002, 2003, 2006, 2013, 2055, 4031}
# A full tablespace, a network error or time-out, no free connection for this user.
_MYSQL_OUTAGES |= {1114, 1158, 1159, 1160, 1161, 1203, 1226} | _MYSQL_READ_ONLY
_SQLITE_CONFLICTS = ("database is locked", "database table is locked", "database schema is locked")
_SQLITE_OUTAGES = ("database or disk is full", "disk I/O error", "unable to open database")


def fault_of(error: BaseException, *, follow_context: bool = True) -> Fault | None:
    """Looks through wrappers, such as Django's and SQLAlchemy's, to the driver's own error."""
    for cause in causes(error, follow_context):
        if isinstance(cause, sa.exc.TimeoutError) or getattr(
            cause, "connection_invalidated", False
        ):
            return "outage"
        if isinstance(cause, ConnectionError | TimeoutError) and _is_from_pg8000(cause):
            return "outage"
        driver = _driver_of(cause)
        fault = _BY_DRIVER[driver](cause) if driver in _BY_DRIVER else None
        if fault is not None:
            return fault
    return None


def is_read_only(error: BaseException) -> bool:
    """Whether a server refused a write as a standby does, or a primary that has been demoted."""
    codes = (_code_of(cause) for cause in causes(error) if _driver_of(cause) in _BY_DRIVER)
    return any(code == _POSTGRESQL_READ_ONLY or code in _MYSQL_READ_ONLY for code in codes)


def causes(error: BaseException | None, follow_context: bool = True) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        handled = follow_context and not error.__suppress_context__
        error = error.__cause__ or (error.__context__ if handled else None)


def _driver_of(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _code_of(error: BaseException) -> str | int | None:
    """Return MySQL's number for a driver's error, or PostgreSQL's SQLSTATE."""
    first = error.args[0] if error.args else None
    if isinstance(first, int):
        return first
    if isinstance(first, dict):
        return first.get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _postgresql(error: BaseException) -> Fault | None:
    if not isinstance(code := _code_of(error), str):
        closed = type(error).__name__ == "InterfaceError" and "connection" in str(error)
        lost = any(cls.__name__ == "OperationalError" for cls in type(error).__mro__)
        # psycopg 3 uses the same class, with no code, for a query with over 65,535 parameters.
        return "outage" if closed or (lost and "number of parameters" not in str(error)) else None
    return _by_sqlstate(code)


def _pg8000(error: BaseException) -> Fault | None:
    if isinstance(code := _code_of(error), str):
        return _by_sqlstate(code)
    return "outage" if str(error).startswith(_PG8000_OUTAGES) else None


def _is_from_pg8000(error: BaseException) -> bool:
    """While it asks a server about TLS, it lets the socket's own errors through."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__") == "pg8000.core" for frame in frames)


def _by_sqlstate(code: str) -> Fault | None:
    if code in _POSTGRESQL_CONFLICTS:
        return "conflict"
    return "outage" if code.startswith(_POSTGRESQL_OUTAGES) else None


def _mysql(error: BaseException) -> Fault | None:
    code = _code_of(error)
    if code in _MYSQL_CONFLICTS:
        return "conflict"
    return "outage" if code in _MYSQL_OUTAGES or code == 0 else None


def _sqlite(error: BaseException) -> Fault | None:
    if str(error).startswith(_SQLITE_CONFLICTS):
        return "conflict"
    return "outage" if str(error).startswith(_SQLITE_OUTAGES) else None


_BY_DRIVER = {
    "psycopg": _postgresql,
    # No connection came in time, too many are waiting for one, or the pool was closed.
    "psycopg_pool": _postgresql,
    "psycopg2": _postgresql,
    "pg8000": _pg8000,
    "pymysql": _mysql,
    "MySQLdb": _mysql,
    "sqlite3": _sqlite,
}
