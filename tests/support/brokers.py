"""Keeping tests apart on a shared broker."""

import os
from contextlib import contextmanager

from kombu import Connection

from tests.support.servers import unique_name

QUEUE_SUFFIXES = ("", ".SagaTimeouts", ".tasks", ".reports", ".errors", ".answers")


@contextmanager
def fresh_endpoint(broker_url):
    """A unique endpoint name. Its queues, those of QUEUE_SUFFIXES, are deleted afterwards."""
    name = unique_name()
    try:
        yield name
    finally:
        delete_queues(broker_url, name)


def isolated_settings(broker_url, name):
    """Celery settings under which an app shares no queue or key with another test's."""
    settings = {
        "broker_url": broker_url,
        "broker_connection_retry_on_startup": True,
        "task_default_queue": f"{name}.tasks",
        "worker_enable_remote_control": False,
        "sagas_endpoint": name,
        "sagas_report_queue": f"{name}.reports",
    }
    if broker_url.startswith("redis"):
        keys = ("unacked_key", "unacked_index_key", "unacked_mutex_key")
        settings["broker_transport_options"] = {key: f"{name}.{key}" for key in keys}
    elif os.environ.get("SAGAS_TEST_QUEUE_TYPE") == "quorum":
        settings["task_default_queue_type"] = settings["task_create_missing_queue_type"] = "quorum"
    return settings


def delete_queues(broker_url, name):
    with Connection(broker_url) as connection:
        if broker_url.startswith("redis"):
            client = connection.default_channel.client
            if keys := list(client.scan_iter(f"*{name}*", count=1000)):
                client.delete(*keys)
        elif broker_url.startswith("amqp"):
            for suffix in QUEUE_SUFFIXES:
                connection.default_channel.queue_delete(name + suffix)
                connection.default_channel.exchange_delete(name + suffix)
