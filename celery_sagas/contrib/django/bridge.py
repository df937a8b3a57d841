"""A SQLAlchemy engine whose connections are Django's, with transactions left to Django."""

import threading
from typing import Any

import sqlalchemy as sa
from django import db

# SQLAlchemy's dialect for each driver that Django may have loaded, and what must differ there.
_DIALECTS: dict[str, tuple[str, dict[str, Any]]] = {
    "psycopg": ("postgresql+psycopg", {"use_native_hstore": False}),
    "psycopg2": ("postgresql+psycopg2", {"use_native_hstore": False}),
    "pymysql": ("mysql+pymysql", {}),
    "MySQLdb": ("mysql+mysqldb", {}),
    "sqlite3": ("sqlite+pysqlite", {"paramstyle": "format"}),
}


def driver_of(django: Any) -> str | None:
    name: str = getattr(django, "Database", db).__name__.partition(".")[0]
    return name if name in _DIALECTS else None


class BorrowingEngine(sa.Engine):
    """Not from ``create_engine``, which would reconfigure Django's connection at each use."""

    def __init__(self, alias: str, driver: str) -> None:
        django, (name, options) = db.connections[alias], _DIALECTS[driver]
        url = sa.URL.create(name, database=str(django.settings_dict["NAME"]))
        dialect = url.get_dialect()(dbapi=django.Database, **options)  # type: ignore[call-arg]

        def borrow() -> Any:
            return _Connection(db.connections[alias])

        pool = sa.NullPool(borrow, dialect=dialect, reset_on_return=None)
        super().__init__(pool, dialect, url, hide_parameters=True)
        self._first_use: threading.Lock | None = threading.Lock()

    def connect(self) -> sa.Connection:
        if first_use := self._first_use:
            with first_use, super().connect() as connection:
                if self._first_use:
                    self.dialect.initialize(connection)
                    self._first_use = None
        return super().connect()


class _Connection:
    def __init__(self, django: Any) -> None:
        self._django = django
        _as_driver(django.close_if_health_check_failed)
        _as_driver(django.ensure_connection)
        self.own_driver = django.connection

    def cursor(self) -> "_Cursor":
        if self._django.needs_rollback:
            # Django would refuse, but the store must still ask whether the server is there, and
            # restore the connection's settings.
            return _Cursor(self._django.create_cursor())
        return _Cursor(_as_driver(self._django.cursor))

    def commit(self) -> None:
        """Django begins and ends transactions, and owns the connection."""

    rollback = close = commit

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own_driver, name)


class _Cursor:
    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def execute(self, sql: str, parameters: Any = None) -> None:
        cursor = self._cursor
        if parameters and "%" not in sql:
            # SQLAlchemy reads SQLite's schema with "?" marks, which Django's query log cannot fill.
            cursor = getattr(cursor, "cursor", cursor)
        _as_driver(cursor.execute, sql, parameters)

    def executemany(self, *arguments: Any) -> None:
        _as_driver(self._cursor.executemany, *arguments)

    def fetchall(self) -> Any:
        return _as_driver(self._cursor.fetchall)

    def __enter__(self) -> "_Cursor":
        return self

    def __exit__(self, *_: object) -> None:
        self._cursor.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)


def _as_driver(call: Any, *arguments: Any) -> Any:
    """Raise the driver's own error, since SQLAlchemy does not know Django's wrappers."""
    try:
        return call(*arguments)
    except db.Error as error:
        cause = error.__cause__ or error
    raise cause
