"""``task_always_eager``: the process that commits a message also handles it, with no broker."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celery.exceptions import NotRegistered
from celery.result import allow_join_result

from celery_sagas.api.registry import Registry
from celery_sagas.broker import signatures
from celery_sagas.broker.bell import Hear
from celery_sagas.engine.ports import Publisher
from celery_sagas.engine.recovery import logger
from celery_sagas.engine.rows import OutboxRow, StoredMessage
from celery_sagas.tasks import admission
from celery_sagas.worker.dispatcher import Dispatcher
from celery_sagas.worker.listener import SignalListener
from celery_sagas.worker.tasks import Host
from celery_sagas.worker.tracing import awaiting_eagerly
from celery_sagas.worker.upkeep import Upkeep

# The endpoints that this thread is working for, each with the errors that it has met.
_turns: ContextVar[dict[object, list[Exception]] | None] = ContextVar("eager", default=None)


def _errors_of(host: object) -> list[Exception] | None:
    return (_turns.get() or {}).get(host)


@contextmanager
def own_turn() -> Iterator[None]:
    """Handle at once what is sent inside the block, even by a task that an earlier turn runs."""
    token = _turns.set(None)
    try:
        yield
    finally:
        _turns.reset(token)


class EagerAwareListener(SignalListener):
    def __init__(self, sender: object, registry: Registry, host: Host) -> None:
        super().__init__(sender, registry)
        self._host = host

    def attempt_failed(self, row: StoredMessage, error: Exception) -> None:
        super().attempt_failed(row, error)
        if (errors := _errors_of(self._host)) is not None:
            errors.append(error)


class EagerAwarePublisher:
    """Reads the setting at each call, as Celery does, since tests turn it on and off."""

    def __init__(self, app: Any, host: Host, broker: Publisher) -> None:
        self._app = app
        self._host = host
        self._broker = broker

    def wake(self, outbox: bool = False) -> None:
        if not self._app.conf.task_always_eager:
            self._broker.wake(outbox)
        elif _errors_of(self._host) is None:
            errors: list[Exception] = []
            token = _turns.set({**(_turns.get() or {}), self._host: errors})
            try:
                self._work()
            finally:
                _turns.reset(token)
            if errors and self._app.conf.task_eager_propagates:
                raise errors[0]

    def wake_at(self, deadline: float) -> None:
        # An eager task would run at once, whatever its ETA.
        if not self._app.conf.task_always_eager:
            self._broker.wake_at(deadline)

    def ring(self, hashes: Collection[int]) -> None:
        if not self._app.conf.task_always_eager:
            self._broker.ring(hashes)

    def listen(self, hear: Hear) -> bool:
        return not self._app.conf.task_always_eager and self._broker.listen(hear)

    def connect(self) -> None:
        if not self._app.conf.task_always_eager:
            self._broker.connect()

    def publish(self, row: OutboxRow) -> None:
        if not self._app.conf.task_always_eager:
            self._broker.publish(row)
        elif row.kind == "task":
            self._run_task(row)
        else:
            logger.warning(
                "%s is not sent to %s: task_always_eager uses no broker.", row.type, row.destination
            )

    def close(self) -> None:
        self._broker.close()

    def _work(self) -> None:
        """Do all that is due by the database's clock. The rest stays stored."""
        runtime = self._host.runtime
        dispatcher, stuck = Dispatcher(runtime), None
        while True:
            admission.admit(runtime)
            with runtime.connect() as store:
                now, message, _, *dispatched, _ = Upkeep(store.sql).survey()
            due = [at if at and at <= now else None for at in (message, *dispatched)]
            # What stays due after a turn is locked by another process.
            if not any(due) or due == stuck:
                return
            more = any(due[1:]) and dispatcher.tick()
            stuck = None if self._host.loop.step() or more else due

    def _run_task(self, row: OutboxRow) -> None:
        self._host.add_workflow_tasks(self._app)
        try:
            with allow_join_result(), awaiting_eagerly(list(self._app.tasks.values())):
                # Not thrown at first, because Celery would then skip the error callbacks.
                sent = signatures.load_all(self._app, row.body)
                for result in [each.apply(throw=False) for each in sent]:
                    result.maybe_throw()
        except NotRegistered:
            raise
        except Exception as error:
            errors = _errors_of(self._host)
            if errors is not None and not row.meta.report_to:
                errors.append(error)
