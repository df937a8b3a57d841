"""An endpoint's parts, each built on first use.

The command line, the test kit and the framework integrations reach them as ``sagas._parts``.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celery_sagas import signals
from celery_sagas.api.discovery import sagas_in
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.registry import Registry
from celery_sagas.api.settings import Settings
from celery_sagas.broker.config import settings_of
from celery_sagas.broker.events import TaskEvents
from celery_sagas.broker.following import FollowedTasks
from celery_sagas.broker.publisher import BrokerPublisher
from celery_sagas.broker.reports import Reporter
from celery_sagas.full_store import FullStore
from celery_sagas.instances.replaying import awaited_results
from celery_sagas.integrations import Integrations
from celery_sagas.runtime import Runtime
from celery_sagas.store.database import Database
from celery_sagas.worker.bootsteps import WorkerSetup
from celery_sagas.worker.eager import EagerAwareListener, EagerAwarePublisher
from celery_sagas.worker.logs import tag_records
from celery_sagas.worker.loop import Loop
from celery_sagas.worker.renewer import LeaseRenewer
from celery_sagas.worker.tasks import register_tasks
from celery_sagas.worker.workflow_tasks import tasks_of


class Assembly:
    """Holds an endpoint's settings, registry, runtime and loop, and builds each on first use."""

    def __init__(self, owner: object, engine: Any) -> None:
        """``owner`` is the ``Sagas`` object, which signals and integrations are given."""
        self.owner = owner
        self.engine = engine
        # What has been registered so far. ``registry`` adds the modules in ``sagas_modules``.
        self.declared = Registry()
        # Set by an integration: the database to use when there is neither an engine nor a URL.
        self.framework_database: Callable[[], Database | None] = lambda: None
        self.bound_app: Any = None
        self.renewer: LeaseRenewer | None = None
        self._bind_now: Callable[[], None] | None = None
        self._integrations = Integrations()
        self._lock = threading.RLock()
        self._settings: Settings | None = None
        self._modules_loaded = False
        self._runtime: Runtime | None = None
        self._loop: Loop | None = None
        self._stand_in: Runtime | None = None

    def bind(self, app: Any) -> None:
        with self._lock:
            self.close()
            self._settings = self._runtime = self._loop = None
            self.bound_app, self._modules_loaded = app, False
            self._integrations = Integrations()

    def bind_later(self, bind_now: Callable[[], None]) -> None:
        with self._lock:
            self.bind(None)
            self._bind_now = bind_now

    def bind_if_waiting(self) -> None:
        if self.bound_app is None and self._bind_now is not None:
            with self._lock:
                if self.bound_app is None:
                    self._bind_now()

    def install(self, app: Any) -> None:
        """Give the app our tasks and bootsteps."""
        register_tasks(app, self)
        tasks = tasks_of(app)
        tasks.declared, tasks.runtime = lambda: self.declared, lambda: self.runtime
        self._task_events = TaskEvents(app)
        self._worker_setup = WorkerSetup(app, self, self._task_events)

    def add_workflow_tasks(self, app: Any) -> None:
        tasks_of(app).add_all(self.registry)

    def stand_in(self, runtime: Runtime | None) -> Runtime | None:
        """Use a test's runtime, or with None our own again. Returns the previous stand-in."""
        previous, self._stand_in = self._stand_in, runtime
        return previous

    def close(self) -> None:
        if self._runtime is not None:
            self._runtime.publisher.close()
            self._runtime.database.close()

    @property
    def standing_in(self) -> Runtime | None:
        return self._stand_in

    @property
    def has_app(self) -> bool:
        return self.bound_app is not None or self._bind_now is not None

    @property
    def is_built(self) -> bool:
        return self._runtime is not None or self._stand_in is not None

    @property
    def app(self) -> Any:
        self.bind_if_waiting()
        if self.bound_app is None:
            raise ConfigurationError("This Sagas has no Celery app yet. Call init_app(app) first.")
        return self.bound_app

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
                        self.declared.add_saga(saga)
                self._modules_loaded = True
        if self._modules_loaded:
            self._integrate()
        return self.declared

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
    def loop(self) -> Loop:
        runtime = self.runtime
        with self._lock:
            if self._loop is None or self._loop.runtime is not runtime:
                self._loop = Loop(runtime)
            return self._loop

    def _integrate(self) -> None:
        if self._integrations.any_ready():
            with self._lock:
                self._integrations.attach_ready(self.owner)

    def _build_runtime(self) -> Runtime:
        app, settings = self.app, self.settings
        tag_records()
        self._reporter = Reporter(settings) if settings.report_timeouts else None
        if self._reporter:
            signals.timeout_changing.connect(self._report, sender=self.owner)
        listener = EagerAwareListener(self.owner, self.registry, self)
        listener.observers.append(partial(self._task_events.report, settings))
        return Runtime(
            settings,
            self.registry,
            FollowedTasks(app),
            listener,
            self._open_database(),
            EagerAwarePublisher(app, self, BrokerPublisher(app, settings.endpoint)),
            new_store=FullStore,
            awaited_results=awaited_results,
        )

    def _report(self, **arguments: Any) -> None:
        # A stand-in has its own settings, and so its own reporter.
        if self._reporter and self._stand_in is None:
            self._reporter.report(**arguments)

    def _open_database(self) -> Database:
        source = self.engine or self.settings.database_url
        return (None if source else self.framework_database()) or Database(source)
