"""What only RabbitMQ 4 does."""

from kombu import Connection

from celery_sagas import Client
from chaos.servers import PostgreSQL
from tests.services.apps import Clock, Watch
from tests.support.site import deployed


def test_the_server_is_version_4(rabbitmq_url):
    with Connection(rabbitmq_url) as connection:
        assert connection.connection.server_properties["version"].startswith("4.")


def test_a_database_outage_does_not_use_up_the_delivery_limit(rabbitmq_url):
    settings = {"role": "shop", "endpoint_arguments": {"x-queue-type": "quorum"}}
    with (
        PostgreSQL() as database,
        deployed("tests.services.apps", database.url(), rabbitmq_url, **settings) as site,
    ):
        worker = site.worker()
        database.kill()
        with Client(rabbitmq_url) as client, Connection(rabbitmq_url) as connection:
            client.send(Watch(name="a"), to=site.endpoint)
            for number in range(3):
                connection.Producer().publish(f"junk {number}", routing_key=site.endpoint)
        # Three returns of the envelope take seven seconds, in which the junk could have had 20.
        site.wait_until(lambda: worker.logs().count("unstored") >= 3, progress=worker.logs)
        database.start()
        site.sagas.close()

        site.wait_until(lambda: len(site.sagas.failed.list()) == 3, "the junk to be kept")
        site.wait_until(lambda: site.sagas.state(Clock, "a"))
