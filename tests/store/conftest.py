import pytest

from tests.support.driven import Driven, migrated_database
from tests.support.servers import DATABASES


@pytest.fixture(scope="package", params=[*DATABASES, "psycopg2"])
def url(request, tmp_path_factory):
    with migrated_database(request.param, tmp_path_factory.mktemp("store")) as url:
        yield url


@pytest.fixture
def runtime(url):
    """A new endpoint's runtime, on the database's own clock."""
    driven = Driven(url)
    driven.runtime.clock = None
    yield driven.runtime
    driven.sagas.close()
