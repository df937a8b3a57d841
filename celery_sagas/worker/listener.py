"""Turning what the engine did into signals and log records."""

from collections.abc import Sequence

from celery_sagas import signals
from celery_sagas.api.history import Change
from celery_sagas.core.effects import Effect, Park, Record, SetTimeout
from celery_sagas.core.ports import Outbox
from celery_sagas.core.recovery import log_fields, logger
from celery_sagas.core.rows import StoredMessage

_TIMEOUT_EVENTS = ("requested", "rescheduled", "cancelled", "triggered", "rejected")
_AFTER_COMMIT = {
    **dict.fromkeys(_TIMEOUT_EVENTS, signals.timeout_changed),
    "started": signals.saga_started,
    "completed": signals.saga_completed,
}


class SignalListener:
    def __init__(self, sender: object) -> None:
        self._sender = sender

    def changing(self, change: Change, outbox: Outbox) -> None:
        if not signals.timeout_changing.receivers:
            return
        for _, result in signals.timeout_changing.send(self._sender, change=change, outbox=outbox):
            # Celery returns a receiver's exception rather than raise it.
            if isinstance(result, Exception):
                raise result

    def committed(self, effects: Sequence[Effect]) -> None:
        heard = {event: signal for event, signal in _AFTER_COMMIT.items() if signal.receivers}
        for effect in effects:
            if isinstance(effect, Park):
                self._failed(effect.row)
            elif heard and isinstance(effect, Record | SetTimeout) and effect.change.event in heard:
                heard[effect.change.event].send(self._sender, change=effect.change)

    def attempt_failed(self, row: StoredMessage, error: Exception) -> None:
        """Recovery logs it."""

    def _failed(self, row: StoredMessage) -> None:
        text = "%s %s is in the failed list. `sagas failed show` gives the cause."
        logger.error(text, row.type, row.message_id, extra=log_fields(row))
        signals.message_failed.send(self._sender, failed=row.as_failed())
