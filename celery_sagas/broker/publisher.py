"""The engine's publisher, on the Celery app's broker."""

import os
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from kombu.entity import PERSISTENT_DELIVERY_MODE

from celery_sagas.api.addresses import ReportTo
from celery_sagas.broker import envelope, following, patches, signatures
from celery_sagas.broker.bell import BellListener, Hear
from celery_sagas.broker.link import Link
from celery_sagas.broker.waker import Waker
from celery_sagas.engine.rows import OutboxRow


class BrokerPublisher:
    def __init__(self, app: Any, queue: str) -> None:
        self._app = app
        self._waker = Waker(app, queue)
        self._link = Link(app, confirmed=True)
        self._bell = BellListener(app, queue)
        self._locks: dict[int, threading.RLock] = {}

    def wake(self, outbox: bool = False) -> None:
        self._waker.wake(outbox)

    def wake_at(self, deadline: float) -> None:
        self._waker.wake_at(deadline)

    def ring(self, hashes: Collection[int]) -> None:
        self._waker.ring(hashes)

    def listen(self, hear: Hear) -> bool:
        return self._bell.listen(hear)

    def connect(self) -> None:
        with self._lock():
            self._link.open()

    def publish(self, row: OutboxRow) -> None:
        link, queue = self._link, str(row.destination)
        with self._lock(), link.using():
            if row.kind == "task":
                with patches.lend_producer(self._app, link.producer):
                    signatures.publish(self._app, row.body)
            elif row.kind == "envelope":
                link.send_task(
                    queue,
                    envelope.RECEIVE_TASK,
                    row.message_id,
                    (envelope.wrap(row),),
                    traceparent=row.headers.get("traceparent"),
                    callbacks=[self._receipt(row.meta.report_to)] if row.meta.report_to else None,
                    serializer="json",
                    delivery_mode=PERSISTENT_DELIVERY_MODE,
                )
            else:
                link.send(
                    queue,
                    row.body,
                    # Kombu writes into the headers that it is given.
                    headers=dict(row.headers),
                    message_id=row.message_id,
                    content_type=row.meta.content_type or "application/octet-stream",
                    content_encoding=row.meta.content_encoding,
                    delivery_mode=PERSISTENT_DELIVERY_MODE,
                )

    def publish_now(self, row: OutboxRow) -> None:
        """Publish, with one retry on a new connection, for a caller that has no outbox.

        Since its last message the connection may have died, or the queue been deleted.
        """
        with self._lock():
            if self._link.connection is not None:
                with suppress(Exception):
                    return self.publish(row)
            return self.publish(row)

    def close(self) -> None:
        self._waker.close()
        self._bell.close()
        with self._lock():
            self._link.close()

    def _receipt(self, sender: ReportTo) -> Any:
        """Return what Celery publishes on the receiver's worker, once it has stored an envelope."""
        receipt = following.callback(self._app, envelope.RECEIVED_TASK, {"address": sender})
        return receipt.set(immutable=True)

    def _lock(self) -> threading.RLock:
        # One for each process, in case a thread held the parent's during a fork.
        return self._locks.setdefault(os.getpid(), threading.RLock())
