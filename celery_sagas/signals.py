"""Celery signals for what happens to sagas. The sender is the ``Sagas`` object.

Receivers take ``**kwargs``, and are held weakly unless connected with ``weak=False``.
"""

from celery.utils.dispatch import Signal

__all__ = [
    "message_failed",
    "saga_completed",
    "saga_started",
    "timeout_changed",
    "timeout_changing",
]

# Inside the transaction, after the handler. An error in a receiver fails the attempt.
timeout_changing = Signal(name="timeout_changing", providing_args={"change", "outbox"})

# After commit. An error in a receiver is logged.
timeout_changed = Signal(name="timeout_changed", providing_args={"change"})
saga_started = Signal(name="saga_started", providing_args={"change"})
saga_completed = Signal(name="saga_completed", providing_args={"change"})
message_failed = Signal(
    name="message_failed", providing_args={"failed", "exception", "saga", "key"}
)
