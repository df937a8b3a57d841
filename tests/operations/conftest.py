import pytest

from tests.operations import orders
from tests.operations.desk import open_desk
from tests.support.servers import DATABASES_BY_MARKER, fresh_database

pytestmark = pytest.mark.slow


@pytest.fixture(scope="package", params=DATABASES_BY_MARKER)
def shared_database(request, tmp_path_factory):
    with fresh_database(request.param, tmp_path_factory.mktemp("operations")) as url:
        yield url


@pytest.fixture
def desk(shared_database):
    """An endpoint of its own among the other tests' rows, which it must never see."""
    with open_desk(shared_database) as desk:
        yield desk


@pytest.fixture
def shop(shared_database):
    with open_desk(shared_database, orders.__name__, **orders.SETTINGS) as desk:
        yield desk
