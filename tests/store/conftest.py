import pytest

from tests.support.driven import Driven
from tests.support.servers import DATABASES

pytestmark = [pytest.mark.starts_early(wave=3), pytest.mark.every_database]


@pytest.fixture(scope="package", params=[*DATABASES, "psycopg2"])
def url(request, shared_database):
    return shared_database("store", request.param)


@pytest.fixture
def runtime(url):
    """A new endpoint's runtime, on the database's own clock."""
    driven = Driven(url)
    driven.runtime.clock = None
    yield driven.runtime
    driven.sagas.close()
