"""``Handle``: the status, fields and result of one run, for sync and async code."""

from __future__ import annotations

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar, cast

from celery_sagas.api import keys, times
from celery_sagas.api.errors import ChangeRejected, WorkflowFailed
from celery_sagas.api.message import Message
from celery_sagas.api.outcomes import RunOutcome
from celery_sagas.api.progress import Progress
from celery_sagas.api.saga import Saga

_T = TypeVar("_T")
_R = TypeVar("_R")

# Says where a run of a workflow or saga stands.
Status = Literal[
    "pending",  # it has not started, and its start or another message waits
    "live",
    "failed",  # its code raised an error, or its start was refused
    "paused",
    "aborting",
    "completed",
    "aborted",
    "terminated",
]
ENDED = ("completed", "aborted", "terminated")


class RunRef(NamedTuple):
    """Which run a handle is for: the one that a start leads to, or else a key's latest."""

    # The names that the saga may be stored under.
    names: tuple[str, ...]
    key: str | None
    start_id: str | None = None
    # With no start's id: the types of the messages that start it.
    start_types: frozenset[str] = frozenset()
    # For a start in a framework's transaction, which its own thread could read too soon.
    committed: threading.Event | None = None
    # For ``watch``, which alone reads progress; and whether that has yielded its first update.
    is_watched: bool = False
    was_seen: bool = False


@dataclass(frozen=True)
class Update:
    """Describes a run at one moment. ``Handle.watch`` yields these."""

    status: Status
    fields: dict[str, Any] = field(default_factory=dict)
    """What the workflow has published with ``flow.set``."""
    error: str | None = None
    """Why the run failed, or was aborted or terminated."""
    progress: list[Progress] = field(default_factory=list)
    """The latest ``update_state`` of each task that the workflow has called and that is running."""

    @property
    def ready(self) -> bool:
        """Whether the run has ended or failed."""
        return self.status in (*ENDED, "failed")


@dataclass(frozen=True)
class Sighting:
    """A run as it stood when it was read."""

    id: str
    key: str
    update: Update
    # Set once a run has begun; and, for a start that has none, whether it waits behind another.
    saga_id: str | None = None
    is_queued: bool = False
    outcome: RunOutcome = field(default_factory=RunOutcome)


@dataclass(frozen=True)
class SendOptions:
    """The options with which a start or a message is stored."""

    session: Any = None
    due: times.When | None = None
    expires: times.When | None = None
    id: str | None = None
    headers: Mapping[str, str] | None = None
    # Only for a start.
    limit: str | None = None
    share: object = None
    priority: object = None


SightingTest = Callable[[Sighting], bool]


class Host(Protocol):
    """The endpoint behind a handle."""

    def start(
        self, workflow: Any, message: Message, options: SendOptions, as_task: Mapping[str, Any]
    ) -> RunRef:
        """``as_task`` holds Celery's options ``link``, ``link_error`` and ``ignore_result``."""

    def locate(self, saga: type[Saga], key: object, id: str | None) -> RunRef: ...

    def look(self, wanted: RunRef) -> Sighting: ...

    def wait(self, wanted: RunRef, test: SightingTest, seconds: float | None) -> Sighting | None:
        """Return the first sighting that passes the test, or None if the time runs out."""

    async def wait_async(
        self, wanted: RunRef, test: SightingTest, seconds: float | None
    ) -> Sighting | None: ...

    async def off_loop(self, name: str, work: Callable[..., _R], session: Any = None) -> _R:
        """Do blocking work for a coroutine. If there is a session, it is passed on by name."""

    def send(self, wanted: RunRef, message: Message, options: SendOptions) -> str: ...

    def abort(
        self, wanted: RunRef, reason: str | None, actor: str | None, session: Any
    ) -> None: ...


class Handle(Generic[_T]):
    """Follows one run of a workflow, as Celery's ``AsyncResult`` follows a task.

    Each read gives the current value. A handle from ``delay`` stays with the run that its start
    began or joined. A handle that was made from a key follows that key's latest run. Until the
    start has committed, reads raise ``NotFound``.
    """

    def __init__(self, host: Host, saga: type[Saga], wanted: RunRef, returns: Any = Any) -> None:
        self._host, self._saga, self._wanted, self._returns = host, saga, wanted, returns

    @property
    def id(self) -> str:
        """The id of the run's start, which is also the run's id as a Celery task."""
        return self._wanted.start_id or self._look().id

    @property
    def key(self) -> Any:
        """The workflow's key, as a tuple if it has several fields. With no key, this is the id."""
        text = self._look().key if self._wanted.key is None else self._wanted.key
        return keys.value_of(self._saga, text)

    @property
    def status(self) -> Status:
        """Where the run stands now."""
        return self._look().update.status

    @property
    def fields(self) -> dict[str, Any]:
        """What the workflow has published with ``flow.set``."""
        return self._look().update.fields

    def ready(self) -> bool:
        """Return whether the run has ended or failed."""
        return self._look().update.ready

    def get(self, timeout: times.Delay | None = None) -> _T:
        """Wait for the run to end, and return its result.

        Raises ``WorkflowFailed`` if the run has no result, and ``TimeoutError`` after ``timeout``.
        """
        wait = _Wait(self, timeout)
        return self._result(wait.passed(self._host.wait(self._wanted, _is_ready, wait.left)))

    def watch(self, timeout: times.Delay | None = None) -> Iterator[Update]:
        """Yield an ``Update`` now, and another after each change, until the run ends or fails.

        A change is a new status, a new value from ``flow.set``, or new progress of a running task.
        Changes that come close together may be seen as one. After ``timeout``, the iterator stops
        without an error.
        """
        wait = _Wait(self, timeout)
        while wait.goes_on and (seen := self._host.wait(wait.watched, wait.is_news, wait.left)):
            yield wait.note(seen)

    def send(
        self,
        message: Message,
        *,
        session: Any = None,
        message_id: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> str:
        """Send a message to this workflow alone, and return the message's id.

        The options are those of ``sagas.send``.
        """
        due, end = times.when(at, delay), times.expiry(expires)
        options = SendOptions(session, due, end, message_id, headers)
        return self._host.send(self._wanted, message, options)

    def abort(
        self, reason: str | None = None, *, actor: str | None = None, session: Any = None
    ) -> None:
        """Abort the run, which cancels its tasks and runs its undos.

        It works as ``sagas.instances.abort`` does. A run that is still pending runs no code.
        """
        self._host.abort(self._wanted, reason, actor, session)

    # What callers of a task use on its AsyncResult.

    @property
    def state(self) -> str:
        """Celery's word for the status: "PENDING" until ready, then "SUCCESS" or "FAILURE"."""
        seen = self._look()
        return "PENDING" if not seen.update.ready else "SUCCESS" if _has_result(seen) else "FAILURE"

    @property
    def result(self) -> _T | WorkflowFailed | None:
        """The result, or the error that ``get`` would raise. It is None until the run is ready."""
        try:
            return self._result(seen) if (seen := self._look()).update.ready else None
        except WorkflowFailed as failure:
            return failure

    def successful(self) -> bool:
        """Return whether the run has completed."""
        return self.state == "SUCCESS"

    def failed(self) -> bool:
        """Return whether the run has failed, or was aborted or terminated."""
        return self.state == "FAILURE"

    def revoke(self, **options: Any) -> None:
        """Abort the run, unless it has ended. Celery's options are accepted, and have no effect."""
        with suppress(ChangeRejected):
            self.abort("It was revoked.")

    @property
    def aio(self) -> AsyncHandle[_T]:
        """Gives the methods for async code, as in ``await handle.aio.get()``."""
        return AsyncHandle(self)

    def __repr__(self) -> str:
        names, key, start_id, *_ = self._wanted
        return f"<Handle {names[0]} {start_id or key!r}>"

    def _look(self) -> Sighting:
        return self._host.look(self._wanted)

    def _result(self, seen: Sighting) -> _T:
        status, error = seen.update.status, seen.update.error
        if not _has_result(seen):
            raise WorkflowFailed(self._wanted.names[0], seen.key, status, error)
        return cast(_T, seen.outcome.result_as(self._returns))


class AsyncHandle(Generic[_T]):
    """Follows a run from async code. You get it as ``handle.aio``.

    Waiting holds neither a thread nor a database connection.
    """

    def __init__(self, handle: Handle[_T]) -> None:
        self._handle, self._host, self._wanted = handle, handle._host, handle._wanted

    async def id(self) -> str:
        """Return the id of the run's start."""
        return await self._host.off_loop("id", lambda: self._handle.id)

    async def status(self) -> Status:
        """Return where the run stands now."""
        return await self._host.off_loop("status", lambda: self._handle.status)

    async def fields(self) -> dict[str, Any]:
        """Return what the workflow has published with ``flow.set``."""
        return await self._host.off_loop("fields", lambda: self._handle.fields)

    async def ready(self) -> bool:
        """Return whether the run has ended or failed."""
        return await self._host.off_loop("ready", self._handle.ready)

    async def get(self, timeout: times.Delay | None = None) -> _T:
        """Wait for the run to end, and return its result, as ``Handle.get`` does."""
        wait = _Wait(self._handle, timeout)
        seen = await self._host.wait_async(self._wanted, _is_ready, wait.left)
        return self._handle._result(wait.passed(seen))

    async def watch(self, timeout: times.Delay | None = None) -> AsyncIterator[Update]:
        """Yield an ``Update`` now, and another after each change, as ``Handle.watch`` does."""
        wait, next_change = _Wait(self._handle, timeout), self._host.wait_async
        while wait.goes_on and (seen := await next_change(wait.watched, wait.is_news, wait.left)):
            yield wait.note(seen)

    async def send(self, message: Message, *, session: Any = None, **options: Any) -> str:
        """Send a message to this workflow alone, as ``Handle.send`` does, with an async session."""
        return await self._host.off_loop(
            "send", lambda **given: self._handle.send(message, **options, **given), session
        )

    async def abort(
        self, reason: str | None = None, *, actor: str | None = None, session: Any = None
    ) -> None:
        """Abort the run, as ``Handle.abort`` does, with an async session."""
        await self._host.off_loop(
            "abort", lambda **given: self._handle.abort(reason, actor=actor, **given), session
        )


def _has_result(seen: Sighting) -> bool:
    return seen.update.status == "completed" and not seen.outcome.is_erased


def _is_ready(seen: Sighting) -> bool:
    return seen.update.ready


class _Wait:
    """The deadline of one ``get`` or ``watch``, and what it has seen."""

    def __init__(self, handle: Handle[Any], timeout: times.Delay | None) -> None:
        self._handle, self._began = handle, time.monotonic()
        self._timeout = None if timeout is None else times.duration(timeout, "timeout")
        self._last: Update | None = None

    @property
    def left(self) -> float | None:
        if self._timeout is None:
            return None
        spent = 0 if self._last is None else time.monotonic() - self._began
        return max(self._timeout.total_seconds() - spent, 0)

    @property
    def watched(self) -> RunRef:
        return self._handle._wanted._replace(is_watched=True, was_seen=self._last is not None)

    @property
    def goes_on(self) -> bool:
        return self._last is None or not (self._last.ready or self.left == 0)

    def is_news(self, seen: Sighting) -> bool:
        return seen.update != self._last

    def note(self, seen: Sighting) -> Update:
        self._last = seen.update
        return deepcopy(seen.update)

    def passed(self, seen: Sighting | None) -> Sighting:
        if seen is None:
            raise TimeoutError(f"{self._handle!r} had no result in time. Its run goes on.")
        return seen
