"""``Sagas``: one endpoint, put together on a Celery app."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, cast

from celery_sagas import integrations, signals
from celery_sagas.engine import callers
from celery_sagas.engine.failed_list import FailedList
from celery_sagas.engine.logs import tag_records
from celery_sagas.engine.pump import Pump
from celery_sagas.engine.runtime import Runtime
from celery_sagas.engine.timeout_list import TimeoutList
from celery_sagas.model import times
from celery_sagas.model.context import Context, Signature
from celery_sagas.model.discovery import sagas_in
from celery_sagas.model.errors import ConfigurationError, InvalidArgument
from celery_sagas.model.limits import check_name
from celery_sagas.model.message import Message
from celery_sagas.model.registry import Middleware, Registry
from celery_sagas.model.saga import Saga
from celery_sagas.model.settings import Settings
from celery_sagas.store import schema
from celery_sagas.store.database import Database
from celery_sagas.transport.bootsteps import WorkerSetup
from celery_sagas.transport.config import settings_of
from celery_sagas.transport.eager import EagerAwareListener, EagerAwarePublisher
from celery_sagas.transport.publisher import BrokerPublisher
from celery_sagas.transport.reports import Reporter
from celery_sagas.transport.signatures import CeleryTasks
from celery_sagas.transport.tasks import register_tasks

if TYPE_CHECKING:
    from sqlalchemy import Engine

_S = TypeVar("_S", bound=Saga)
_H = TypeVar("_H", bound=Callable[[Any, Context], None])
_W = TypeVar("_W", bound=Middleware)

_ATTRIBUTE = "_celery_sagas"


def sagas_of(app: Any) -> Sagas | None:
    """The endpoint on a Celery app, if it has one."""
    return cast("Sagas | None", getattr(app, _ATTRIBUTE, None))


class Sagas:
    """Gives a Celery app sagas. Settings are read, and the database is reached, on first use."""

    # Whether it may become one endpoint with another Sagas object on the same app.
    _shares_app = False

    def __init__(self, app: Any = None, *, engine: Engine | None = None) -> None:
        # Set by an integration: the database to use when there is neither an engine nor a URL.
        self.framework_database: Callable[[], Database | None] = lambda: None
        self._integrations = integrations.Integrations()
        self._find_app: Callable[[], Any] | None = None
        self._app: Any = None
        self._engine = engine
        self._registry = Registry()
        self._lock = threading.RLock()
        self._settings: Settings | None = None
        self._modules_loaded = False
        self._runtime: Runtime | None = None
        self._pump: Pump | None = None
        self._stand_in: Runtime | None = None
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Any, *, engine: Engine | None = None) -> None:
        """Attach to a Celery or Flask app. An app factory may do so again, with a new app."""
        self._engine = engine or self._engine
        if integrations.adopt(self, app):
            return
        if not hasattr(app, "steps"):
            raise ConfigurationError(
                f"Sagas needs a Celery or Flask app, not {type(app).__name__}."
            )
        if (other := sagas_of(app)) is not None and vars(other) is not vars(self):
            self._become(other)
        with self._lock:
            self._reset(app)
            if sagas_of(app) is None:
                setattr(app, _ATTRIBUTE, self)
                register_tasks(app, self)
                self._worker_setup = WorkerSetup(app, self)

    def init_later(self, find_app: Callable[[], Any]) -> None:
        """Attach on first use, to the Celery app that the function then returns."""
        with self._lock:
            self._reset(None)
            self._find_app = find_app

    def _reset(self, app: Any) -> None:
        self.close()
        self._settings = self._runtime = self._pump = None
        self._app, self._modules_loaded = app, False
        self._integrations = integrations.Integrations()

    def _become(self, other: Sagas) -> None:
        if not (self._shares_app or other._shares_app):
            raise ConfigurationError(
                f"{other.app!r} already has a Sagas object. An app is one endpoint: import that "
                "object."
            )
        other._registry.absorb(self._registry)
        other._engine = self._engine or other._engine
        # Modules may have imported either object, so both must stay, with one state.
        self.__dict__ = vars(other)

    # Declaring

    def register(self, saga: type[_S], /, *more: type[Saga]) -> type[_S]:
        """Register saga classes. It also works as a class decorator."""
        self._registry.add_saga(saga)
        for each in more:
            self._registry.add_saga(each)
        return saga

    def handler(self, function: _H) -> _H:
        """Register a handler that has no saga. Its annotation says which messages it takes."""
        self._registry.add_handler(function)
        return function

    def middleware(self, function: _W) -> _W:
        """Register ``function(message, ctx, call_next)`` to run around each message."""
        self._registry.add_middleware(function)
        return function

    # Sending

    def send(
        self,
        message: Message,
        *,
        session: Any = None,
        message_id: str | None = None,
        to: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Store a message for ``to``, else for its route, else for here. Returns its id."""
        due = times.when(at, delay)
        return callers.post(
            self.runtime, session, lambda sender: sender.send(message, to, due, headers, message_id)
        )

    def send_many(
        self,
        messages: Iterable[Message],
        *,
        session: Any = None,
        message_ids: Sequence[str | None] | None = None,
        to: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Store all of the messages in one transaction, or none of them."""
        if isinstance(messages, Message):
            raise InvalidArgument("send_many takes a list of messages. For one, use send.")
        due, batch = times.when(at, delay), list(messages)
        ids = [None] * len(batch) if message_ids is None else list(message_ids)
        if len(ids) != len(batch):
            raise InvalidArgument(f"There are {len(batch)} messages but {len(ids)} message_ids.")
        return callers.post(
            self.runtime, session, lambda sender: sender.send_many(batch, to, due, headers, ids)
        )

    def publish(
        self,
        message: Message,
        *,
        session: Any = None,
        message_id: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Store an event for this endpoint's receivers and every endpoint in its route."""
        due = times.when(at, delay)
        return callers.post(
            self.runtime, session, lambda sender: sender.publish(message, due, headers, message_id)
        )

    def enqueue(self, signature: Signature, *, session: Any = None) -> str:
        """Publish a Celery task if the transaction commits. Returns the task id."""
        return callers.post(self.runtime, session, lambda sender: sender.enqueue(signature))

    def schedule(
        self,
        signature: Signature,
        *,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        key: str | None = None,
        session: Any = None,
    ) -> str:
        """Keep a task in the database until it is due. A pending ``key`` is replaced."""
        due = times.when(at, delay)
        return callers.post(
            self.runtime, session, lambda sender: sender.enqueue(signature, due, key)
        )

    def unschedule(self, key: str, *, session: Any = None) -> bool:
        """Returns False if no task with that key was still waiting."""
        check_name("A schedule's key", key)
        return callers.in_unit(
            self.runtime, session, lambda unit: unit.mail.unschedule(key, unit.store)
        )

    # Looking and operating

    def state(self, cls: type[_S], key: object) -> _S | None:
        """A copy of a saga's state, or None if it has not started or has completed."""
        return cast("_S | None", callers.state(self.runtime, cls, key))

    @property
    def timeouts(self) -> TimeoutList:
        return TimeoutList(self.runtime)

    @property
    def failed(self) -> FailedList:
        return FailedList(self.runtime)

    def migrate(self) -> None:
        """Create or upgrade the tables. It is safe to run again, or twice at once."""
        schema.migrate(self.runtime.database)

    def close(self) -> None:
        """Close this process's connections and stop its thread. Later use opens them again."""
        if self._runtime is not None:
            self._runtime.publisher.close()
            self._runtime.database.close()

    # The parts, for the command line, the test kit and framework integrations

    def stand_in(self, runtime: Runtime | None) -> Runtime | None:
        """Use a test's runtime, or with None our own again. Returns the previous stand-in."""
        previous, self._stand_in = self._stand_in, runtime
        return previous

    @property
    def has_app(self) -> bool:
        return self._app is not None or self._find_app is not None

    @property
    def app(self) -> Any:
        if self._app is None and self._find_app is not None:
            with self._lock:
                if self._app is None:
                    self.init_app(self._find_app())
        if self._app is None:
            raise ConfigurationError("This Sagas has no Celery app yet. Call init_app(app) first.")
        return self._app

    @property
    def settings(self) -> Settings:
        if self._stand_in is not None:
            return self._stand_in.settings
        if self._settings is None:
            self._settings = settings_of(self.app)
        self._integrate()
        return self._settings

    @property
    def registry(self) -> Registry:
        with self._lock:
            if self.has_app and not self._modules_loaded:
                for module in settings_of(self.app).modules:
                    for saga in sagas_in(module):
                        self._registry.add_saga(saga)
                self._modules_loaded = True
                self._integrate()
        return self._registry

    @property
    def runtime(self) -> Runtime:
        # Reading them attaches to the app, and to libraries that were imported since.
        self.settings  # noqa: B018
        if self._stand_in is not None:
            return self._stand_in
        if self._runtime is None:
            with self._lock:
                self._runtime = self._runtime or self._build_runtime()
        return self._runtime

    @property
    def pump(self) -> Pump:
        runtime = self.runtime
        with self._lock:
            if self._pump is None or self._pump.runtime is not runtime:
                self._pump = Pump(runtime)
            return self._pump

    def _integrate(self) -> None:
        if self._integrations.any_ready():
            with self._lock:
                self._integrations.attach_ready(self)

    def _build_runtime(self) -> Runtime:
        app, settings = self.app, self.settings
        tag_records()
        self._reporter = Reporter(settings) if settings.report_timeouts else None
        if self._reporter:
            signals.timeout_changing.connect(self._report, sender=self)
        return Runtime(
            settings,
            self.registry,
            self._open_database(),
            EagerAwarePublisher(app, self, BrokerPublisher(app, settings.endpoint)),
            CeleryTasks(app),
            EagerAwareListener(self),
        )

    def _report(self, **arguments: Any) -> None:
        # A stand-in has its own settings, and so its own reporter.
        if self._reporter and self._stand_in is None:
            self._reporter.report(**arguments)

    def _open_database(self) -> Database:
        source = self._engine or self.settings.database_url
        return (None if source else self.framework_database()) or Database(source)
