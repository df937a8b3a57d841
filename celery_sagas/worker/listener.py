"""Turning what the engine did into signals and log records."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from celery_sagas import signals
from celery_sagas.api.events import Event
from celery_sagas.api.registry import Registry
from celery_sagas.engine.effects import Effect, Log, Park, SetTimeout
from celery_sagas.engine.journal import ENDINGS
from celery_sagas.engine.ports import Outbox
from celery_sagas.engine.recovery import log_fields, logger
from celery_sagas.engine.rows import StoredMessage
from celery_sagas.failed.models import failed_message

PARKED = "%s %s is in the failed list. %s"

_SIGNALS = (signals.timeout_changed, signals.saga_started, signals.saga_completed)


class SignalListener:
    def __init__(self, sender: object, registry: Registry) -> None:
        self._sender, self._registry = sender, registry
        # Also given each commit's effects.
        self.observers: list[Callable[[Sequence[Effect]], None]] = []

    def changing(self, changes: Iterable[Event], outbox: Outbox) -> None:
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
            elif isinstance(effect, Log) and (signal := _signal_for(effect)) in heard:
                signal.send(self._sender, change=effect.entry)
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


def _signal_for(log: Log) -> Any:
    """Return the signal that tells of an event after the commit, or None."""
    if type(log) is SetTimeout or log.entry.rejection:
        return signals.timeout_changed
    if log.entry.event in ENDINGS:
        return signals.saga_completed
    return signals.saga_started if log.entry.event == "started" else None
