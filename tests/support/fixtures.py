"""Fixtures for tests/ and examples/, loaded by the top conftest.py."""

import ssl
from contextlib import ExitStack
from functools import cache

import pytest

from chaos.servers import Redis
from tests.support import released
from tests.support.brokers import fresh_endpoint
from tests.support.driven import migrated_database
from tests.support.servers import (
    BROKERS,
    DATABASES_BY_MARKER,
    fresh_database,
    missing_servers,
    server_url,
    started,
    unavailable,
)
from tests.support.site import deployed, open_sites


@pytest.fixture
def new_database(tmp_path):
    """`new_database("postgresql")` is the URL of an empty database that ends with the test."""
    with ExitStack() as stack:
        yield lambda kind: stack.enter_context(fresh_database(kind, tmp_path))


@pytest.fixture(scope="session")
def shared_database(tmp_path_factory):
    """`shared_database(group, kind)` is the URL of a migrated database for a group of tests.

    A parametrized fixture would migrate a new one whenever the next test is on another database.
    """
    with ExitStack() as stack:
        yield cache(
            lambda group, kind: stack.enter_context(
                migrated_database(kind, tmp_path_factory.mktemp(group))
            )
        )


@pytest.fixture(params=DATABASES_BY_MARKER)
def database_url(request, new_database):
    return new_database(request.param)


@pytest.fixture
def sqlite_url(new_database):
    return new_database("sqlite")


@pytest.fixture
def postgresql_url(new_database):
    return new_database("postgresql")


@pytest.fixture
def mysql_url(new_database):
    return new_database("mysql")


@pytest.fixture(scope="session")
def redis_url():
    return server_url("redis")


@pytest.fixture(scope="session")
def rabbitmq_url():
    return server_url("rabbitmq")


@pytest.fixture(params=BROKERS)
def broker_url(request):
    return server_url(request.param)


@pytest.fixture
def any_broker_url(tmp_path):
    """For tests that are not about the broker: Redis, or with no server a slow one in a file."""
    if "redis" in missing_servers():
        return f"sqla+sqlite:///{tmp_path / 'broker.sqlite3'}"
    return server_url("redis")


@pytest.fixture
def new_endpoint():
    """`new_endpoint(broker_url)` is a unique name whose queues are deleted after the test."""
    with ExitStack() as stack:
        yield lambda broker_url: stack.enter_context(fresh_endpoint(broker_url))


@pytest.fixture
def deploy(new_database, new_endpoint):
    """`deploy(module, database_url, broker_url, **settings)` is a migrated Site.

    It asks for the two fixtures so that its workers end before their databases and queues do.
    """
    with ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(deployed(*args, **settings))


@pytest.fixture
def private_redis():
    """A server that the test may stop."""
    with ExitStack() as stack:
        yield started(Redis(), stack)


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    """A folder with the released `celery_sagas` and this tree's tests."""
    return _tree_of(released.COMMIT, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def format_2_tree(tmp_path_factory):
    """The same, for the last code that wrote format 2."""
    return _tree_of("14bc452", tmp_path_factory.mktemp("format-2"))


def _tree_of(commit, folder):
    try:
        return released.unpack(folder, "tests", commit=commit)
    except released.MissingHistory as error:
        unavailable(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for worker in (worker for site in open_sites for worker in site.workers):
            report.sections.append((f"Log of {worker!r}", worker.logs()[-20_000:]))
    # xdist cannot send half a surrogate pair, which some tests put in errors that are logged.
    report.sections = [
        (n, t.encode(errors="backslashreplace").decode()) for n, t in report.sections
    ]
    return report


def pytest_configure():
    # PyMySQL loads the system's certificates for each connection, which takes longer than most
    # tests do. No test talks to a server that one of them would vouch for.
    ssl.SSLContext.set_default_verify_paths = lambda _: None
