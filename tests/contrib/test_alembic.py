import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from celery_sagas.contrib.alembic import include_name, include_object
from celery_sagas.store import schema
from celery_sagas.store.database import Database


@pytest.mark.parametrize("function", [include_name, include_object])
def test_autogenerate_drops_the_apps_stale_table_and_none_of_ours(sqlite_url, function):
    database = Database(sqlite_url)
    schema.migrate(database)
    with database.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE stale (id INTEGER)")

        def changes(**options):
            context = MigrationContext.configure(connection, opts=options)
            return [(kind, item.name) for kind, item in compare_metadata(context, sa.MetaData())]

        assert ("remove_table", "celery_sagas_messages") in changes()
        assert changes(**{function.__name__: function}) == [("remove_table", "stale")]
    database.close()
