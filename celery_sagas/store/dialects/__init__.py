"""One class for each kind of database. Differences between them end here."""

from celery_sagas.api.errors import ConfigurationError
from celery_sagas.store.dialects.base import Sql
from celery_sagas.store.dialects.mysql import MySql
from celery_sagas.store.dialects.postgresql import PostgreSql
from celery_sagas.store.dialects.sqlite import Sqlite

EXAMPLE_URL = '"postgresql+psycopg://user:password@localhost/billing"'

DIALECTS: dict[str, type[Sql]] = {
    name: dialect for dialect in (PostgreSql, MySql, Sqlite) for name in dialect.names
}


def dialect_named(name: str) -> type[Sql]:
    if name not in DIALECTS:
        raise ConfigurationError(
            f'The database is "{name}", but only PostgreSQL, MySQL, MariaDB and SQLite are '
            f"supported. A sagas_database_url looks like {EXAMPLE_URL}."
        )
    return DIALECTS[name]
