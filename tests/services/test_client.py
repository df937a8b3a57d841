import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery
from kombu import Connection, Queue

from celery_sagas import BrokerUnavailable, Client, ConfigurationError, InvalidArgument
from tests.services.apps import Note


def envelopes(url, endpoint):
    with Connection(url) as connection:
        queue = Queue(endpoint)(connection.default_channel)
        return [each.payload[0][0] for each in iter(lambda: queue.get(no_ack=True), None)]


def test_messages_wait_for_an_endpoint_that_has_never_run(broker_url, new_endpoint):
    endpoint = new_endpoint(broker_url)
    with Client(broker_url, routes={"Note": endpoint}) as client, ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(client.send, [Note(text=str(n)) for n in range(20)]))

    assert sorted(each["id"] for each in envelopes(broker_url, endpoint)) == sorted(ids)


def test_an_apps_routes_are_used(any_broker_url, new_endpoint):
    endpoint, app = new_endpoint(any_broker_url), Celery(set_as_current=False)
    with Client(app) as client:
        app.conf.update(broker_url=any_broker_url, sagas_routes={"Note": [endpoint]})
        message_id = client.send(Note(text="hello"))

    assert [each["id"] for each in envelopes(any_broker_url, endpoint)] == [message_id]


def test_the_given_url_outranks_the_environments(any_broker_url, new_endpoint, monkeypatch):
    endpoint = new_endpoint(any_broker_url)
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    with Client(any_broker_url) as client:
        client.send(Note(text="hello"), to=endpoint)
    assert len(envelopes(any_broker_url, endpoint)) == 1


def test_a_message_that_the_broker_does_not_take_raises(rabbitmq_url, new_endpoint):
    endpoint, full = new_endpoint(rabbitmq_url), {"x-max-length": 0, "x-overflow": "reject-publish"}
    with Connection(rabbitmq_url) as connection:
        Queue(endpoint, queue_arguments=full)(connection.default_channel).declare()

    with Client(rabbitmq_url) as client, pytest.raises(BrokerUnavailable, match="Nacked"):
        client.send(Note(text="hello"), to=endpoint)


def test_a_connection_that_died_while_idle_is_replaced(rabbitmq_url, new_endpoint):
    endpoint = new_endpoint(rabbitmq_url)
    with Client(rabbitmq_url) as client:
        client.send(Note(text="one"), to=endpoint)
        client._publisher._link.connection.connection.sock.shutdown(socket.SHUT_RDWR)
        client.send(Note(text="two"), to=endpoint)
    assert len(envelopes(rabbitmq_url, endpoint)) == 2


def test_a_queue_that_was_deleted_is_declared_again(rabbitmq_url, new_endpoint):
    endpoint = new_endpoint(rabbitmq_url)
    with Client(rabbitmq_url) as client, Connection(rabbitmq_url) as connection:
        client.send(Note(text="one"), to=endpoint)
        connection.default_channel.queue_delete(endpoint)
        client.send(Note(text="two"), to=endpoint)
    assert len(envelopes(rabbitmq_url, endpoint)) == 1


@pytest.mark.parametrize("routes", [None, {"Note": ["a", "b"]}])
def test_send_needs_exactly_one_destination(routes):
    with pytest.raises(InvalidArgument, match="needs one destination"):
        Client("memory://", routes=routes).send(Note(text="hello"))


def test_a_missing_url_is_refused():
    with pytest.raises(ConfigurationError, match="broker URL"):
        Client(None)
