import pytest

from celery_sagas.console import create_console
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed

pytestmark = [pytest.mark.slow, pytest.mark.starts_early(wave=1)]


@pytest.fixture(scope="package")
def site():
    """One endpoint and its worker. Each test makes its own invoices."""
    with (
        fresh_database("postgresql") as database_url,
        deployed("tests.console.billing", database_url, server_url("redis")) as site,
    ):
        site.worker(pool="threads", concurrency=2)
        yield site


@pytest.fixture(scope="package")
def idle_site(tmp_path_factory):
    """An empty endpoint with no worker, which needs no server."""
    with (
        fresh_database("sqlite", tmp_path_factory.mktemp("console")) as database_url,
        deployed("tests.console.billing", database_url, "memory://") as site,
    ):
        yield site


@pytest.fixture
def client(site):
    return create_console(site.sagas, auth=False).test_client()
