"""A harness on a real database, so that leases and limits run their real SQL in virtual time."""

from contextlib import ExitStack

import pytest

from celery_sagas.testing import Harness
from tests.support.servers import DATABASES_BY_MARKER, unique_name

pytestmark = pytest.mark.starts_early(wave=2)


@pytest.fixture(scope="package", params=DATABASES_BY_MARKER)
def url(request, shared_database):
    return shared_database("calls", request.param)


@pytest.fixture
def harness(url):
    """`harness(*sagas, **options)`"""
    with ExitStack() as stack:
        yield lambda *code, **options: stack.enter_context(
            Harness(*code, database=url, **{"sagas_endpoint": unique_name(), **options})
        )
