"""The consumer of ``<endpoint>.SagaTimeouts``, on a thread and a connection of its own."""

from collections import deque
from contextlib import suppress
from typing import Any

import kombu

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.broker import compression, inbox, intake, snapshots, sqs, unreadable
from celery_sagas.broker.link import Link
from celery_sagas.broker.reports import reject_malformed
from celery_sagas.broker.requests import CONTENT_TYPE, parse_request, request_id
from celery_sagas.broker.threads import fork_gate
from celery_sagas.engine.recovery import summary
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.timeouts.requests import REQUEST_TYPE, request_row

# Also the longest that stopping the thread takes.
_WAIT_SECONDS = 0.5
_HEARTBEAT = 60
# Redis gives a dead consumer's messages back only after an hour, so it holds just one.
_PREFETCH = 1
# Then a request that cannot be stored, though the database is up, makes way for those behind it.
_MOST_TRIES = 5


class Satellite:
    def __init__(self, app: Any, runtime: Runtime, handle: inbox.Handle) -> None:
        self._runtime = runtime
        self._handle = handle
        self._link = Link(app, reading=True)
        self._consumer: Any = None
        self._received: deque[tuple[Any, Exception | None]] = deque()
        self._failures = 0
        self._page_bytes = snapshots.PAGE_BYTES

    def turn(self) -> float:
        """Take in what has arrived. While the database is down, a request stays in hand."""
        if not self._received:
            self._receive()
        while self._received:
            message, error = self._received[0]
            with fork_gate.working():
                self._accept(message, error)
            self._received.popleft()
            self._failures = 0
            if self._link.connection is not None:
                with self._link.using():
                    message.ack()
        return 0

    def close(self) -> None:
        self._link.close()
        self._runtime.database.release()

    def _receive(self) -> None:
        if self._link.connection is None:
            with fork_gate.working(), self._link.using(_HEARTBEAT):
                self._subscribe()
        with self._link.using():
            self._link.connection.heartbeat_check()
            with suppress(TimeoutError):
                self._link.connection.drain_events(timeout=_WAIT_SECONDS)

    def _subscribe(self) -> None:
        queue = self._link.to_consume(self._runtime.settings.satellite_queue)
        channel = self._link.connection.default_channel
        if self._link.driver == sqs.DRIVER:
            self._page_bytes = snapshots.SMALL_PAGE_BYTES
        compression.limit_channel(channel, self._runtime.settings.max_bytes)
        intake.screen_queue(channel, queue.name, self._runtime.settings.max_bytes)
        self._consumer = kombu.Consumer(
            channel,
            [queue],
            auto_declare=False,
            on_message=lambda message: self._received.append((message, None)),
            # Kombu decompresses before on_message if there is a "compression" header.
            on_decode_error=lambda message, error: self._received.append((message, error)),
            prefetch_count=_PREFETCH,
        )
        self._consumer.consume()

    def _accept(self, message: Any, error: Exception | None) -> None:
        runtime = self._runtime
        headers, body = unreadable.text_headers(message), unreadable.raw_body(message)
        broker_id = message.properties.get("message_id")

        def park(problem: str) -> None:
            message_id = request_id(headers, broker_id)
            content_type = headers.get(CONTENT_TYPE, "")[:200] or message.content_type
            unreadable.park(runtime, REQUEST_TYPE, problem, body, headers, message_id, content_type)
            reject_malformed(runtime, headers, len(body))

        try:
            if unreadable.PROBLEM_HEADER in headers:
                raise InvalidArgument(headers[unreadable.PROBLEM_HEADER])
            if error is not None:
                raise InvalidArgument(f"The request cannot be decompressed. {error}.")
            if snapshots.is_request(headers):
                return snapshots.answer(runtime, body, self._page_bytes)
            request = parse_request(headers, body, broker_id, runtime.settings.max_bytes)
            inbox.accept_request(runtime, self._handle, request_row(*request, headers))
        except InvalidArgument as problem:
            park(str(problem))
        except Exception as problem:
            if fault_of(problem) is not None:
                raise
            self._failures += 1
            if self._failures < _MOST_TRIES:
                raise
            park(f"The request could not be stored in {_MOST_TRIES} tries. {summary(problem)}")
