"""Keeping the messages on the endpoint's queue that Celery's consumer would drop or die of."""

import json
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kombu.exceptions import ContentDisallowed, DecodeError

from celery_sagas.api.codec import JSON
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import MAX_DEPTH, largest_kept
from celery_sagas.broker import compression, intake, patches, queues, returns, unreadable
from celery_sagas.broker.envelope import RECEIVE_TASK, RECEIVED_TASK
from celery_sagas.broker.patches import Fields
from celery_sagas.broker.signatures import FAILED_TASK, SUCCEEDED_TASK
from celery_sagas.broker.waker import WAKE_TASK
from celery_sagas.broker.workflow_signatures import is_workflow
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.runtime import Runtime

_STORING_TASKS = (RECEIVE_TASK, RECEIVED_TASK, SUCCEEDED_TASK, FAILED_TASK)
_OUR_TASKS = (WAKE_TASK, *_STORING_TASKS)
# What Celery raises for a task with a header missing or a body of the wrong shape. It would
# end the worker, and the broker would give the message to the next one.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
# Celery pickles a task's arguments for its pool, which fails at about 490 levels.
_DEEPEST = MAX_DEPTH + 100
# A pool's timers overflow on much more.
_LONGEST_TIME_LIMIT = 2**31
_PAUSE = 1.0
# Well within RabbitMQ's consumer_timeout, past which the worker would exit.
_LONGEST_HOLD = 300.0
_ADDRESS = b'"address":'

Proceed = Callable[[], None]


class TooDeep(ValueError):
    """A task's body is nested too deeply to be handed to a pool."""


def screen_consumer(
    consumer: Any,
    runtime: Runtime,
    wake: Callable[[], None],
    refuse_result: Callable[[object, str], None],
) -> None:
    """Put in the failed list the endpoint's messages that the consumer cannot run.

    ``refuse_result(address, problem)`` fails a call whose result is too large or deep to read.
    """
    patches.screen_tasks(consumer, _Strays(consumer, runtime, wake, refuse_result))
    queues.accept_as_found(consumer, runtime.settings.endpoint)
    satellite = runtime.settings.satellite_queue
    patches.withhold_queue(
        consumer,
        satellite,
        lambda: logger.warning("%s is not a task queue, so no task consumer is added.", satellite),
    )


class _Strays:
    def __init__(
        self,
        consumer: Any,
        runtime: Runtime,
        wake: Callable[[], None],
        refuse_result: Callable[[object, str], None],
    ) -> None:
        self._consumer = consumer
        self._runtime = runtime
        self._wake = wake
        self._refuse_result = refuse_result
        self._unparked = _Unparked(consumer)

    def connected(self, channel: Any) -> None:
        self._unparked.forget()
        self._unparked = _Unparked(self._consumer)
        endpoint, max_bytes = self._runtime.settings.endpoint, self._runtime.settings.max_bytes
        compression.limit_channel(channel, largest_kept(max_bytes), self._is_limited)
        intake.screen_queue(channel, endpoint, max_bytes, self._is_ours, self._is_the_apps)

    def received(self, message: Any, proceed: Proceed) -> None:
        is_at_risk = returns.is_near_limit(message) and self._waits_for_database(message)
        if is_at_risk and returns.republish(self._consumer, message):
            return
        if not self._is_ours(message.delivery_info):
            proceed()
            return
        if problem := message.headers.get(unreadable.PROBLEM_HEADER):
            self._settle(message, str(problem), too_much=True)
            return
        task = _task_name(message)
        if task == WAKE_TASK and not _is_accepted(message):
            # Its sender has another task_serializer. Ours says the same, and can be read.
            self._wake()
            message.ack()
        else:
            try:
                if task in _OUR_TASKS:
                    _check_task(message)
                if task in _STORING_TASKS:
                    patches.skip_deduplication(message)
                proceed()
            except (*_MALFORMED, ContentDisallowed, DecodeError) as error:
                problem = f"It is not a valid task. {summary(error)}"
                self._settle(message, problem, too_much=isinstance(error, TooDeep))

    def undecodable(self, message: Any, proceed: Proceed, error: Exception) -> None:
        self._park_if_ours(message, proceed, f"It cannot be decoded. {summary(error)}")

    def not_a_task(self, message: Any, proceed: Proceed) -> None:
        self._park_if_ours(message, proceed, "It is not a Celery task, so it holds no envelope.")

    def invalid_task(self, message: Any, proceed: Proceed, error: Exception) -> None:
        self._park_if_ours(message, proceed, f"It is not a valid task. {summary(error)}")

    def unknown_task(self, message: Any, proceed: Proceed, error: Exception) -> None:
        """The app's own tasks may share the queue, so Celery still reports it as usual."""
        problem = f"This worker has no task {error!s:.300}. An envelope's is {RECEIVE_TASK}."
        if self._is_ours(message.delivery_info):
            self._settle(message, problem, then=proceed)
        else:
            proceed()

    def _is_ours(self, delivery: Fields) -> bool:
        endpoint = self._runtime.settings.endpoint
        tag = delivery.get("consumer_tag")
        return bool(
            delivery.get("routing_key") == endpoint
            or (tag and tag == patches.consumer_tag(self._consumer, endpoint))
        )

    def _is_the_apps(self, headers: Fields) -> bool:
        task = headers.get("task")
        return isinstance(task, str) and task not in _OUR_TASKS and task in self._consumer.app.tasks

    def _waits_for_database(self, message: Any) -> bool:
        """Whether we return it while the database is down. The app's tasks keep their limit."""
        name = _task_name(message)
        if isinstance(name, str) and name not in _OUR_TASKS and name in self._consumer.app.tasks:
            return is_workflow(self._consumer.app.tasks[name])
        return self._is_ours(message.delivery_info)

    def _is_limited(self, headers: Fields, delivery: Fields) -> bool:
        """The app's own tasks, and methods that it has registered itself, are left to Kombu."""
        return (
            self._is_ours(delivery)
            and not self._is_the_apps(headers)
            and str(headers["compression"]) in compression.DECOMPRESSORS
        )

    def _park_if_ours(self, message: Any, proceed: Proceed, problem: str) -> None:
        if self._is_ours(message.delivery_info):
            self._settle(message, problem)
        else:
            proceed()

    def _settle(
        self, message: Any, problem: str, *, too_much: bool = False, then: Proceed | None = None
    ) -> None:
        def park() -> None:
            headers, body = unreadable.text_headers(message), unreadable.raw_body(message)
            message_id = headers.get("id") or message.properties.get("message_id")
            if too_much and headers.get("task") == SUCCEEDED_TASK and _is_accepted(message):
                with suppress(InvalidArgument):
                    self._refuse_result(_address_in(body), problem)
                    return
            unreadable.park(
                self._runtime, "Envelope", problem, body, headers, message_id, message.content_type
            )

        self._unparked.add(message, park, then or message.ack)


class _Unparked:
    """One connection's messages that wait for the database, unacknowledged.

    Returning them at once would have the broker deliver them again without a pause.
    """

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._waiting: deque[tuple[Any, Proceed, Proceed, float]] = deque()

    def add(self, message: Any, park: Proceed, then: Proceed) -> None:
        self._waiting.append((message, park, then, time.monotonic() + _LONGEST_HOLD))
        if len(self._waiting) == 1 and (error := self._try()):
            logger.warning("An unreadable message waits for the database. %s", summary(error))

    def forget(self) -> None:
        """Their connection has ended, so the broker has them again."""
        self._waiting.clear()

    def _try(self) -> Exception | None:
        while self._waiting:
            _, park, then, _ = self._waiting[0]
            try:
                park()
            except Exception as error:
                while self._waiting and self._waiting[0][3] < time.monotonic():
                    self._answer(self._waiting.popleft()[0].requeue)
                if self._waiting:
                    # The timer may have a thread of its own, and the connection is the loop's.
                    self._consumer.timer.call_after(_PAUSE, self._consumer.call_soon, (self._try,))
                return error
            self._waiting.popleft()
            self._answer(then)
        return None

    def _answer(self, answer: Proceed) -> None:
        # The worker's loop notices a lost connection by itself, and the message comes again.
        with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
            answer()


def _is_accepted(message: Any) -> bool:
    return message.accept is None or str(message.content_type or JSON) in message.accept


def _task_name(message: Any) -> object:
    """With ``task_protocol = 1`` it is in the body. Celery reports a body that cannot be read."""
    if "task" in message.headers:
        return message.headers["task"]
    with suppress(Exception):
        return message.payload["task"]
    return None


def _check_task(message: Any) -> None:
    """Celery would acknowledge a task that it could not call, or die once a pool slot is free."""
    fields = message.headers if "task" in message.headers else message.payload
    match fields.get("timelimit") or (None, None):
        case [hard, soft] if _is_time_limit(hard) and _is_time_limit(soft):
            pass
        case _:
            raise ValueError("Its timelimit header must be two numbers of seconds, or nulls.")
    if intake.is_deeper(message.payload, _DEEPEST):
        raise TooDeep(f"It is nested more than {MAX_DEPTH} levels deep.")
    match message.payload:
        case [list() | tuple(), dict(), dict() | None] | {"args": list() | tuple()}:
            return
    raise ValueError("Its body must be [args, kwargs, options], as in [[envelope], {}, {}].")


def _is_time_limit(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and 0 <= value < _LONGEST_TIME_LIMIT)


def _address_in(body: bytes) -> object:
    """A callback's keyword arguments follow its result, so they can be read without it."""
    text = body[-intake.TAIL :].rpartition(_ADDRESS)[2].decode("utf-8", "replace")
    try:
        return json.JSONDecoder().raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError):
        return None
