"""Making a SQLAlchemy engine from ``sagas_database_url``."""

import time
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.errors import ConfigurationError
from celery_sagas.store.columns import MYSQL

_EXAMPLE = '"postgresql+psycopg://user:password@localhost/billing"'
_EXTRAS = {"postgresql": "psycopg", "mysql": "pymysql", "mariadb": "pymysql"}
# A pooled connection that sat idle this long is tested before use; a busy one is not.
_PING_AFTER = 1.0
_SQLITE_BUSY_SECONDS = 30


def create_engine(source: object) -> sa.Engine:
    url = _parse(source)
    backend = url.get_backend_name()
    check_backend(backend)
    options: dict[str, Any] = {"hide_parameters": True}
    if backend != "sqlite":
        options.update(isolation_level="READ COMMITTED", pool_size=10, max_overflow=40)
    elif url.database in (None, "", ":memory:"):
        options.update(poolclass=sa.StaticPool)
    try:
        arguments = {k: v for k, v in _connect_arguments(url).items() if k not in url.query}
        engine = sa.create_engine(url, connect_args=arguments, **options)
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise ConfigurationError(
            f"sagas_database_url needs a driver that is not installed ({error}). Install "
            f'{_EXTRAS.get(backend, "it")} and start the URL with "{backend}+'
            f'{_EXTRAS.get(backend, "pysqlite")}://".'
        ) from None
    if engine.dialect.is_async:
        raise ConfigurationError(f"sagas_database_url names an async driver. Use {_EXAMPLE}.")
    if backend != "sqlite":
        sa.event.listen(engine, "checkin", _note_idle)
        sa.event.listen(engine, "checkout", _ping_if_idle(engine.dialect))
    if backend == "postgresql":
        sa.event.listen(engine, "checkout", _leave_autocommit)
    return engine


def check_backend(name: str) -> None:
    if name not in ("postgresql", "sqlite", *MYSQL):
        raise ConfigurationError(
            f'The database is "{name}", but only PostgreSQL, MySQL, MariaDB and SQLite are '
            f"supported. A sagas_database_url looks like {_EXAMPLE}."
        )


def _parse(source: Any) -> sa.URL:
    if not source:
        raise ConfigurationError(
            f"sagas_database_url is not set. Set it to a SQLAlchemy URL such as {_EXAMPLE}, "
            "or pass Sagas(app, engine=...)."
        )
    try:
        url = sa.make_url(source.strip() if isinstance(source, str) else source)
    except (sa.exc.ArgumentError, ValueError):
        # The value is not repeated, as it may hold a password.
        raise ConfigurationError(
            f"sagas_database_url is not a SQLAlchemy URL such as {_EXAMPLE}."
        ) from None
    if "@" in (url.host or ""):
        raise ConfigurationError('sagas_database_url has an "@" in its password. Write it as %40.')
    # Hosting services hand out this spelling, which SQLAlchemy does not know.
    return url.set(drivername="postgresql+psycopg") if url.drivername == "postgres" else url


def _connect_arguments(url: sa.URL) -> dict[str, Any]:
    if url.get_backend_name() == "sqlite":
        return {"timeout": _SQLITE_BUSY_SECONDS, "check_same_thread": False}
    if url.get_backend_name() in MYSQL:
        return {"connect_timeout": 10, "charset": "utf8mb4"}
    # Notice a server that vanished without closing the connection.
    arguments: dict[str, Any] = {
        "connect_timeout": 10,
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "keepalives_count": 3,
        "tcp_user_timeout": 30_000,
        "client_encoding": "utf8",
    }
    if url.get_driver_name() == "psycopg":
        # Prepared statements do not survive PgBouncer's transaction pooling.
        arguments["prepare_threshold"] = None
    return arguments


def _leave_autocommit(connection: Any, record: Any, proxy: Any) -> None:
    """Undo ``Database.brief``. Done here, no interruption can leave a transaction without BEGIN."""
    if connection.autocommit:
        connection.autocommit = False


def _note_idle(connection: Any, record: Any) -> None:
    record.info["idle_since"] = time.monotonic()


def _ping_if_idle(dialect: Any) -> Any:
    def ping(connection: Any, record: Any, proxy: Any) -> None:
        now = time.monotonic()
        if now - record.info.pop("idle_since", now) > _PING_AFTER:
            try:
                dialect.do_ping(connection)
            except dialect.loaded_dbapi.Error as error:
                raise sa.exc.InvalidatePoolError from error

    return ping
