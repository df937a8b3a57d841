"""Celery signals for what happens to sagas. The sender is the ``Sagas`` object.

Receivers take ``**kwargs``, and are held weakly unless connected with ``weak=False``. A signal
is sent in the process that made the change. A crash just after the commit loses it, and an error in
its receiver is then only logged, so send a message for an effect that must happen.
"""

from celery.utils.dispatch import Signal

__all__ = [
    "message_failed",
    "saga_completed",
    "saga_started",
    "timeout_changed",
    "timeout_changing",
]

# With `change`, inside the transaction and after the handler; also when a saga that had timeouts
# ends. An error in a receiver fails the attempt.
timeout_changing = Signal(name="timeout_changing", providing_args={"change", "outbox"})

# With `change`, after commit, for each change or rejection.
timeout_changed = Signal(name="timeout_changed", providing_args={"change"})
# With `change`, after commit.
saga_started = Signal(name="saga_started", providing_args={"change"})
# With `change`, after commit. Its `event` is "completed", "aborted" or "terminated".
saga_completed = Signal(name="saga_completed", providing_args={"change"})
# With `failed`, once it is in the failed list; and `exception`, `saga` and `key`, or None for each.
message_failed = Signal(
    name="message_failed", providing_args={"failed", "exception", "saga", "key"}
)
