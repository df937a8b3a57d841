import runpy
from functools import partial

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory

from celery_sagas import Message, SchemaError
from celery_sagas.engine import lanes
from celery_sagas.store import schema
from celery_sagas.store.database import Database
from celery_sagas.store.tables import VERSION_TABLE, messages, metadata
from tests.support.driven import Driven
from tests.support.servers import DATABASES


def described(engine):
    """Everything that the database itself says about our tables."""
    inspector = sa.inspect(engine)

    def plain(items):
        return sorted(repr({k: _text(v) for k, v in item.items()}) for item in items)

    return {
        name: (
            plain(inspector.get_columns(name)),
            plain(inspector.get_indexes(name)),
            inspector.get_pk_constraint(name)["constrained_columns"],
        )
        for name in inspector.get_table_names()
        if name != VERSION_TABLE
    }


def _text(value):
    if isinstance(value, dict):
        return {name: str(each) for name, each in value.items()}
    return repr(value)


@pytest.fixture
def database(database_url):
    database = Database(database_url)
    yield database
    database.close()


@pytest.mark.parametrize("kind", DATABASES)
def test_a_migrated_schema_equals_the_declared_tables(kind, new_database):
    migrated, declared = Database(new_database(kind)), Database(new_database(kind))
    schema.migrate(migrated)
    metadata.create_all(declared.engine)
    assert set(described(migrated.engine)) == set(metadata.tables)
    assert described(migrated.engine) == described(declared.engine)
    migrated.close()
    declared.close()


def test_the_needed_revision_is_the_newest_migration():
    config = Config()
    config.set_main_option("script_location", str(schema._scripts()))
    assert ScriptDirectory.from_config(config).get_current_head() == schema.REVISION


def test_an_interrupted_migration_is_finished_and_newer_tables_are_refused(database):
    first = runpy.run_path(str(schema._scripts() / "versions" / "0001_create_tables.py"))
    first["metadata"].tables["celery_sagas_messages"].create(database.engine)
    with pytest.raises(SchemaError, match="sagas migrate"):
        schema.check(database)
    schema.migrate(database)
    with database.begin() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    sender = Driven(database.engine)
    for use in (partial(schema.migrate, database), partial(schema.check, database)):
        with pytest.raises(SchemaError, match="revision 9999"):
            use()
    with pytest.raises(SchemaError, match="revision 9999"):
        sender.send(Message())
    assert set(described(database.engine)) == set(metadata.tables)


def migrate_to_0001(database):
    config = Config()
    config.set_main_option("script_location", str(schema._scripts()))
    with database.begin() as connection:
        config.attributes.update(connection=connection, version_table=VERSION_TABLE)
        command.upgrade(config, "0001")


@pytest.mark.parametrize("kind", DATABASES)
@pytest.mark.parametrize("repeated", [False, True], ids=["once", "repeated"])
def test_format_1_becomes_the_declared_tables_which_its_senders_cannot_write(
    kind, new_database, repeated
):
    migrated, declared = Database(new_database(kind)), Database(new_database(kind))
    metadata.create_all(declared.engine)
    migrate_to_0001(migrated)
    with pytest.raises(SchemaError, match="revision 0001"):
        schema.check(migrated)
    old = sa.text(
        f"INSERT INTO {messages.name} (endpoint, message_id, kind, type, body, headers, meta,"
        " ordered_at, routed, held, announced) VALUES"
        " ('e', 'm', 'message', 'T', '', '{}', '{}', '2031-01-01 00:00:00', false, false, true)"
    )
    with migrated.begin() as connection:
        connection.execute(old)
    schema.migrate(migrated)
    if repeated:
        with migrated.begin() as connection:
            connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '0003'")
        schema.migrate(migrated)
    schema.check(migrated)
    with pytest.raises(sa.exc.DBAPIError, match="announced"), migrated.begin() as connection:
        connection.execute(old)
    with migrated.begin() as connection:
        added = sa.select(messages.c.lane, messages.c.key_hash, messages.c.conflicts)
        assert connection.execute(added).all() == [(lanes.lane_of("T", lanes.UNROUTED), None, 0)]
    assert described(migrated.engine) == described(declared.engine)
    migrated.close()
    declared.close()
