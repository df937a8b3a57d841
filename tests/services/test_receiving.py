"""A message from another endpoint that arrives while the database cannot take it."""

import sqlalchemy as sa
from kombu import Connection, Queue

from celery_sagas import Client
from tests.services.apps import Clock, Watch


def test_the_apps_time_limit_does_not_lose_it(deploy, postgresql_url, rabbitmq_url):
    site = deploy("tests.services.apps", postgresql_url, rabbitmq_url, role="shop")
    worker = site.worker(concurrency=1, settings={"task_time_limit": 2})

    with site.engine.begin() as connection, Client(rabbitmq_url) as client:
        connection.execute(sa.text("lock table celery_sagas_receipts"))
        client.send(Watch(name="a"), to=site.endpoint)
        worker.wait_for_log("exceeded for celery_sagas.receive")

    assert site.wait_until(lambda: site.sagas.state(Clock, "a")).started == 1


def test_each_return_to_a_quorum_queue_takes_longer(deploy, postgresql_url, rabbitmq_url):
    """With a limit of two returns, pauses of one second would lose it at the third try."""
    site = deploy("tests.services.apps", postgresql_url, rabbitmq_url, role="shop")
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2}
    with Connection(rabbitmq_url) as connection:
        Queue(site.endpoint, queue_arguments=arguments)(connection.default_channel).declare()
    site.sql("create sequence tries")
    site.sql(
        "alter table celery_sagas_receipts add constraint unwell"
        " check (nextval('tries') > 4) not valid"
    )
    site.worker(pool="threads", settings={"endpoint_arguments": arguments})

    with Client(rabbitmq_url) as client:
        client.send(Watch(name="a"), to=site.endpoint)

    assert site.wait_until(lambda: site.sagas.state(Clock, "a")).started == 1


def test_unreadable_input_is_held_and_not_returned(deploy, postgresql_url, rabbitmq_url):
    """With a limit of no returns, the first would lose it. Each try reads the sequence twice."""
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 0}
    site = deploy(
        "tests.services.apps",
        postgresql_url,
        rabbitmq_url,
        role="shop",
        endpoint_arguments=arguments,
    )
    site.sql("create sequence tries")
    site.sql(
        "alter table celery_sagas_receipts add constraint unwell"
        " check (nextval('tries') > 4) not valid"
    )
    site.worker(pool="threads")

    with Connection(rabbitmq_url) as connection:
        for body in "one", "two":
            connection.Producer().publish(body, routing_key=site.endpoint)

    site.wait_until(lambda: len(site.sagas.failed.list()) == 2)
    assert sorted(entry.body for entry in site.sagas.failed.list()) == [b"one", b"two"]
