"""Creating and upgrading the tables, and checking that this has been done."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from celery_sagas.api.errors import SchemaError
from celery_sagas.store.columns import MYSQL
from celery_sagas.store.database import Database
from celery_sagas.store.tables import VERSION_TABLE

# The newest revision in alembic/versions. Revisions are numbered, so they compare as text.
REVISION = "0001"

_POSTGRESQL_LOCK = 0x5A6A5_5C4E3A
# Alembic keeps the running migration in module globals.
_alembic_in_use = threading.Lock()


def migrate(database: Database, scripts: Path | None = None, table: str = VERSION_TABLE) -> None:
    """Apply the migrations that are missing. Several processes may do this at once."""
    # Imported here because Alembic is slow to import and only this function needs it.
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", str(scripts or _scripts()).replace("%", "%%"))
    head = ScriptDirectory.from_config(config).get_current_head() or ""
    with _alembic_in_use, database.begin() as connection, _alone(connection):
        # In a rolling deploy, newer code may already have gone further.
        if (stored_revision(connection, table) or "") < head:
            config.attributes.update(connection=connection, version_table=table)
            command.upgrade(config, "head")


def stored_revision(connection: sa.Connection, table: str = VERSION_TABLE) -> str | None:
    if not sa.inspect(connection).has_table(table):
        return None
    return connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(table)))


def check(database: Database) -> None:
    with database.brief() as connection:
        revision = stored_revision(connection)
    if (revision or "") < REVISION:
        found = "no saga tables" if revision is None else f"saga tables of revision {revision}"
        raise SchemaError(
            f"The database has {found}, but this version needs revision {REVISION}. "
            "Run `celery -A <app> sagas migrate` (under Django, `manage.py migrate`)."
        )


def _scripts() -> Path:
    package = Path(__file__).parent.parent
    installed = package / "_migrations"
    return installed if installed.is_dir() else package.parent / "alembic"


@contextmanager
def _alone(connection: sa.Connection) -> Iterator[None]:
    """Keep other migrators waiting. On SQLite the transaction already does."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRESQL_LOCK)))
    if connection.dialect.name not in MYSQL:
        yield
        return
    # MySQL commits at each DDL statement, so this lock belongs to the connection.
    name = "CONCAT('celery_sagas.', MD5(DATABASE()))"
    if not connection.exec_driver_sql(f"SELECT GET_LOCK({name}, 600)").scalar():
        raise SchemaError("Another migration has been running for ten minutes. Try again later.")
    try:
        yield
        connection.exec_driver_sql("COMMIT")
    finally:
        connection.exec_driver_sql(f"SELECT RELEASE_LOCK({name})")
