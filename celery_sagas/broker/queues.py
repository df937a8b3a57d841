"""Serving a RabbitMQ queue that a sender declared first, and not as the worker would have."""

from contextlib import suppress
from typing import Any

import amqp

from celery_sagas.broker import patches
from celery_sagas.engine.recovery import logger

# What a sender that knows nothing of the endpoint's settings may have declared.
_OF_SENDERS: tuple[dict[str, str], ...] = (
    {"x-queue-type": "quorum"},
    {},
    {"x-queue-type": "classic"},
)


def accept_as_found(consumer: Any, name: str) -> None:
    """Have the worker declare the queue with the arguments that it already has on RabbitMQ.

    RabbitMQ refuses a declaration that differs from the queue, and Celery then exits.
    """
    queue = consumer.app.amqp.queues.consume_from.get(name)
    if queue is None or queue.no_declare:
        return
    wanted = queue.queue_arguments

    def adjust(connection: Any) -> None:
        if connection.transport.driver_type != "amqp":
            return
        with connection.channel() as channel:
            for arguments in (wanted, *_OF_SENDERS):
                queue.queue_arguments = arguments
                with suppress(amqp.PreconditionFailed):
                    queue(channel).queue_declare()
                    break
            else:
                queue.queue_arguments = wanted
        if queue.queue_arguments is not wanted:
            logger.warning(
                "The queue %s exists with the arguments %s, and is used as it is, though this "
                "worker's settings ask for %s. To change it, stop its workers, delete it once it "
                "is empty, and start a worker before anything sends to it.",
                *(name, queue.queue_arguments, wanted or {}),
            )

    patches.after_each_connect(consumer, adjust)
