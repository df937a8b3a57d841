"""Creating and upgrading the tables, and checking that this has been done."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import sqlalchemy as sa

from celery_sagas.api.errors import SchemaError
from celery_sagas.store.database import Database
from celery_sagas.store.tables import VERSION_TABLE

# The newest revision in alembic/versions. Revisions are numbered, so they compare as text.
REVISION = "0004"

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
    with _alembic_in_use, database.begin() as connection, _migrating(database, connection):
        if refuse_newer(connection, database.schema, head, table) != head:
            config.attributes.update(
                connection=connection, version_table=table, schema=database.schema
            )
            command.upgrade(config, "head")


def stored_revision(
    connection: sa.Connection, schema: str | None, table: str = VERSION_TABLE
) -> str | None:
    """Read the tables' revision in that schema, whichever one the connection translates to."""
    if not sa.inspect(connection).has_table(table, schema):
        return None
    version = sa.select(sa.table(table, sa.column("version_num"), schema=schema))
    return connection.scalar(version, execution_options={"schema_translate_map": None})


def refuse_newer(
    connection: sa.Connection, schema: str | None, known: str = REVISION, table: str = VERSION_TABLE
) -> str | None:
    """Raise if a later version has migrated the tables. Returns their revision."""
    revision = stored_revision(connection, schema, table)
    if revision is not None and revision > known:
        raise SchemaError(
            f"The database has tables of revision {revision}, but this version of celery-sagas "
            f"knows only those up to {known}. Run the version that migrated them."
        )
    return revision


def check(database: Database) -> None:
    with database.connect() as connection:
        revision = refuse_newer(connection, database.schema)
    if revision != REVISION:
        found = "no saga tables" if revision is None else f"saga tables of revision {revision}"
        raise SchemaError(
            f"The database has {found}, but this version needs revision {REVISION}. "
            "Run `celery -A <app> sagas migrate` (under Django, `manage.py migrate`)."
        )


@contextmanager
def _migrating(database: Database, connection: sa.Connection) -> Iterator[None]:
    schema, dialect = database.schema, database.dialect
    if schema and schema not in sa.inspect(connection).get_schema_names():
        raise SchemaError(
            f'The engine\'s schema_translate_map puts the saga tables in "{schema}", but there is '
            "no such schema. Create it, and migrate again."
        )
    place = dialect.inside(connection, schema) if schema else nullcontext()
    with place, dialect.migrating(connection):
        yield


def _scripts() -> Path:
    package = Path(__file__).parent.parent
    installed = package / "_migrations"
    return installed if installed.is_dir() else package.parent / "alembic"
