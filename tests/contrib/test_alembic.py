import textwrap

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from celery_sagas.admin.monitor import tables as monitor_tables
from celery_sagas.contrib.alembic import include_name, include_object
from celery_sagas.store import schema
from celery_sagas.store.database import Database
from tests.contrib.processes import python


@pytest.fixture
def url(sqlite_url):
    """A database with the sagas' tables, the monitor's, and one that the app no longer has."""
    database = Database(sqlite_url)
    schema.migrate(database)
    with database.begin() as connection:
        monitor_tables.metadata.create_all(connection)
        connection.exec_driver_sql("CREATE TABLE stale (id INTEGER)")
        connection.exec_driver_sql("CREATE INDEX stale_id ON stale (id)")
    database.close()
    return sqlite_url


@pytest.mark.parametrize("imports", ["alembic, celery_sagas", "celery_sagas, alembic"])
def test_with_no_filter_autogenerate_drops_the_apps_stale_table_and_none_of_ours(url, imports):
    script = f"""
        import {imports}
        import sqlalchemy as sa
        from alembic.autogenerate import produce_migrations, render_python_code
        from alembic.migration import MigrationContext

        with sa.create_engine({url!r}).connect() as connection:
            script = produce_migrations(MigrationContext.configure(connection), sa.MetaData())
        print(render_python_code(script.upgrade_ops), render_python_code(script.downgrade_ops))
    """
    migration = python("-c", textwrap.dedent(script))

    assert "sagas" not in migration
    for operation in ("drop_table('stale')", "drop_index(", "create_table('stale'"):
        assert operation in migration


def test_importing_the_package_does_not_import_alembic():
    assert python("-c", "import sys, celery_sagas; print('alembic' in sys.modules)") == "False\n"


@pytest.mark.parametrize("function", [include_name, include_object])
def test_with_a_filter_autogenerate_does_not_even_notice_our_tables(url, function, caplog):
    engine = sa.create_engine(url)
    with engine.connect() as connection, caplog.at_level("INFO", "alembic"):
        context = MigrationContext.configure(connection, opts={function.__name__: function})
        changes = [item.name for _, item in compare_metadata(context, sa.MetaData())]
    engine.dispose()

    assert changes == ["stale_id", "stale"]
    assert [line for line in caplog.messages if "removed table" in line] == [
        "Detected removed table 'stale'"
    ]
