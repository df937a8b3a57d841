"""A quorum queue drops a message that has been returned too often. Ours must outlast that."""

import pytest
import sqlalchemy as sa
from kombu import Connection, Queue

from celery_sagas import Client
from tests.services.apps import Clock, Watch, greet

LIMIT = 12
QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": LIMIT}
BLOCKED = """
    select pid from pg_stat_activity
    where datname = current_database() and wait_event_type = 'Lock' and query ~ 'INSERT'
"""


def envelope(site, url):
    with Client(url) as client:
        client.send(Watch(name="a"), to=site.endpoint)
    return lambda: site.sagas.state(Clock, "a")


def workflow_start(site, url):
    [name, *_] = greet.task_names(site.app)
    site.app.send_task(name, ["a"], queue=site.endpoint, compression="gzip")
    return lambda: site.sagas.state(greet, "a")


def junk(site, url):
    with Connection(url) as connection:
        connection.Producer().publish(b"\xff junk", routing_key=site.endpoint)
    return lambda: [entry.body for entry in site.sagas.failed.list()] == [b"\xff junk"]


@pytest.mark.parametrize("send", [envelope, workflow_start, junk])
def test_a_message_on_its_last_delivery_survives_another_return(
    deploy, postgresql_url, rabbitmq_url, send
):
    settings = {"role": "shop", "endpoint_arguments": QUORUM, "greets": True}
    site = deploy("tests.services.apps", postgresql_url, rabbitmq_url, **settings)
    with Connection(rabbitmq_url) as connection:
        queue = Queue(site.endpoint, queue_arguments=QUORUM)(connection.default_channel)
        queue.declare()
        is_stored = send(site, rabbitmq_url)
        for _ in range(LIMIT):
            site.wait_until(queue.get).requeue()

    with site.engine.begin() as database:
        database.execute(sa.text("lock table celery_sagas_receipts in share mode"))
        worker = site.worker(pool="threads", wait=False)
        site.wait_until(lambda: site.sql(BLOCKED), "the worker to try to store it")
        worker.kill()
        # Or its statement would go through once the table is free.
        site.sql(f"select pg_terminate_backend(pid, 5000) from ({BLOCKED}) blocked")
    site.worker(pool="threads")

    assert site.wait_until(is_stored)
