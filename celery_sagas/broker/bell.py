"""Telling the processes that wait in ``ask`` or ``Handle.get`` that it is time to look.

A ring is a broadcast of hashes, with none of the answer in it. One that is lost costs only a poll.
"""

import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import amqp
import kombu
from kombu.entity import TRANSIENT_DELIVERY_MODE

from celery_sagas.api.ids import new_id
from celery_sagas.broker.link import Link
from celery_sagas.broker.threads import PATIENCE, fork_gate
from celery_sagas.engine.recovery import logger

Hear = Callable[[Collection[int]], None]

# Other brokers have no cheap broadcast.
_DRIVERS = ("amqp", "redis")
# A listener stays for this long after the last wait began, and stays away as long after an error.
_IDLE_EXIT = 30.0
_STEP = 0.25


def _exchange(endpoint: str) -> Any:
    return kombu.Exchange(f"{endpoint}.answers", "fanout", durable=False)


def ring(link: Link, endpoint: str, hashes: Collection[int]) -> None:
    if link.driver in _DRIVERS:
        exchange = _exchange(endpoint)
        options = {
            "declare": [exchange],
            "serializer": "json",
            "delivery_mode": TRANSIENT_DELIVERY_MODE,
        }
        link.producer.publish(list(hashes), exchange=exchange.name, routing_key="", **options)


def is_refusal(error: Exception) -> bool:
    """Return whether the broker's account lacks the permission to ring."""
    return isinstance(error, amqp.AccessRefused) or type(error).__name__ == "NoPermissionError"


class BellListener:
    """One thread and one connection for all the waiters of a process."""

    def __init__(self, app: Any, endpoint: str) -> None:
        self._app, self._endpoint = app, endpoint
        self._reset()

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._hearers: frozenset[Hear] = frozenset()
        self._stays_until = self._returns_at = 0.0
        self._is_listening = False

    def listen(self, hear: Hear) -> bool:
        """Have the function given each ring for a while. Returns whether they arrive already."""
        if self._pid != os.getpid():
            self._reset()
        with self._lock, suppress(RuntimeError):
            self._hearers |= {hear}
            self._stays_until = time.monotonic() + _IDLE_EXIT
            if self._thread is None and time.monotonic() >= self._returns_at:
                thread = threading.Thread(target=self._run, name="sagas-bell", daemon=True)
                thread.start()
                self._thread = thread
        return self._is_listening

    def close(self) -> None:
        self._stays_until = 0.0
        if self._pid == os.getpid() and (thread := self._thread):
            thread.join(PATIENCE)

    def _run(self) -> None:
        link = Link(self._app, reading=True)
        try:
            with fork_gate.working():
                self._subscribe(link)
            while time.monotonic() < self._stays_until:
                with suppress(TimeoutError):
                    link.connection.drain_events(timeout=_STEP)
        except Exception as error:
            logger.debug("Answers are not pushed, so they are polled for: %s", error)
            self._returns_at = time.monotonic() + _IDLE_EXIT
        self._is_listening = False
        link.close()
        self._thread = None

    def _subscribe(self, link: Link) -> None:
        link.open()
        if link.driver not in _DRIVERS:
            raise NotImplementedError("This broker has no broadcast.")
        exchange = _exchange(self._endpoint)
        # On Redis the name is only that of a binding, which a killed process would leave behind.
        name = f"{exchange.name}.{new_id()}" if link.driver == "amqp" else exchange.name
        queue = kombu.Queue(name, exchange, durable=False, exclusive=True, auto_delete=True)
        options = {"callbacks": [self._heard], "accept": ["json"], "no_ack": True}
        kombu.Consumer(link.connection.default_channel, [queue], **options).consume()
        self._is_listening = True

    def _heard(self, hashes: list[int], _: Any) -> None:
        for hear in self._hearers:
            hear(hashes)
