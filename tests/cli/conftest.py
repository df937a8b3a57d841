import pytest

from tests.operations.desk import open_desk

pytestmark = pytest.mark.slow


@pytest.fixture(scope="package")
def shared_database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('cli') / 'sagas.sqlite3'}"


@pytest.fixture
def desk(shared_database):
    with open_desk(shared_database) as desk:
        yield desk
