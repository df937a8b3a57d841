"""Keeping a message from the delivery limit of RabbitMQ's quorum queues.

RabbitMQ 4 drops a message after 20 returns, and we return one for as long as the database is down.
The limit cannot be changed on a queue that exists. But a copy starts its own count.
"""

from contextlib import closing
from typing import Any

import amqp

from celery_sagas.broker import patches
from celery_sagas.broker.link import TIMEOUT, Link
from celery_sagas.engine.recovery import logger, summary

COUNT_HEADER = "x-delivery-count"
# Half the default limit, which leaves room for a copy that fails and for workers that restart.
_MOST_RETURNS = 10


def is_near_limit(message: Any) -> bool:
    returns = message.headers.get(COUNT_HEADER)
    return isinstance(returns, int) and returns >= _MOST_RETURNS


def republish(consumer: Any, message: Any) -> bool:
    """Put a copy on the message's queue, and acknowledge the message once the copy is confirmed.

    Returns False if there is no copy, so that the message is still to be handled.
    """
    if (queue := _queue_of(consumer, message)) is None:
        return False
    try:
        with closing(Link(consumer.app, confirmed=True, reading=True)) as link, link.using():
            link.connection.default_channel.basic_publish(
                _copy(message),
                exchange="",
                routing_key=queue,
                mandatory=True,
                timeout=TIMEOUT,
                confirm_timeout=TIMEOUT,
            )
    except Exception as error:
        text = "A message on %s nears the queue's delivery limit, and cannot be published again. %s"
        logger.warning(text, queue, summary(error))
        return False
    message.ack()
    return True


def _queue_of(consumer: Any, message: Any) -> str | None:
    """None on other brokers than RabbitMQ, whose deliveries have no consumer tag."""
    tag = message.delivery_info.get("consumer_tag")
    names = (queue.name for queue in consumer.task_consumer.queues)
    return next(
        (name for name in names if tag and patches.consumer_tag(consumer, name) == tag), None
    )


def _copy(message: Any) -> Any:
    # Kombu has decompressed the body, unless that failed.
    outdated = {COUNT_HEADER} if message.errors else {COUNT_HEADER, "compression"}
    headers = {name: value for name, value in message.headers.items() if name not in outdated}
    # RabbitMQ refuses a user_id other than that of the connection.
    properties = {name: value for name, value in message.properties.items() if name != "user_id"}
    return amqp.Message(message.body, **properties | {"application_headers": headers})
