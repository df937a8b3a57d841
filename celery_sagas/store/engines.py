"""Making a SQLAlchemy engine from ``sagas_database_url``."""

from typing import Any

import sqlalchemy as sa

from celery_sagas.api.errors import ConfigurationError
from celery_sagas.store.dialects import EXAMPLE_URL, dialect_named


def engine_for(source: object) -> sa.Engine:
    """The application's engine, or a new one for a URL."""
    engine = getattr(source, "sync_engine", source)
    if not isinstance(engine, sa.Engine):
        return create_engine(source)
    if engine.dialect.is_async:
        raise _async_refusal("The engine is async", "Leave out engine=, and set", engine.url)
    return engine


def create_engine(source: object) -> sa.Engine:
    url = _parse(source)
    dialect = dialect_named(url.get_backend_name())
    try:
        if url.get_dialect().is_async:
            raise _async_refusal("sagas_database_url names an async driver", "Set", url)
        options = dialect.engine_options(url)
        for name in url.query:
            options["connect_args"].pop(name, None)
        engine = sa.create_engine(url, hide_parameters=True, **options)
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise ConfigurationError(
            f"sagas_database_url needs a driver that is not installed ({error}). Install "
            f'{dialect.drivers[0]} and start the URL with "{url.get_backend_name()}+'
            f'{dialect.drivers[0]}://".'
        ) from None
    dialect.prepare(engine)
    return engine


def shown(url: sa.URL) -> str:
    """Without its password, which may be in the query too."""
    return url.set(query={}).render_as_string(hide_password=True)


def _async_refusal(problem: str, verb: str, url: sa.URL) -> ConfigurationError:
    # We do not change the driver ourselves: its options, such as those for TLS, would be lost.
    backend = url.get_backend_name()
    plain = url.set(drivername=f"{backend}+{dialect_named(backend).drivers[0]}")
    return ConfigurationError(
        f"{problem}, but workers need a synchronous one. {verb} sagas_database_url to "
        f'"{shown(plain)}". Async sessions on that database can still be given to sagas.aio.'
    )


def _parse(source: Any) -> sa.URL:
    if not source:
        raise ConfigurationError(
            f"sagas_database_url is not set. Set it to a SQLAlchemy URL such as {EXAMPLE_URL}, "
            "or pass Sagas(app, engine=...)."
        )
    try:
        url = sa.make_url(source.strip() if isinstance(source, str) else source)
    except (sa.exc.ArgumentError, ValueError):
        # The value is not repeated, as it may hold a password.
        raise ConfigurationError(
            f"sagas_database_url is not a SQLAlchemy URL such as {EXAMPLE_URL}."
        ) from None
    if "@" in (url.host or ""):
        raise ConfigurationError('sagas_database_url has an "@" in its password. Write it as %40.')
    # Hosting services hand out this spelling, which SQLAlchemy does not know.
    return url.set(drivername="postgresql+psycopg") if url.drivername == "postgres" else url
