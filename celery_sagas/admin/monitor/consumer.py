"""Take reports off the broker, a batch at a time, and let go of each only after its commit."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import kombu
import sqlalchemy as sa
from kombu.utils import json

from celery_sagas.admin.console.web import passwords
from celery_sagas.admin.monitor.ingestion import Delivery, ingest, park_refused
from celery_sagas.admin.monitor.redis_list import Item, RedisList
from celery_sagas.admin.monitor.reports import MAX_REPORT_BYTES
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.broker import compression, intake
from celery_sagas.broker.link import Link
from celery_sagas.broker.unreadable import PROBLEM_HEADER, SIZE_HEADER, raw_body, text_headers

# These bound how long the write lock is held, and how long a report waits for its batch to fill.
_BATCH = 100
_GATHER_SECONDS = 0.05
# Also the longest that stopping takes.
_IDLE_SECONDS = 0.2
_HEARTBEAT_SECONDS = 60
_COUNT_EVERY_SECONDS = 1.0
# On Redis a body is in base64, beside its headers.
_LONGEST_ITEM = MAX_REPORT_BYTES * 4 // 3 + intake.TAIL
_NOT_KOMBUS = "It is not in Kombu's format for Redis: a JSON object with a body and properties."


class ReportConsumer:
    def __init__(
        self, app: Any, store: MonitorStore, queue: str, wake_sender: Callable[[], None]
    ) -> None:
        self._store, self._queue, self._wake_sender = store, queue, wake_sender
        self._link = Link(app, reading=True)
        self._list: RedisList | None = None
        # Each delivery, with the message to acknowledge or the Redis item to remove.
        self._batch: list[tuple[Delivery, Any]] = []
        self._count_at = 0.0
        self.waiting = 0

    def turn(self) -> float:
        """Returns how long to pause. While the database is down, the batch stays in hand."""
        if not self._batch:
            self._receive()
        if not self._batch:
            return _IDLE_SECONDS if self._list else 0
        self._keep([delivery for delivery, _ in self._batch])
        # A page of a snapshot is followed by the request for the next.
        self._wake_sender()
        stored, self._batch = [source for _, source in self._batch], []
        # After a lost connection they will come again, and add nothing.
        if self._link.connection is not None:
            with self._link.using():
                self._release(stored)
        return 0

    def close(self) -> None:
        self._link.close()

    def _keep(self, deliveries: list[Delivery]) -> None:
        """A report that the database refuses is parked, so that it holds up no other."""
        try:
            with self._store.writing() as connection:
                ingest(connection, self._store.now(), deliveries)
        except (sa.exc.DataError, UnicodeError) as error:
            if len(deliveries) > 1:
                for delivery in deliveries:
                    self._keep([delivery])
                return
            with self._store.writing() as connection:
                park_refused(connection, self._store.now(), deliveries[0], passwords.cause(error))

    def _receive(self) -> None:
        subscribed = self._link.connection is not None
        with self._link.using(_HEARTBEAT_SECONDS):
            channel = self._link.connection.default_channel
            if not subscribed:
                self._subscribe(channel)
            if time.monotonic() >= self._count_at:
                self.waiting = self._link.depth(self._queue)
                self._count_at = time.monotonic() + _COUNT_EVERY_SECONDS
            if self._list:
                self._batch = [(_opened(item, channel), item) for item in self._list.oldest(_BATCH)]
            else:
                self._gather(self._link.connection)

    def _gather(self, connection: Any) -> None:
        connection.heartbeat_check()
        with suppress(TimeoutError):
            connection.drain_events(timeout=_IDLE_SECONDS)
            deadline = time.monotonic() + _GATHER_SECONDS
            while len(self._batch) < _BATCH and time.monotonic() < deadline:
                connection.drain_events(timeout=_GATHER_SECONDS)

    def _release(self, stored: list[Any]) -> None:
        if self._list:
            self._list.remove(stored)
        else:
            for message in stored:
                message.ack()

    def _subscribe(self, channel: Any) -> None:
        compression.limit_channel(channel, MAX_REPORT_BYTES)
        if self._link.driver == "redis":
            self._list = RedisList(channel, self._queue, _LONGEST_ITEM)
            return

        def take(message: Any, *_: object) -> None:
            self._batch.append((_delivery(message), message))

        queue = self._link.to_consume(self._queue)
        intake.screen_queue(channel, queue.name, MAX_REPORT_BYTES)
        kombu.Consumer(
            channel,
            [queue],
            auto_declare=False,
            on_message=take,
            on_decode_error=take,
            prefetch_count=2 * _BATCH,
        ).consume()


def _delivery(message: Any) -> Delivery:
    headers = text_headers(message)
    for _, error, _ in message.errors:
        headers[PROBLEM_HEADER] = f"It cannot be decompressed. {error}."
    return headers, raw_body(message)


def _opened(item: Item, channel: Any) -> Delivery:
    if item.size > len(item.start):
        return {SIZE_HEADER: str(item.size)}, item.start
    # Whatever the sender put there, and whatever Kombu makes of it, the item is kept.
    with suppress(Exception):
        frame = json.loads(item.start)
        if isinstance(frame["body"], str):
            # Kombu insists on a tag, which only its own consumer has a use for.
            frame["properties"].setdefault("delivery_tag", "")
            return _delivery(channel.Message(frame, channel=channel))
    return {PROBLEM_HEADER: _NOT_KOMBUS}, item.start
