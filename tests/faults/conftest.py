"""These tests break their servers, so they start their own."""

from contextlib import ExitStack

import pytest

from chaos import servers
from tests.faults.lab import Lab
from tests.support.servers import started

pytestmark = [pytest.mark.slow, pytest.mark.starts_early(wave=1)]


@pytest.fixture(scope="package")
def start_server():
    """Starts a server that lasts until these tests end."""
    with ExitStack() as stack:
        yield lambda server: started(server, stack)


@pytest.fixture(scope="package")
def postgresql(start_server):
    return start_server(servers.PostgreSQL())


@pytest.fixture(scope="package")
def mariadb(start_server):
    return start_server(servers.MariaDB())


@pytest.fixture(scope="package")
def redis(start_server):
    return start_server(servers.Redis())


@pytest.fixture(scope="package")
def rabbitmq(start_server):
    return start_server(servers.RabbitMQ())


@pytest.fixture
def database(request):
    """PostgreSQL, unless the test is parametrized with another fixture's name."""
    server = request.getfixturevalue(getattr(request, "param", "postgresql"))
    server.start()  # A test that failed may have left it down.
    server.use_new_database()
    return server


@pytest.fixture
def broker(request):
    """Redis, unless the test is parametrized with another fixture's name."""
    server = request.getfixturevalue(getattr(request, "param", "redis"))
    server.start()
    return server


@pytest.fixture
def new_lab(database, broker, tmp_path_factory):
    """`new_lab(**settings)` deploys the application, with no worker yet."""

    def new(**settings):
        lab = Lab(tmp_path_factory.mktemp("lab"), database, broker, settings)
        return stack.enter_context(lab)

    with ExitStack() as stack:
        yield new


@pytest.fixture
def lab(new_lab):
    return new_lab()
