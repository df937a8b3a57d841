"""What differs from driver to driver. `make stacks` runs these tests on more of them."""

import pytest

from tests.support.driven import Driven


@pytest.fixture(scope="package", params=["postgresql", "psycopg2", "pg8000", "mysql"])
def url(request, shared_database):
    return shared_database("databases", request.param)


@pytest.fixture
def endpoint():
    """`endpoint(url_or_engine, *sagas_and_handlers)`"""
    made = []

    def make(source, *code, **settings):
        made.append(Driven(source, *code, **settings))
        return made[-1]

    yield make
    for each in made:
        each.sagas.close()
        each.engine.dispose()
