"""On RabbitMQ, a sender and a worker that would each declare the endpoint's queue differently."""

import amqp
import pytest
from celery import Celery
from kombu import Connection

from celery_sagas import Client
from tests.services.apps import Clock, Watch

QUORUM = {"x-queue-type": "quorum"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({}, QUORUM), (QUORUM, {}), ({}, {"x-max-priority": 5})],
    ids=["classic for quorum", "quorum for classic", "no priorities"],
)
def test_a_worker_serves_the_queue_that_a_sender_made(
    deploy, sqlite_url, rabbitmq_url, theirs, ours
):
    site = deploy("tests.services.apps", sqlite_url, rabbitmq_url, role="shop")
    sender = Celery(broker=rabbitmq_url, set_as_current=False)
    sender.amqp.queues.add(site.endpoint, queue_arguments=theirs, exchange_type="fanout")
    with Client(sender) as client:
        client.send(Watch(name="a"), to=site.endpoint)

    classic = {"task_create_missing_queue_type": "classic", "task_default_queue_type": "classic"}
    worker = site.worker(pool="solo", settings={"endpoint_arguments": ours, **classic})

    site.wait_until(lambda: getattr(site.sagas.state(Clock, "a"), "fired_on", None))
    assert f"The queue {site.endpoint} exists with the arguments {theirs}" in worker.logs()


def test_a_worker_that_comes_first_makes_its_own_kind_of_queue(deploy, sqlite_url, rabbitmq_url):
    site = deploy("tests.services.apps", sqlite_url, rabbitmq_url, role="shop")
    worker = site.worker(pool="solo", settings={"endpoint_arguments": QUORUM})
    with Client(rabbitmq_url) as client:
        client.send(Watch(name="a"), to=site.endpoint)

    site.wait_until(lambda: site.sagas.state(Clock, "a"))
    assert "exists with" not in worker.logs()
    with Connection(rabbitmq_url) as connection, pytest.raises(amqp.PreconditionFailed):
        arguments = {"x-queue-type": "classic"}
        connection.channel().queue_declare(
            site.endpoint, False, True, False, False, False, arguments
        )
