from contextlib import ExitStack

import pytest
from celery import Celery

from celery_sagas.monitor import Monitor, create_monitor_console
from tests.monitor.reporting import NOW, wipe
from tests.monitor.rig import Rig
from tests.support.servers import DATABASES_BY_MARKER, fresh_database

pytestmark = [pytest.mark.slow, pytest.mark.starts_early(wave=3), pytest.mark.every_database]


@pytest.fixture(scope="module", params=DATABASES_BY_MARKER)
def migrated(request, tmp_path_factory):
    with fresh_database(request.param, tmp_path_factory.mktemp("monitor")) as url:
        monitor = Monitor(Celery(broker="memory://", set_as_current=False), url)
        monitor.store.migrate()
        yield monitor
        monitor.stop()


@pytest.fixture
def monitor(migrated):
    """An empty monitor that is not running, with its clock stopped at NOW."""
    migrated.store.now = lambda: NOW
    wipe(migrated.store)
    return migrated


@pytest.fixture
def store(monitor):
    return monitor.store


@pytest.fixture(scope="module")
def pages(migrated):
    return create_monitor_console(migrated, auth=False)


@pytest.fixture
def client(monitor, pages):
    return pages.test_client()


@pytest.fixture
def rig_on(new_endpoint, new_database):
    with ExitStack() as stack:
        yield lambda url, database="sqlite", **settings: Rig(
            stack, url, new_endpoint(url), new_database(database), **settings
        )
