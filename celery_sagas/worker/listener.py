"""Turning what the engine did into signals and log records."""

from celery_sagas import signals
from celery_sagas.api.history import Change
from celery_sagas.core.rows import StoredMessage
from celery_sagas.engine.mail import Mail
from celery_sagas.engine.runtime import logger

_TIMEOUT_EVENTS = ("requested", "rescheduled", "cancelled", "triggered", "rejected")
_AFTER_COMMIT = {
    **dict.fromkeys(_TIMEOUT_EVENTS, signals.timeout_changed),
    "started": signals.saga_started,
    "completed": signals.saga_completed,
}


class SignalListener:
    def __init__(self, sender: object) -> None:
        self._sender = sender

    def changing(self, change: Change, mail: Mail) -> None:
        if not signals.timeout_changing.receivers:
            return
        for _, result in signals.timeout_changing.send(self._sender, change=change, outbox=mail):
            # Celery returns a receiver's exception rather than raise it.
            if isinstance(result, Exception):
                raise result

    def committed(self, mail: Mail) -> None:
        for change in mail.changes:
            signal = _AFTER_COMMIT.get(change.event)
            if signal is not None and signal.receivers:
                signal.send(self._sender, change=change)
        for entry in mail.failed:
            logger.error(
                "%s %s is in the failed list. `sagas failed show` gives the cause.",
                entry.type,
                entry.id,
                extra={"saga": entry.saga_type, "key": entry.key, "message_id": entry.id},
            )
            signals.message_failed.send(self._sender, failed=entry)

    def attempt_failed(self, row: StoredMessage, error: Exception) -> None:
        """Recovery logs it."""
