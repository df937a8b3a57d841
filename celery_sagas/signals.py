"""These Celery signals tell your code what happens to sagas. The sender is the ``Sagas`` object.

A receiver takes ``**kwargs``, and is held weakly unless you connect it with ``weak=False``. A
signal is sent in the process that made the change. For the signals that are sent after the commit,
an error in a receiver is only logged, and a crash can lose the signal. So send a message for
anything that must happen.
"""

from celery.utils.dispatch import Signal

__all__ = [
    "message_failed",
    "saga_completed",
    "saga_started",
    "timeout_changed",
    "timeout_changing",
]

# Sent with `change` when a timeout changes, or a saga that had timeouts ends. It is sent inside the
# transaction, after the handler, so an error in a receiver fails the attempt.
timeout_changing = Signal(name="timeout_changing", providing_args={"change", "outbox"})

# Sent with `change`, after the commit, for each change to a timeout that is made or refused.
timeout_changed = Signal(name="timeout_changed", providing_args={"change"})
# Sent with `change`, after the commit, when a saga starts.
saga_started = Signal(name="saga_started", providing_args={"change"})
# Sent with `change`, after the commit, when a saga ends. `change.event` is "completed", "aborted"
# or "terminated".
saga_completed = Signal(name="saga_completed", providing_args={"change"})
# Sent with `failed` once a message is in the failed list. It also has `exception`, `saga` and
# `key`, each of which may be None.
message_failed = Signal(
    name="message_failed", providing_args={"failed", "exception", "saga", "key"}
)
