"""Keeping the messages on our queues that Celery's consumer would throw away."""

from collections.abc import Callable
from typing import Any

from celery_sagas.engine.pump import summary
from celery_sagas.engine.runtime import Runtime, logger
from celery_sagas.transport import unreadable


def guard(consumer: Any, runtime: Runtime) -> None:
    def keeping(original: Callable[..., Any], position: int, problem: str) -> Callable[..., Any]:
        def hook(*arguments: Any) -> Any:
            message = arguments[position]
            if message.delivery_info.get("routing_key") != runtime.settings.endpoint:
                return original(*arguments)
            errors = [f" {each!r}" for each in arguments if isinstance(each, BaseException)]
            return _keep(runtime, message, problem + "".join(errors))

        return hook

    consumer.on_decode_error = keeping(consumer.on_decode_error, 0, "It cannot be decoded.")
    consumer.on_invalid_task = keeping(consumer.on_invalid_task, 1, "It is not a valid task.")
    consumer.on_unknown_message = keeping(
        consumer.on_unknown_message, 1, "It is not a Celery task, so it holds no envelope."
    )
    add_task_queue = consumer.add_task_queue

    def add_unless_satellite(queue: str, *arguments: Any, **options: Any) -> None:
        if queue == runtime.settings.satellite_queue:
            logger.warning("%s is not a task queue, so no task consumer is added.", queue)
        else:
            add_task_queue(queue, *arguments, **options)

    consumer.add_task_queue = add_unless_satellite


def _keep(runtime: Runtime, message: Any, problem: str) -> None:
    headers, body = unreadable.text_headers(message), unreadable.raw_body(message)
    message_id = headers.get("id") or message.properties.get("message_id")
    try:
        unreadable.keep(
            runtime, "Envelope", problem, body, headers, message_id, message.content_type
        )
    except Exception as error:
        logger.warning("An unreadable message goes back to the broker. %s", summary(error))
        message.requeue()
    else:
        message.ack()
