"""Take reports off the broker, a batch at a time, and acknowledge each only after its commit."""

import time
from contextlib import suppress
from typing import Any

import kombu

from celery_sagas.admin.monitor.ingestion import ingest
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.broker import compression, intake
from celery_sagas.broker.link import Link, queue_named
from celery_sagas.broker.unreadable import raw_body, text_headers

# These bound how long the one writer's lock is held, and how long a report waits for company.
_BATCH = 100
_GATHER_SECONDS = 0.05
# Also the longest that stopping takes.
_IDLE_SECONDS = 0.5
_HEARTBEAT_SECONDS = 60
# The monitor does not know its endpoints' sagas_max_bytes.
_LARGEST_REPORT = 16 * 1024 * 1024


class ReportConsumer:
    def __init__(self, app: Any, store: MonitorStore, queue: str) -> None:
        self._app, self._store, self._queue = app, store, queue
        self._link = Link(app, reading=True)
        self._batch: list[Any] = []

    def turn(self) -> None:
        """While the database is down, the batch stays in hand and unacknowledged."""
        if not self._batch:
            self._receive()
        if not self._batch:
            return
        deliveries = [(text_headers(message), raw_body(message)) for message in self._batch]
        with self._store.writing() as connection:
            ingest(connection, self._store.now(), deliveries)
        stored, self._batch = self._batch, []
        # After a lost connection they will come again, and add nothing.
        if self._link.connection is not None:
            with self._link.using():
                for message in stored:
                    message.ack()

    def close(self) -> None:
        self._link.close()

    def _receive(self) -> None:
        subscribed = self._link.connection is not None
        with self._link.using(_HEARTBEAT_SECONDS):
            if not subscribed:
                self._subscribe()
            self._link.connection.heartbeat_check()
            self._gather(self._link.connection)

    def _gather(self, connection: Any) -> None:
        with suppress(TimeoutError):
            connection.drain_events(timeout=_IDLE_SECONDS)
            deadline = time.monotonic() + _GATHER_SECONDS
            while len(self._batch) < _BATCH and time.monotonic() < deadline:
                connection.drain_events(timeout=_GATHER_SECONDS)

    def _subscribe(self) -> None:
        self._link.declare(self._queue)
        channel = self._link.connection.default_channel
        compression.limit_channel(channel, _LARGEST_REPORT)
        intake.guard(channel, self._queue, _LARGEST_REPORT)
        kombu.Consumer(
            channel,
            [queue_named(self._app, self._queue)],
            auto_declare=False,
            on_message=lambda message: self._batch.append(message),
            on_decode_error=lambda message, error: self._batch.append(message),
            prefetch_count=2 * _BATCH,
        ).consume()
