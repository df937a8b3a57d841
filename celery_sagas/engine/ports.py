"""What the engine is given, so that workers, frameworks and tests can all run the same one."""

import time
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Any, NamedTuple, Protocol

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.events import Event
from celery_sagas.api.message import Message
from celery_sagas.api.registry import Registry
from celery_sagas.api.scopes import Signature
from celery_sagas.api.settings import Settings
from celery_sagas.api.times import When
from celery_sagas.engine.canvas import CanvasTask, Line
from celery_sagas.engine.effects import Effect
from celery_sagas.engine.route import ReceivedByLookup
from celery_sagas.engine.rows import (
    Address,
    AnswerRow,
    CallRow,
    MailRow,
    MessageRow,
    OutboxRow,
    PageRow,
    SagaRow,
    StoredMessage,
    TaskRow,
    TimeoutRow,
)


class Publisher(Protocol):
    def wake(self, outbox: bool = False) -> None:
        """Have a worker look for ready messages, and at the outbox if asked. Never blocks."""

    def wake_at(self, deadline: float) -> None:
        """Wake a worker when ``time.monotonic()`` reaches the deadline. Never blocks."""

    def ring(self, hashes: Collection[int]) -> None:
        """Have those who wait for the answers with these hashes look for them. Never blocks."""

    def listen(self, hear: Callable[[Collection[int]], None]) -> bool:
        """Have the function given each ring for a while. Returns whether they arrive already."""

    def connect(self) -> None:
        """Raise ``BrokerUnavailable`` if publishing cannot work now."""

    def publish(self, row: OutboxRow) -> None:
        """Return once the broker has the row. Only ``BrokerUnavailable`` spends no attempt."""

    def close(self) -> None: ...


class PreparedTask(NamedTuple):
    id: str
    name: str
    body: bytes
    # From its countdown or eta, which is waited for in the database.
    due: When | None


class NothingPublished(Exception):
    """A task's ``apply_async`` chose not to publish it, as one that drops duplicates does."""

    def __init__(self, name: str, task_id: str) -> None:
        super().__init__(f"The apply_async of {name} published nothing.")
        self.task_id = task_id


class TaskCodec(Protocol):
    def capture(self, signature: Signature, *, called: bool = False) -> bytes:
        """Check a signature and give its JSON. A ``called`` one must have a single outcome."""

    def context(self, but: Container[str]) -> dict[str, str]:
        """The caller's context as a message's headers, ``but`` for those task headers."""

    def own_headers(self, captured: bytes) -> dict[str, Any]:
        """The task headers that the program has set on the signature."""

    def as_context(self, headers: Mapping[str, Any]) -> dict[str, str]:
        """These task headers as a message's headers."""

    def zone(self) -> tzinfo:
        """The time zone in which beat would read a ``crontab``."""

    def name(self, captured: bytes) -> str:
        """The name of the task, or of a chain's last task."""

    def is_immutable(self, captured: bytes) -> bool:
        """Whether it would ignore an argument that is put before its own."""

    def prepare(
        self,
        captured: bytes,
        headers: dict[str, str],
        task_id: str,
        argument: bytes | None = None,
    ) -> PreparedTask:
        """Run the program's publishing hooks, and give the task this id unless it has its own.

        Raises ``NothingPublished`` if the hooks drop the task.
        """

    def child_in(
        self, signature: Signature, registry: Registry, *, is_undo: bool
    ) -> Message | None:
        """Return the start of a workflow, if the signature stands for that and nothing more."""

    def is_workflow(self, name: str, registry: Registry) -> bool:
        """Whether the task of that name starts a workflow."""

    def start_in(self, body: bytes, registry: Registry) -> Message | None:
        """Return the start of a workflow, if a prepared signature is that workflow's alone."""

    def conclude(self, body: bytes, conclusion: str, queue: str) -> tuple[bytes, Line]:
        """Give a continuation what it is to pass on, and send it to that queue."""

    def erasing(self, continuation: str, task_id: str) -> bytes | None:
        """Return a bare continuation under that id, or None if no result backend keeps results."""

    def with_options(self, body: bytes, task_id: str, options: Mapping[str, Any]) -> bytes | None:
        """Give one task of a prepared signature these options. None if they cannot be stored."""

    def template(self, body: bytes) -> bytes:
        """Return a prepared signature without its ids. Preparing that again runs no hook."""

    def rank(self, priority: object) -> int:
        """Return a number that is lower for the priority that the broker would deliver first."""

    def rank_of(self, body: bytes) -> int:
        """Return the rank of a prepared signature's first task."""

    def follow(self, body: bytes, address: ReportTo) -> tuple[bytes, list[CanvasTask]]:
        """Make a prepared signature's tasks report to the address, and list them.

        None is listed if the signature cannot be followed, as a broadcast cannot.
        """


class Outbox(Protocol):
    def add_outgoing(self, row: TaskRow, due: When | None = None) -> None: ...


class Listener(Protocol):
    def changing(self, changes: Iterable[Event], outbox: Outbox) -> None:
        """Timeouts changed, in a transaction that an exception here will fail."""

    def committed(self, effects: Sequence[Effect]) -> None: ...

    def attempt_failed(self, row: StoredMessage, error: Exception) -> None:
        """A message was charged an attempt."""


class Reader(Protocol):
    """What a step may read besides its snapshots, which would be too much to load each time."""

    def now(self) -> datetime: ...

    def lock_sagas(self, addresses: Collection[Address]) -> list[SagaRow]: ...

    def read_sagas(self, addresses: Collection[Address]) -> list[SagaRow]: ...

    def holders(self, wanted: Sequence[ReceivedByLookup]) -> dict[Address, set[Address]]:
        """For each input's address, the sagas that the index has under its value."""

    def pages(self, saga_id: str, first: int) -> list[PageRow]:
        """Read the pages that hold a workflow's turns, from the turn ``first`` on."""

    def oldest_mail(
        self, box: Address, type_name: str | None, after: int, most: int
    ) -> list[MailRow]:
        """The first rows of a mailbox past that position, of one type or of any."""

    def add_claimed(self, row: MessageRow, token: str, now: datetime) -> StoredMessage:
        """Store a row at once, so that it has its number and can be parked."""

    def read_timeouts(self, ids: Collection[str], *, lock: bool = False) -> list[TimeoutRow]: ...

    def timeout_named(self, saga_id: str, name: str) -> list[TimeoutRow]: ...

    def timeouts_of(
        self, ids: Collection[str], types: Collection[str] | None
    ) -> list[TimeoutRow]: ...

    def calls_of(self, saga_id: str, statuses: Sequence[str], most: int | None) -> list[CallRow]:
        """Read the saga's calls that have these statuses, the last to have succeeded first."""

    def read_calls(self, ids: list[str]) -> list[CallRow]: ...

    def find_calls(self, call_id: str) -> list[CallRow]:
        """Find calls by their own id or by their task's."""

    def lock_failed(self, address: Address) -> list[StoredMessage]:
        """A locked saga's entries in the failed list."""

    def lock_jobs(self, ids: Collection[str]) -> list[TaskRow]: ...

    def read_jobs(self, ids: Collection[str], *, may_be_stale: bool) -> list[TaskRow]:
        """Read the jobs. With ``may_be_stale``, a published one may have gone on since."""

    def lock_unique(self, key: str) -> list[str]:
        """Lock a unique key, and return the ids of its latest jobs."""

    def lock_scheduled(self, key: str) -> TaskRow | None:
        """Lock the row with that key, if one is seen. A key that has none is not locked."""

    def jobs_of_calls(self, address: Address) -> list[TaskRow]:
        """The unfinished tasks that were called under that key, by this saga or an earlier one."""

    def read_start(self, id: str) -> AnswerRow | None:
        """Read the row that a start's handle follows."""

    def starts_without_runs(self, key: str) -> list[AnswerRow]:
        """Read such rows of the starts for that key, of any saga, that have led to no run."""

    def has_unplaced_start(self, saga: Address) -> bool:
        """Whether a start that a handle follows waits for a place in its limit."""

    def limited_starts(self, setup: "Setup", saga: SagaDefinition, most: int) -> list[TaskRow]:
        """Read limited children and signatures that may be for that saga, and have not started."""

    def lock_awaited_starts(self, job: TaskRow) -> list[AnswerRow]:
        """Lock the starts of the workflows that a locked job's tasks are waiting for."""

    def unleased_at(self, queue: str) -> datetime | None:
        """When a task of that queue was last seen to have run without a lease."""

    def is_running(self, job_id: str) -> bool:
        """Whether a worker has a lease on it. If none has, none gets one in this transaction."""


class Guard(Protocol):
    """The transaction, as far as a handler can reach it."""

    def protect(self) -> None:
        """A handler is about to be given the connection."""

    def session(self) -> Any: ...

    def savepoint(self, session: Any) -> AbstractContextManager[object]:
        """A block that is rolled back by itself if it raises, with its effects."""

    def check(self) -> None:
        """Raise if the code that just returned has spoiled or ended the transaction."""


@dataclass
class Setup:
    """An endpoint's settings and code."""

    settings: Settings
    registry: Registry
    tasks: TaskCodec
    listener: Listener
    # Whether a program should check, at whatever cost, that users' code can be run again.
    rehearses: bool = field(default=False, kw_only=True)
    # Whether there are workers to run inline calls. In a harness, they are published like others.
    runs_inline: bool = field(default=False, kw_only=True)
    # What handlers are timed by. A harness stops it, so that its batches are the same each run.
    stopwatch: Callable[[], float] = field(default=time.monotonic, kw_only=True)

    def retention_of(self, saga_type: str) -> float:
        """Return the saga's own ``retention`` in seconds, or else ``sagas_retention``."""
        saga = self.registry.saga(saga_type)
        return (saga and saga.retention) or self.settings.retention
