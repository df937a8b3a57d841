"""Tests share a database of each kind, and each has an endpoint of its own in it."""

import pytest

from tests.support.driven import Driven
from tests.support.servers import DATABASES_BY_MARKER, unique_name

pytestmark = pytest.mark.starts_early(wave=1)


@pytest.fixture(scope="package", params=DATABASES_BY_MARKER)
def url(request, shared_database):
    return shared_database("engine", request.param)


@pytest.fixture
def endpoint(url):
    """`endpoint(*sagas_and_handlers, **settings)`"""
    made = []

    def make(*code, **settings):
        made.append(Driven(url, *code, **settings))
        return made[-1]

    yield make
    for each in made:
        each.sagas.close()


@pytest.fixture
def ledger(endpoint):
    """The name of an application table with one unique column, `entry`."""
    name = unique_name()
    endpoint().sql(f"CREATE TABLE {name} (entry VARCHAR(50) PRIMARY KEY)")
    return name
