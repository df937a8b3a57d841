"""A harness's publisher and listener, which keep what a broker and a log would have been given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from kombu.utils import json

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.events import Event
from celery_sagas.api.registry import Registry
from celery_sagas.api.settings import Settings
from celery_sagas.broker import callbacks, canvases, exact, signatures
from celery_sagas.broker.reports import Reporter
from celery_sagas.broker.workflow_signatures import CONCLUSION
from celery_sagas.engine.effects import Complete, Effect, Log, Park, Sent
from celery_sagas.engine.ports import Outbox
from celery_sagas.engine.rows import Address, OutboxRow, StoredMessage
from celery_sagas.testing.members import Member, Members
from celery_sagas.testing.timeline import Timeline, brief_body
from celery_sagas.worker.listener import SignalListener


@dataclass(frozen=True)
class PublishedTask:
    """Describes a task that was enqueued, scheduled or called in a harness. Only a stub runs it."""

    # A chain or chord is shown as its last task.
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    id: str
    at: datetime
    headers: dict[str, str]
    options: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Report:
    """Holds a report for a monitor, such as ``SagaTimeoutRequested``, with its JSON fields."""

    type: str
    body: dict[str, Any]


class Recorder(SignalListener):
    def __init__(
        self,
        sender: object,
        registry: Registry,
        settings: Settings,
        clock: Callable[[], datetime],
        app: Any,
    ) -> None:
        super().__init__(sender, registry)
        self.app = app
        self._settings = settings
        self.now = clock
        self._reporter = Reporter(settings) if settings.report_timeouts else None
        self.on_wake: Callable[[], None] = lambda: None
        self.timeline = Timeline()
        self.sent: list[Sent] = []
        self.tasks: list[PublishedTask] = []
        self.reports: list[Report] = []
        self.has_stub: Callable[[str], bool] = lambda name: False
        # Called tasks whose turn has come and that have had no answer, with the address for it.
        self.calls: list[tuple[PublishedTask, ReportTo]] = []
        # The calls whose last task has not been answered, by their jobs.
        self.unfinished: dict[str, tuple[Members, PublishedTask, ReportTo]] = {}
        # The jobs of enqueued tasks that have no stub, which count as done.
        self.unstubbed: list[str] = []
        self._jobs: set[str] = set()
        # For the driver to take: handlers' errors, and the ids of new messages and timeouts.
        self.errors: list[Exception] = []
        self.new_ids: list[str] = []
        # The instances that have ended since the driver last pruned.
        self.ended: set[Address] = set()

    def note(self, text: str) -> None:
        self.timeline.add(self.now(), text)

    def queue_members(self, job: str) -> None:
        """Bring ``calls`` up to date with a call's progress, and with the stubs."""
        members, _, address = self.unfinished[job]
        ready = members.take_ready()
        self.calls[:] = [
            (task, to) for task, to in self.calls if to != address or not members.has_ended(task.id)
        ]
        for member in ready:
            task = self._as_published(member)
            self.calls.append((task, address))

    # The listener

    def changing(self, changes: Iterable[Event], outbox: Outbox) -> None:
        for change in changes:
            if self._reporter:
                self._reporter.report(change, outbox)
            super().changing([change], outbox)

    def committed(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            match effect:
                case Log(change):
                    self.timeline.add_event(change)
                    self.new_ids += [change.trigger_id] if change.trigger_id else []
                case Sent(message_id, name, body):
                    self.sent.append(effect)
                    self.new_ids.append(message_id)
                    self.note(f"sent {name} {brief_body(body)}")
                case Complete(address):
                    self.ended.add(address)
                case Park(row):
                    self.note(f"{row.type} is in the failed list: {_first_line(row.error or '')}")
        super().committed(effects)

    def attempt_failed(self, row: StoredMessage, error: Exception) -> None:
        self.errors.append(error)
        self.note(f"{row.type} failed: {type(error).__name__}: {_first_line(str(error))}")

    # The publisher

    def wake(self, outbox: bool = False) -> None:
        self.on_wake()

    def wake_at(self, deadline: float) -> None:
        """The deadline is on the real clock. The driver asks the database what is due next."""

    def ring(self, hashes: object) -> None:
        """In a harness, whoever waits does the work."""

    def listen(self, hear: object) -> bool:
        return False

    def connect(self) -> None:
        """There is no broker to reach."""

    def publish(self, row: OutboxRow) -> None:
        if row.kind == "task":
            self._record_task(row)
        elif row.kind == "raw" and row.destination == self._settings.report_queue:
            self.reports.append(Report(row.type, json.loads(row.body)))

    def close(self) -> None:
        """There is no connection to close."""

    def _record_task(self, row: OutboxRow) -> None:
        signature = signatures.load(self.app, row.body)
        if CONCLUSION in signature.kwargs:
            self._record_continuation(signature)
            return
        last = canvases.last(signature)
        shown = Member(last, last.args, last.kwargs, self.now())
        task = replace(self._as_published(shown), name=row.type, id=row.message_id)
        self.new_ids.append(task.id)
        address = callbacks.address_in(next(canvases.tasks(signature)).options.get("link_error"))
        is_copy = address is not None and address["job"] in self._jobs
        if address:
            job = address["job"]
            self._jobs.add(job)
            has_stub = any(self.has_stub(each.task) for each in canvases.tasks(signature))
            if has_stub or "call" in address or "limit" in address:
                new = Members(signature, task.at, self.has_stub), task, address
                members, *_ = self.unfinished.setdefault(job, new)
                members.publish_again(task.at, (e.id for e, to in self.calls if to == address))
                self.queue_members(job)
            else:
                self.unstubbed.append(job)
        if is_copy:
            self.note(f"published {task.name} again")
        else:
            self.tasks.append(task)
            how = "called" if address and "call" in address else "enqueued"
            self.note(f"{how} {task.name}{task.args!r:.160}")

    def _record_continuation(self, signature: Any) -> None:
        task = self._as_published(Member(signature, (), signature.kwargs, self.now()))
        if address := callbacks.address_in(signature.options.get("link_error")):
            new = Members(signature, task.at, self.has_stub), task, address
            self.unfinished.setdefault(address["job"], new)
            self.calls.append((task, address))

    def _as_published(self, member: Member) -> PublishedTask:
        signature, options = member.signature, member.signature.options
        serializer = signatures.serializer_of(self.app, signature)
        args, kwargs = exact.delivered((member.args, member.kwargs), serializer)
        task_id = options.get("task_id", "")
        headers = options.get("headers") or {}
        return PublishedTask(
            signature.task, tuple(args), kwargs, task_id, member.at, headers, options
        )


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:300]
