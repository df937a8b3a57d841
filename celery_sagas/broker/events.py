"""Showing messages to Flower and other monitors, as the events of a task each."""

import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from celery import bootsteps, signals
from celery.events import Event, get_exchange
from celery.utils.time import utcoffset
from kombu.entity import TRANSIENT_DELIVERY_MODE

from celery_sagas.api.events import Change
from celery_sagas.api.settings import Settings
from celery_sagas.broker.link import Link
from celery_sagas.broker.signatures import is_our_task
from celery_sagas.engine.effects import Effect, Finish, HandBack, Log, Park, RenewClaim
from celery_sagas.engine.recovery import log_fields, logger, summary
from celery_sagas.engine.rows import Address, StoredMessage

# In a task's request: the worker's name while its task events are on.
SENDING_AS = "celery_sagas_events"


def sending_as(consumer: Any) -> str | None:
    """Return a worker's name if its task events are on."""
    sender = consumer.event_dispatcher
    is_on = sender and sender.enabled and (not sender.groups or "task" in sender.groups)
    return str(sender.hostname) if is_on else None


def event(hostname: str, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    source = {"hostname": hostname, "pid": os.getpid(), "utcoffset": utcoffset()}
    return dict(Event(kind, source | fields))


class TaskEvents:
    """Sends task events. The endpoint holds it, as Celery's signals keep only weak references."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._link = Link(app)
        self._locks: dict[int, threading.Lock] = {}
        # By process id: a pool's process has only a stale copy of it.
        self._consumers: dict[int, Any] = {}
        self._told: str | None = None
        app.steps["consumer"].add(_consumer_step(self._consumers))
        signals.task_received.connect(self._tell_pool)
        signals.task_prerun.connect(self._hear)

    def report(self, settings: Settings, effects: Sequence[Effect]) -> None:
        """Send the events for the messages that a commit has finished or put in the failed list."""
        hostname = settings.task_events != "none" and self._hostname()
        if not hostname:
            return
        self.send([event(hostname, kind, fields) for kind, fields in _events(settings, effects)])

    def send(self, events: list[dict[str, Any]]) -> None:
        """Like Celery's own events, these are lost if the broker is away."""
        try:
            if events:
                self._publish(events)
        except Exception as error:
            logger.debug("Task events were not sent. %s", summary(error))

    def _hostname(self) -> str | None:
        """Return the worker's name if its task events are on.

        Flower turns them on by a remote command, which only the main process hears.
        """
        if (consumer := self._consumers.get(os.getpid())) is None:
            return self._told
        return sending_as(consumer)

    def _tell_pool(self, sender: Any, request: Any, **_: Any) -> None:
        if sender.app is self._app and is_our_task(request.name):
            request.request_dict[SENDING_AS] = self._hostname()

    def _hear(self, task: Any, **_: Any) -> None:
        if task.app is self._app and is_our_task(task.name):
            self._told = task.request.get(SENDING_AS)

    def _publish(self, events: list[dict[str, Any]]) -> None:
        link, conf = self._link, self._app.conf

        def publish() -> None:
            exchange = get_exchange(link.connection, name=conf.event_exchange)
            link.producer.publish(
                events,
                exchange=exchange.name,
                routing_key="task.multi",
                declare=[exchange],
                serializer=conf.event_serializer,
                headers={"hostname": events[0]["hostname"]},
                delivery_mode=TRANSIENT_DELIVERY_MODE,
            )

        with self._locks.setdefault(os.getpid(), threading.Lock()):
            link.retrying(publish)


def _consumer_step(consumers: dict[int, Any]) -> type:
    class SagaEvents(bootsteps.Step):  # type: ignore[misc]
        def __init__(self, consumer: Any, **options: Any) -> None:
            consumers[os.getpid()] = consumer

    return SagaEvents


def _events(settings: Settings, effects: Sequence[Effect]) -> Iterator[tuple[str, dict[str, Any]]]:
    changes: list[Change] = []
    for effect in effects:
        match effect:
            case Park(row, _, addresses):
                cause, _, trace = (row.error or "").partition("\n")
                ending = {"exception": cause, "traceback": trace.strip()}
                yield from _life(settings, row, addresses, "task-failed", ending)
                changes = []
            case _ if settings.task_events != "all":
                pass
            case Log(change) if change.saga_type:
                changes.append(change)
            case HandBack() | RenewClaim():
                changes = []
            case Finish(row):
                # A timeout that was moved or cancelled leaves a row that does nothing.
                if changes or row.kind != "timeout":
                    sagas = [Address(c.saga_type, c.key) for c in changes if c.key is not None]
                    done = ", ".join(dict.fromkeys(c.event for c in changes)) or "handled"
                    yield from _life(settings, row, sagas, "task-succeeded", {"result": done})
                changes = []


def _life(
    settings: Settings,
    row: StoredMessage,
    sagas: Sequence[Address] | None,
    end: str,
    ending: dict[str, Any],
) -> Iterator[tuple[str, dict[str, Any]]]:
    # Not the message's id, which every endpoint that receives it would report under.
    name = f"{settings.endpoint}/{row.message_id}".encode("utf-8", "backslashreplace").decode()
    task = {"uuid": str(uuid.uuid5(uuid.NAMESPACE_URL, name))}
    named = {name: value for name, value in log_fields(row, sagas).items() if value is not None}
    received = {
        "name": f"{settings.endpoint}.{row.type}",
        "args": "()",
        "kwargs": repr(named),
        "retries": max(row.attempts - (end == "task-failed"), 0),
    }
    yield "task-received", task | received
    yield "task-started", task
    yield end, task | ending
