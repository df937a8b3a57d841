"""No password of the database or the broker reaches an error or a log."""

import logging
import socket
import traceback
from urllib.parse import urlsplit

import pytest

from celery_sagas import BrokerUnavailable, Client
from celery_sagas.tasks import publishing
from tests.limits.app import Data
from tests.support.servers import unique_name
from tests.support.site import build

SECRET = "hunter2"


@pytest.fixture
def closed():
    """An address that is ours, and refuses every connection."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(autouse=True)
def every_log_record(caplog):
    caplog.set_level(logging.DEBUG)


def shown(error, caplog):
    return "".join(traceback.format_exception(error)) + repr(error) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://app:{secret}@{closed}/billing",
        "postgresql+psycopg2://app:{secret}@{closed}/billing",
        "postgresql+psycopg://app@{closed}/billing?password={secret}",
        "postgresql+psycopg://app:{secret}@{closed}/billing?no_such_option=1",
        "postgresql+psycopg://app:p@{secret}@{closed}/billing",
        "postgresql+psycopg://app:{secret}/billing",
        "postgresql+asyncpg://app:{secret}@{closed}/billing",
        "mysql+pymysql://app:{secret}@{closed}/billing",
        "oracle://app:{secret}@{closed}/billing",
        "sqlite://app:{secret}@{closed}/billing",
        "host=db password={secret}",
    ],
)
def test_a_database_error_has_no_password(url, closed, caplog):
    address = url.format(secret=SECRET, closed=closed)
    settings = {"sagas_endpoint": "x", "broker_url": "memory://", "sagas_database_url": address}
    _, sagas = build("tests.limits.app", settings)
    with pytest.raises(Exception, match=r"(?i)connect|url") as raised:
        sagas.send(Data())

    assert SECRET not in shown(raised.value, caplog) + repr(sagas.settings)


@pytest.mark.parametrize(
    "url",
    [
        "amqp://app:{secret}@{closed}//",
        "redis://:{secret}@{closed}/0",
        "redis://:{secret}/x@{closed}/0",
        "amqp://app:{secret}#x@{closed}//",
        "amqp://app:{secret}?x@{closed}//",
        "rabbit://app:{secret}@{closed}//",
    ],
)
def test_a_broker_error_has_no_password(url, closed, caplog):
    with (
        Client(url.format(secret=SECRET, closed=closed)) as client,
        pytest.raises(BrokerUnavailable) as raised,
    ):
        client.send(Data(), to="billing")

    assert SECRET not in shown(raised.value, caplog)


def test_a_login_that_the_broker_refuses_has_no_password(broker_url, caplog):
    parts = urlsplit(broker_url)
    login = f"{unique_name()}:{SECRET}@{parts.netloc.rpartition('@')[2]}"
    with (
        Client(parts._replace(netloc=login).geturl()) as client,
        pytest.raises(BrokerUnavailable, match=r"ACCESS_REFUSED|password") as raised,
    ):
        client.send(Data(), to="billing")

    assert SECRET not in shown(raised.value, caplog)


def test_a_failed_entry_has_no_password(deploy, sqlite_url):
    site = deploy(
        "tests.limits.app",
        sqlite_url,
        "memory://",
        sagas_retry_delays=[],
        result_backend=f"no-such-backend://app:{SECRET}@localhost",
    )
    task_id = site.sagas.enqueue(site.app.signature("anything"))
    for _ in range(2):
        publishing.publish_due(site.sagas._parts.runtime)

    error = site.sagas.failed.get(task_id).error
    assert "no-such-backend" in error
    assert SECRET not in error


def test_a_worker_that_cannot_reach_either_logs_no_password(deploy, sqlite_url, closed):
    site = deploy("tests.limits.app", sqlite_url, "memory://")
    settings = {
        "sagas_database_url": f"postgresql+psycopg://app:{SECRET}@{closed}/billing",
        "broker_url": f"amqp://app:{SECRET}@{closed}//",
    }
    worker = site.worker(pool="solo", settings=settings, args=["--loglevel=DEBUG"], wait=False)

    for words in ("The dispatcher will keep", "The satellite will keep", "Cannot connect to"):
        worker.wait_for_log(words)
    assert SECRET not in worker.logs()
