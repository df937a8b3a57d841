import pytest

from celery_sagas.store import schema
from celery_sagas.store.database import Database

pytestmark = pytest.mark.slow


@pytest.fixture
def migrated():
    opened = []

    def migrate(url):
        opened.append(Database(url))
        schema.migrate(opened[-1])
        return opened[-1]

    yield migrate
    for database in opened:
        database.close()
