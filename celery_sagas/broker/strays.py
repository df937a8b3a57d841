"""Keeping the messages on the endpoint's queue that Celery's consumer would drop or die of."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from kombu.exceptions import ContentDisallowed, DecodeError

from celery_sagas.api.limits import largest_kept
from celery_sagas.broker import compression, redis_frames, unreadable
from celery_sagas.broker.envelope import RECEIVE_TASK
from celery_sagas.broker.signatures import FAILED_TASK, SUCCEEDED_TASK
from celery_sagas.engine.pump import summary
from celery_sagas.engine.runtime import Runtime, logger

_STORING_TASKS = (RECEIVE_TASK, SUCCEEDED_TASK, FAILED_TASK)
# What Celery raises for a task with a header missing or a body of the wrong shape. It would
# end the worker, and the broker would give the message to the next one.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
# Short, since the worker's loop waits too.
_PAUSE_BEFORE_REQUEUE = 0.1


def guard(consumer: Any, runtime: Runtime) -> None:
    strays = _Strays(consumer, runtime)
    for hook, position, problem in (
        ("on_decode_error", 0, "It cannot be decoded."),
        ("on_invalid_task", 1, "It is not a valid task."),
        ("on_unknown_message", 1, "It is not a Celery task, so it holds no envelope."),
    ):
        setattr(consumer, hook, strays.keeping(getattr(consumer, hook), position, problem))
    consumer.on_unknown_task = strays.on_unknown_task
    consumer.create_task_handler = strays.create_task_handler
    add_task_queue = consumer.add_task_queue

    def add_unless_satellite(queue: str, *arguments: Any, **options: Any) -> None:
        if queue == runtime.settings.satellite_queue:
            logger.warning("%s is not a task queue, so no task consumer is added.", queue)
        else:
            add_task_queue(queue, *arguments, **options)

    consumer.add_task_queue = add_unless_satellite


class _Strays:
    def __init__(self, consumer: Any, runtime: Runtime) -> None:
        self._consumer = consumer
        self._runtime = runtime
        self._create_task_handler = consumer.create_task_handler
        self._on_unknown_task = consumer.on_unknown_task

    def keeping(
        self, original: Callable[..., Any], position: int, problem: str
    ) -> Callable[..., Any]:
        def hook(*arguments: Any) -> None:
            message = arguments[position]
            errors = [f" {summary(each)}" for each in arguments if isinstance(each, Exception)]
            if not self._is_ours(message.delivery_info):
                original(*arguments)
            elif self._keep(message, problem + "".join(errors)):
                message.ack()

        return hook

    def on_unknown_task(self, body: Any, message: Any, error: Exception) -> None:
        """The app's own tasks may share the queue, so Celery still reports it as usual."""
        problem = f"This worker has no task {error!s:.300}. An envelope's is {RECEIVE_TASK}."
        if not self._is_ours(message.delivery_info) or self._keep(message, problem):
            self._on_unknown_task(body, message, error)

    def create_task_handler(self, *arguments: Any, **options: Any) -> Callable[[Any], None]:
        """Called for each new connection, before its first message."""
        receive = self._create_task_handler(*arguments, **options)
        channel, settings = self._consumer.task_consumer.channel, self._runtime.settings
        compression.limit_channel(channel, largest_kept(settings.max_bytes), self._is_limited)
        redis_frames.guard(channel, settings.endpoint)

        def guarded(message: Any) -> None:
            if not self._is_ours(message.delivery_info):
                receive(message)
                return
            try:
                _check_arguments(message)
                receive(message)
            except (*_MALFORMED, ContentDisallowed, DecodeError) as error:
                if self._keep(message, f"It is not a valid task. {summary(error)}"):
                    message.ack()

        return guarded

    def _is_ours(self, delivery: Mapping[str, Any]) -> bool:
        return bool(delivery.get("routing_key") == self._runtime.settings.endpoint)

    def _is_limited(self, headers: Mapping[str, Any], delivery: Mapping[str, Any]) -> bool:
        """The app's own tasks, and methods that cannot stop at a limit, are left to Kombu."""
        return (
            self._is_ours(delivery)
            and str(headers.get("task", RECEIVE_TASK)).startswith("celery_sagas.")
            and str(headers["compression"]) in compression.DECOMPRESSORS
        )

    def _keep(self, message: Any, problem: str) -> bool:
        """Returns False if the message went back to the broker instead."""
        headers, body = unreadable.text_headers(message), unreadable.raw_body(message)
        message_id = headers.get("id") or message.properties.get("message_id")
        try:
            unreadable.keep(
                self._runtime, "Envelope", problem, body, headers, message_id, message.content_type
            )
        except Exception as error:
            logger.warning("An unreadable message goes back to the broker. %s", summary(error))
            time.sleep(_PAUSE_BEFORE_REQUEUE)
            message.requeue()
            return False
        return True


def _check_arguments(message: Any) -> None:
    """Celery would acknowledge a task that it could not even call."""
    if message.headers.get("task") not in _STORING_TASKS:
        return
    match message.payload:
        case [list() | tuple(), dict(), dict() | None] | {"args": list() | tuple()}:
            return
    raise ValueError("Its body must be [args, kwargs, options], as in [[envelope], {}, {}].")
