"""Keeping a worker alive when Redis goes away while it holds an ETA wake-up."""

from contextlib import suppress
from typing import Any


def guard(consumer: Any) -> None:
    """Celery 5.7 closes a lost connection twice.

    If the first try fails half-way, Kombu gives unacknowledged messages back through a transport
    that it has already taken apart, and the AttributeError ends the worker. Redis restores those
    messages by itself, after its visibility timeout.
    """
    on_lost = consumer.on_connection_error_after_connected

    def on_lost_tolerantly(error: Exception) -> None:
        close = consumer.connection.close

        def close_tolerantly() -> None:
            with suppress(AttributeError):
                close()

        consumer.connection.close = close_tolerantly
        on_lost(error)

    consumer.on_connection_error_after_connected = on_lost_tolerantly
