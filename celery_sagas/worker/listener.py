"""Turning what the engine did into signals and log records."""

from collections.abc import Callable, Iterable, Sequence

from celery_sagas import signals
from celery_sagas.api.history import Change
from celery_sagas.api.registry import Registry
from celery_sagas.core.effects import Effect, Park, Record, SetTimeout
from celery_sagas.core.ports import Outbox
from celery_sagas.core.recovery import log_fields, logger
from celery_sagas.core.rows import StoredMessage
from celery_sagas.failed.models import failed_message

PARKED = "%s %s is in the failed list. %s"

_TIMEOUT_EVENTS = ("requested", "rescheduled", "cancelled", "triggered", "rejected")
_AFTER_COMMIT = {
    **dict.fromkeys(_TIMEOUT_EVENTS, signals.timeout_changed),
    "started": signals.saga_started,
    "completed": signals.saga_completed,
}
_SIGNALS = set(_AFTER_COMMIT.values())


class SignalListener:
    def __init__(self, sender: object, registry: Registry) -> None:
        self._sender, self._registry = sender, registry
        # Also given each commit's effects.
        self.observers: list[Callable[[Sequence[Effect]], None]] = []

    def changing(self, changes: Iterable[Change], outbox: Outbox) -> None:
        signal = signals.timeout_changing
        for change in changes if signal.receivers else ():
            for _, result in signal.send(self._sender, change=change, outbox=outbox):
                # Celery returns a receiver's exception rather than raise it.
                if isinstance(result, Exception):
                    raise result

    def committed(self, effects: Sequence[Effect]) -> None:
        heard = [signal for signal in _SIGNALS if signal.receivers]
        for effect in effects if heard or Park in map(type, effects) else ():
            if type(effect) is Park:
                self._failed(effect)
            elif type(effect) is Record or type(effect) is SetTimeout:
                signal = _AFTER_COMMIT.get(effect.change.event)
                if signal and signal in heard:
                    signal.send(self._sender, change=effect.change)
        for observer in self.observers:
            observer(effects)

    def attempt_failed(self, row: StoredMessage, error: Exception) -> None:
        """Recovery logs it."""

    def _failed(self, park: Park) -> None:
        row, fields = park.row, log_fields(park.row, park.addresses)
        about = {"exception": park.cause, "saga": fields["saga"], "key": fields["key"]}
        signals.message_failed.send(
            self._sender, failed=failed_message(row, self._registry), **about
        )
        # Second, since Sentry keeps only the first report of an exception, and that says more.
        cause = (row.error or "").partition("\n")[0]
        logger.error(PARKED, row.type, row.message_id, cause, exc_info=park.cause, extra=fields)
