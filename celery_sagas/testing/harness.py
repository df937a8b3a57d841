"""``Harness``: the production engine on a virtual clock, with no broker or worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime
from typing import Any, TypeVar, cast, overload

import sqlalchemy as sa

from celery_sagas.api import codec, times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import Workflow, WorkflowState
from celery_sagas.broker.following import FollowedTasks
from celery_sagas.endpoint import Sagas
from celery_sagas.full_store import FullStore
from celery_sagas.instances.exports import Export
from celery_sagas.instances.models import Instance
from celery_sagas.instances.replaying import awaited_results
from celery_sagas.runtime import Runtime
from celery_sagas.store.database import Database
from celery_sagas.testing import loading, parts, views
from celery_sagas.testing.databases import open_database
from celery_sagas.testing.driver import Driver, VirtualClock
from celery_sagas.testing.given import GivenTimeout, start_from
from celery_sagas.testing.recorder import PublishedTask, Recorder, Report

_M = TypeVar("_M", bound=Message)
_S = TypeVar("_S", bound=Saga)

_LINES_ON_FAILURE = 60


class Harness:
    """Runs sagas and workflows inside a test, on a virtual clock, with no worker and no broker.

    Give it saga classes, workflows and handler functions, or a ``Sagas`` object. Inside ``with``,
    that object's own methods go to the harness, and a command that nothing handles or routes is an
    error. If you give classes, a message that a handler sends needs no receiver. Other keywords are
    settings, such as ``sagas_retry_delays``.

    A workflow's ``delay`` goes to the harness, and waiting on its handle lets time pass. The
    harness has ``send``, ``publish``, ``ask``, ``find``, ``instances`` and ``limits``, as ``Sagas``
    does. It also has ``timeouts``, ``calls`` and ``failed``, which can be read as lists too.
    ``harness.sagas`` has the other methods. ``harness.instances.get`` still shows an instance that
    ended longer ago than its retention.

    A handler's exception is raised into the test after the immediate retries. With
    ``raise_errors=False``, the delayed retries follow as time advances, and then the message goes
    to the failed list. ``EndlessLoop`` is raised after ``max_steps`` messages in one call, or after
    a tenth as many that each cause the next with no time passing.

    The database is in memory, unless you give the test's SQLAlchemy ``session``, or the URL or
    engine of a throwaway ``database``. Each message has a transaction of its own, whatever
    ``sagas_batch_size`` is. With ``session``, messages are handled when that session commits.
    Handlers share its connection, so commit before you advance the clock, or a rollback undoes
    their work too. Missing saga tables are created inside the transaction. On MySQL, call
    ``sagas.migrate()`` beforehand.
    """

    def __init__(
        self,
        *sagas_and_handlers: parts.UnderTest,
        now: datetime | None = None,
        raise_errors: bool = True,
        max_steps: int = 10_000,
        session: Any = None,
        database: Database | sa.Engine | sa.URL | str | None = None,
        **settings: Any,
    ) -> None:
        self._endpoint = endpoint = parts.endpoint_in(sagas_and_handlers)
        start = times.utc_now().replace(microsecond=0) if now is None else now
        self._clock = clock = VirtualClock(times.instant(start, "now"))
        # Where the clock began, if the test did not choose that.
        self._unset_at = start if now is None else None
        checked = parts.settings_for(endpoint, settings)
        registry = parts.registry_for(endpoint, sagas_and_handlers)
        self._recorder = recorder = Recorder(
            endpoint or self, registry, checked, clock, parts.app_of(endpoint)
        )
        self._runtime = runtime = Runtime(
            checked,
            registry,
            FollowedTasks(parts.app_of(endpoint)),
            recorder,
            open_database(database, session),
            recorder,
            clock,
            # Real time would size batches differently in each run, and stop a debugger.
            stopwatch=lambda: 0.0,
            new_store=FullStore,
            awaited_results=awaited_results,
            rehearses=True,
        )
        self._driver = driver = Driver(runtime, recorder, clock)
        driver.raise_errors, driver.max_steps = raise_errors, max_steps
        driver.lacks_receivers = endpoint is None
        recorder.on_wake, runtime.pass_time = driver.woken, driver.wait
        self._exits = ExitStack()
        if runtime.database is not database:
            self._exits.callback(runtime.database.close)
        # The rest of the API of Sagas, such as send_many and schedule, on this harness.
        self.sagas = Sagas()
        self.sagas._parts.stand_in(runtime)
        self._exits.callback(self.sagas._host.retire)
        self.send, self.publish = self.sagas.send, self.sagas.publish
        self.ask, self.find, self.instances = self.sagas.ask, self.sagas.find, driver.instances
        self.calls, self.limits = views.Calls(runtime), self.sagas.limits
        self.timeouts, self.failed = views.Timeouts(runtime), views.Failures(runtime)

    def __enter__(self) -> Harness:
        if self._endpoint is not None:
            self._exits.callback(
                self._endpoint._parts.stand_in, self._endpoint._parts.stand_in(self._runtime)
            )
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and (text := self.timeline(_LINES_ON_FAILURE)):
            # What add_note does from Python 3.11. pytest shows notes on 3.10 too.
            vars(error).setdefault("__notes__", []).append(f"\nSaga timeline (UTC):\n{text}")
        self.close()

    def close(self) -> None:
        """Close the harness. Leaving its ``with`` block does the same."""
        self._exits.close()

    # Time

    @property
    def now(self) -> datetime:
        """The virtual clock. It starts at the present, unless ``now=`` was given."""
        return self._clock.now

    def advance(self, duration: times.Delay) -> None:
        """Let time pass. What falls due is handled in order, each at its own time."""
        __tracebackhide__ = True
        self.advance_to(self.now + times.duration(duration, "duration"))

    def advance_to(self, moment: datetime) -> None:
        """Let time pass until ``moment``, as ``advance`` does."""
        __tracebackhide__ = True
        moment = times.instant(moment, "moment")
        if moment < self.now:
            raise InvalidArgument(
                f"The clock is at {self.now.isoformat()} and cannot go back to "
                f"{moment.isoformat()}. Start it earlier with Harness(now=...)."
            )
        self._driver.run_until(moment)

    def run(self) -> None:
        """Handle the messages that are ready.

        Call it only if the test's transaction never commits.
        """
        __tracebackhide__ = True
        self._driver.run_until(self.now)

    def outage(self, duration: times.Delay) -> AbstractContextManager[None]:
        """Stop the workers for that long from now. Messages are stored, and nothing is handled.

        Used in a ``with`` statement, it advances to the end of the outage after the block.
        """
        end = self.now + times.duration(duration, "duration")
        if end < self.now:
            raise InvalidArgument(f"An outage cannot last {duration}. Give a positive length.")
        self._driver.down_until = max(end, self._driver.down_until or end)
        self._recorder.note("the workers are down")
        return self._then_advance_to(end)

    # Arranging

    def given(self, saga: Saga, *timeouts: GivenTimeout) -> None:
        """Store a saga object as a live instance, so that the test starts from that state.

        Each of ``timeouts`` is ``(message, time or delay)``, or ``(message, time or delay, name)``.
        """
        start_from(self._runtime, saga, timeouts)

    def load(self, export: bytes) -> Instance:
        """Load an instance that ``sagas.instances.export`` saved, as it stood then, and return it.

        Its unfinished calls are published again for stubs to answer, and its waiting messages are
        handled. Unless ``now=`` was given or the harness has been used, the clock is set to the
        time of the export.
        """
        __tracebackhide__ = True
        opened = Export.load(export)
        if self._unset_at == self.now and not self.timeline():
            self._clock.now = opened.at
        self._unset_at = None
        if any(job.is_cancelled and not job.has_ended for job in opened.tasks):
            self._driver.stubs.expiries.append(self.now)
        with self._driver.paused():
            address = loading.load(self._runtime, opened)
        loaded = self.instances.get(*address)
        self._driver.woken()
        return cast(Instance, loaded)

    def stub(
        self,
        task: Any,
        *,
        returns: Any = None,
        raises: BaseException | type[BaseException] | None = None,
        after: times.Delay = 0,
    ) -> None:
        """Answer waiting and future calls of a task, each that long ``after`` it was made.

        ``task`` is a task or its name. A function given as ``returns`` is called with the task's
        arguments, and may raise. A Celery task given there runs with the call's id, and its own
        retries happen at once. A later stub replaces an earlier one, and a call with no stub waits.

        The members of a chain or chord run in Celery's order and pass their results on, and
        ``after`` counts from each one's turn. A member with no stub is passed over if a later one
        has a stub.

        A stub that is cancelled before its ``after`` has passed sees ``cancelled()``. If it or the
        task is ``async def``, it gets ``CancelledError`` at once. An enqueued task is run only if
        it has a stub when it is published.

        A real task runs when its ``after`` has passed. A handle that is being watched then yields
        each ``update_state`` that the task made, up to the last 100.
        """
        __tracebackhide__ = True
        self._driver.stubs.add(task, returns, raises, times.duration(after, "after"))
        self._driver.woken()

    def lose(self, task: Any, *, times: int = 1) -> None:
        """Simulate the death of the worker during the next ``times`` runs of a task.

        The task runs again when its lease has run out, ``sagas_call_lease`` later.
        """
        __tracebackhide__ = True
        self._driver.stubs.lose(task, times)
        self._driver.woken()

    # Looking

    def messages(self, cls: type[_M] = Message) -> list[_M]:  # type: ignore[assignment]
        """Return every sent or published message of that class or a subclass, oldest first."""
        return self._decoded([(sent.type, sent.body) for sent in self._recorder.sent], cls)

    @overload
    def state(self, cls: type[_S], key: object) -> _S | None: ...
    @overload
    def state(self, cls: Workflow[..., Any], key: object) -> WorkflowState | None: ...
    def state(self, cls: Any, key: object) -> Saga | None:
        """Return a copy of a saga's state, or None if the saga has not started or has ended."""
        return cast("Saga | None", self.sagas.state(cls, key))

    @property
    def tasks(self) -> list[PublishedTask]:
        """The tasks that were enqueued or called.

        To run one, give its arguments to its ``apply``.
        """
        return list(self._recorder.tasks)

    @property
    def held(self) -> list[Message]:
        """Messages that wait for their saga to start."""
        rows = views.unfinished(self._runtime)
        return self._decoded(
            [(row.type, row.body) for row in rows if row.held and row.kind == "share"], Message
        )

    @property
    def reports(self) -> list[Report]:
        """The reports about timeouts that were published for a monitor."""
        return list(self._recorder.reports)

    @property
    def engine(self) -> sa.Engine:
        """The SQLAlchemy engine, for making and reading the tables that handlers write to."""
        return self._runtime.database.engine

    def timeline(self, last: int | None = None) -> str:
        """Return what has happened as text, with a line for each event."""
        return self._recorder.timeline.text(last)

    def _decoded(self, stored: list[tuple[str, bytes]], base: type[_M]) -> list[_M]:
        if not (isinstance(base, type) and issubclass(base, Message)):
            raise InvalidArgument(f"messages takes a message class, not {base!r:.100}.")
        classes = {name: views.class_named(self._runtime, name, base) for name in dict(stored)}
        found = [codec.load(cls, body) for name, body in stored if (cls := classes[name])]
        return cast("list[_M]", found)

    @contextmanager
    def _then_advance_to(self, end: datetime) -> Iterator[None]:
        yield
        self.advance_to(max(end, self.now))
