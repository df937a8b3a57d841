"""One broker connection of our own, on which nothing waits for long."""

import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

import amqp
import kombu

from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.broker import patches, sqs
from celery_sagas.store.faults import fault_of

TIMEOUT = 3.0
_PAUSE_AFTER_FAILURE = 0.5
_NO_ROUTE = 312
_LONGEST_AMQP_ID = 255
_OPTIONS: dict[str, dict[str, Any]] = {
    "amqp": {"max_retries": 0, "read_timeout": TIMEOUT, "write_timeout": TIMEOUT},
    "redis": {"max_retries": 0, "socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT},
}


def queue_named(app: Any, name: str, *, consumed: bool = False) -> Any:
    """The app's definition of a queue, without adding a queue that its worker would consume.

    ``consumed`` says that this app's workers are the queue's consumers.
    """
    queues = app.amqp.queues
    if name in queues:
        return queues[name]
    queue = queues.new_missing(name)
    if consumed and queues.max_priority is not None:
        # Celery adds this in the worker, which RabbitMQ refuses if the queue was made without it.
        arguments = queue.queue_arguments or {}
        queue.queue_arguments = {"x-max-priority": queues.max_priority, **arguments}
    return queue


def _needs_a_queue(options: dict[str, Any]) -> bool:
    """Nobody need be listening to a monitoring event, or to a broadcast, which declares nothing."""
    is_task = "task" in (options.get("headers") or {})
    return options.get("exchange") == "" or bool(is_task and options.get("declare"))


def unsampled_trace() -> str:
    """A W3C trace context whose last field says that it is not being recorded."""
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-00"


class _Producer(kombu.Producer):  # type: ignore[misc]
    """Holds every publish, Celery's own included, to our time limits."""

    mandatory = False

    def publish(self, body: Any, **options: Any) -> Any:
        options.update(retry=False, timeout=TIMEOUT, confirm_timeout=TIMEOUT)
        # Without this, RabbitMQ confirms a message that no queue took.
        options["mandatory"] = self.mandatory and _needs_a_queue(options)
        for name in ("message_id", "correlation_id"):
            given = str(options.get(name)).encode("utf-8", "surrogatepass")
            if len(given) > _LONGEST_AMQP_ID:
                options[name] = hashlib.sha256(given).hexdigest()
        return super().publish(body, **options)


class Link:
    """A broker connection that reopens after an error or a fork. It is not thread-safe."""

    def __init__(self, app: Any, *, confirmed: bool = False, reading: bool = False) -> None:
        self._app = app
        self._confirmed = confirmed
        self._make = app.connection_for_read if reading else app.connection_for_write
        self._pid = os.getpid()
        self._retry_at = 0.0
        self._declared: set[str] = set()
        # A parent's connection. Collecting it would shut down the socket that the parent uses.
        self._inherited: list[Any] = []
        self.connection: Any = None
        self.producer: Any = None

    @property
    def driver(self) -> str:
        return str(self.connection.transport.driver_type)

    def open(self, heartbeat: float | None = None) -> None:
        if self._pid != os.getpid():
            self._inherited.append((self.connection, self.producer))
            self._pid, self.connection, self.producer = os.getpid(), None, None
        if self.connection is not None:
            return
        if time.monotonic() < self._retry_at:
            raise BrokerUnavailable("The broker could not be reached a moment ago.")
        driver = self._driver_type()
        is_sqs = driver == sqs.DRIVER
        options = sqs.options(self._app, TIMEOUT) if is_sqs else dict(_OPTIONS.get(driver, {}))
        if self._confirmed and "read_timeout" in options:
            options["confirm_publish"] = True
        self.connection = self._make(
            transport_options=options, connect_timeout=TIMEOUT, heartbeat=heartbeat
        )
        self._declared.clear()
        try:
            retries = max(len(self.connection.alt or ()) - 1, 0)
            self.connection.ensure_connection(max_retries=retries, interval_start=0, interval_max=0)
            self.producer = _Producer(self.connection.default_channel, auto_declare=False)
            if is_sqs:
                patches.keep_off_event_loop(self.connection.default_channel)
        except Exception as error:
            self.drop()
            self._retry_at = time.monotonic() + _PAUSE_AFTER_FAILURE
            raise BrokerUnavailable(f"The broker cannot be reached: {error}") from error
        self.producer.mandatory = self._confirmed

    @contextmanager
    def using(self, heartbeat: float | None = None) -> Iterator[None]:
        """Raises ``BrokerUnavailable`` for an outage, and other errors as they are."""
        self.open(heartbeat)
        try:
            yield
        except Exception as error:
            outage = self._is_outage(error)
            self.drop()
            if outage:
                raise BrokerUnavailable(f"The broker did not answer: {error!r}") from error
            if refusal := sqs.explained(error):
                raise refusal from error
            raise

    def retrying(self, work: Callable[[], None]) -> None:
        """Do the work again on a new connection if it fails on one that has lain idle."""
        if self.connection is not None:
            with suppress(Exception), self.using():
                return work()
        with self.using():
            return work()

    def declare(self, name: str, *, consumed: bool = False, bound: bool = True) -> None:
        """Declare a queue, once for each connection. A ``bound`` queue also gets its exchange."""
        if name in self._declared:
            return
        if self.driver == sqs.DRIVER:
            sqs.check_name(self.connection, name)
        # An existing queue is left alone: its owner may have given it other arguments.
        if self.driver != "amqp" or not self._exists(name):
            queue = queue_named(self._app, name, consumed=consumed)(self.connection.default_channel)
            (queue.declare if bound else queue.queue_declare)()
        self._declared.add(name)

    def to_consume(self, name: str) -> Any:
        """Declare a queue, and return what a consumer is to be given for it."""
        self.declare(name)
        if self.driver == sqs.DRIVER:
            # Outside its event loop, Kombu finds a predefined queue only by its name in SQS.
            return kombu.Queue(self.connection.default_channel.entity_name(name))
        return queue_named(self._app, name)

    def depth(self, name: str) -> int:
        """How many messages the queue holds, or 0 where the broker cannot say cheaply."""
        if self.driver not in ("amqp", "redis", "sql"):
            return 0
        channel = self.connection.default_channel
        return int(channel.queue_declare(name, passive=self.driver == "amqp").message_count)

    def count(self, name: str) -> int:
        """Return how many messages wait in a queue that may not exist, at whatever cost."""
        with self.using():
            if self.driver != "amqp":
                return int(self.connection.default_channel.queue_declare(name).message_count)
            return self.depth(name) if self._exists(name) else 0

    def send(self, queue: str, body: Any, **options: Any) -> None:
        self.declare(queue)
        self.producer.publish(body, exchange="", routing_key=queue, **options)

    def send_task(
        self,
        queue: str,
        name: str,
        task_id: str,
        args: tuple[Any, ...],
        eta: datetime | None = None,
        traceparent: str | None = None,
        callbacks: list[dict[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        """Publish one of our own tasks, past the app's routes and result backend."""
        headers, properties, body, _ = self._app.amqp.as_task_v2(
            task_id,
            name,
            args,
            {},
            eta=eta,
            callbacks=callbacks,
            ignore_result=True,
            argsrepr="(...)",
        )
        # A tracer that follows Celery's tasks would otherwise begin a trace for each.
        headers["traceparent"] = traceparent or unsampled_trace()
        # Level with the app's tasks: at any other priority, a backlog of one starves the other.
        if (priority := self._app.conf.task_default_priority) is not None:
            options["priority"] = priority
        # The exchange is left to the endpoint's workers, who may want another type than we would.
        self.declare(queue, bound=False)
        self.send(queue, body, headers=headers, **properties, **options)

    def drop(self) -> None:
        """Let go of the connection without waiting for the broker."""
        connection, self.connection, self.producer = self.connection, None, None
        if connection is not None and self._pid == os.getpid():
            with suppress(Exception):
                connection.collect(socket_timeout=0.1)

    def close(self) -> None:
        if self.connection is not None and self._pid == os.getpid():
            with suppress(Exception):
                self.connection.release()
            self.drop()

    def _driver_type(self) -> str:
        try:
            return str(self._make().transport.driver_type)
        except (ValueError, KeyError):
            # The parser's own error quotes a part of the URL, which may be the password.
            raise BrokerUnavailable(
                "The broker's URL cannot be read. Check its scheme and port, and percent-encode "
                'any "/", "#", "?" or "@" in its password.'
            ) from None

    def _exists(self, name: str) -> bool:
        channel = self.connection.channel()
        try:
            channel.queue_declare(name, passive=True)
        except amqp.NotFound:
            return False
        finally:
            channel.close()
        return True

    def _is_outage(self, error: BaseException) -> bool:
        # The broker answered, and refused this message: too large, or bound for no queue.
        refusals = (amqp.exceptions.IrrecoverableChannelError, amqp.exceptions.FrameError)
        if isinstance(error, refusals) or getattr(error, "reply_code", None) == _NO_ROUTE:
            return False
        # Kombu counts these among Redis's outages: a bad option's name, a key that is no list.
        if isinstance(error.__cause__ or error, KeyError) or "WRONGTYPE" in str(error):
            return False
        known = (OSError, kombu.exceptions.OperationalError, amqp.exceptions.MessageNacked)
        known += (*self.connection.connection_errors, *self.connection.channel_errors)  # type: ignore[assignment]
        # A result backend on Redis is contacted at each publish, and wraps its errors.
        return bool(fault_of(error) or sqs.is_outage(error)) or any(
            isinstance(each, known) or type(each).__module__ == "redis.exceptions"
            for each in (error, error.__cause__)
        )
