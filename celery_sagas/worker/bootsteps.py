"""Fitting into a Celery worker: its queues, the dispatcher and the satellite."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.utils.text import str_to_list

from celery_sagas.api.errors import SagasError
from celery_sagas.api.settings import Settings
from celery_sagas.broker import clocks, patches, strays
from celery_sagas.broker.events import TaskEvents
from celery_sagas.broker.link import queue_named
from celery_sagas.broker.satellite import Satellite
from celery_sagas.broker.threads import Supervised, fork_gate
from celery_sagas.worker import startup
from celery_sagas.worker.dispatcher import Dispatcher
from celery_sagas.worker.dropped import DroppedTasks
from celery_sagas.worker.leases import Leases
from celery_sagas.worker.logs import quieten_wake_ups
from celery_sagas.worker.pool import PoolProcess
from celery_sagas.worker.renewer import LeaseRenewer
from celery_sagas.worker.tasks import Host, refuse_result
from celery_sagas.worker.tracing import follow_tasks
from celery_sagas.worker.watchdog import stop_watching


class WorkerSetup:
    """Chooses a worker's queues, hooks its tasks, and starts and stops our threads.

    The endpoint holds this object, since Celery's signals keep only weak references.
    """

    def __init__(self, app: Any, host: Host, events: TaskEvents) -> None:
        self._app = app
        self._events = events
        self._host = host
        self._options: dict[str, Any] | None = None
        self._serving = False
        self._warms_children = False
        self._has_satellite = False
        self._threads: list[Any] = []
        self._leases: Leases | None = None
        self._renewer_threads = 0
        self._is_prepared = False
        self._dropped = DroppedTasks(app, host)
        app.steps["worker"].add(_worker_step(self))
        app.steps["consumer"].add(_consumer_step(self))
        signals.celeryd_init.connect(self._before_queues)
        signals.worker_process_init.connect(self._in_child)
        signals.worker_process_shutdown.connect(self._before_child_exits)
        signals.worker_shutdown.connect(self._after_pool)

    def prepare(self, worker: Any) -> None:
        # A wake-up counts towards these limits, so a process could be used up by its own.
        self._warms_children = not (worker.max_tasks_per_child or worker.max_memory_per_child)
        try:
            self._serving = self._choose_queues(self._host.settings)
            if self._serving:
                startup.check_worker(self._app, self._host.runtime)
                clocks.answer_for_clock()
                quieten_wake_ups()
        except SagasError as error:
            raise SystemExit(f"celery-sagas: {type(error).__name__}: {error}") from error
        startup.include_app_module(worker)
        self._follow_tasks(self._app)
        if self._leases:
            runtime = self._host.runtime
            self._host.renewer = LeaseRenewer(
                self._app,
                runtime,
                worker.hostname,
                serves=self._serving,
                has_satellite=self._has_satellite,
            )
            # Before the first task arrives, so that it is known whether there is a database.
            with suppress(Exception):
                self._host.renewer.check_in(runtime)

    def prepare_consumer(self, consumer: Any) -> None:
        if self._serving:
            runtime = self._host.runtime
            wake = partial(runtime.publisher.wake, outbox=True)
            strays.screen_consumer(consumer, runtime, wake, partial(refuse_result, runtime))
        if self._leases:
            patches.survive_second_close(consumer)
            patches.watch_unreadable_tasks(consumer, partial(self._dropped.unreadable, consumer))

    def start(self) -> None:
        if self._threads:
            return
        if renewer := self._host.renewer:
            self._threads = renewer.threads()
            self._renewer_threads = len(self._threads)
        if self._serving:
            self._start_serving()
        for thread in self._threads:
            thread.start()

    def _start_serving(self) -> None:
        self._warms_children = False
        runtime = self._host.runtime
        dispatching = _dispatching(Dispatcher(runtime))
        self._threads.append(Supervised("dispatcher", dispatching, runtime.database.release))
        if self._has_satellite:
            satellite = Satellite(self._app, runtime, self._host.loop.handle_claimed)
            self._threads.append(Supervised("satellite", satellite.turn, satellite.close))
        # This also connects, so that the first timeout does not pay for that.
        runtime.publisher.wake()

    def stop(self, *, but: int = 0) -> None:
        while len(self._threads) > but:
            self._threads.pop().stop()

    def stop_serving(self) -> None:
        """Stop the dispatcher and the satellite. Leases are renewed until the pool has finished."""
        self.stop(but=self._renewer_threads)

    def _follow_tasks(self, app: Any) -> None:
        self._is_prepared, self._leases = True, None
        # A worker that only runs tasks needs no database.
        with suppress(SagasError, ImportError):
            self._leases = Leases(self._host.runtime)
        with suppress(SagasError, ImportError):
            self._host.add_workflow_tasks(app)
        pool = None
        if self._leases:
            self._leases.runtime.runs_inline = not app.conf.task_always_eager
            pool = PoolProcess(app, self._host, self._leases, self._events)
        follow_tasks(app, pool)

    def _choose_queues(self, settings: Settings) -> bool:
        """Take the satellite's queue from Celery, which would drop its raw messages."""
        queues, endpoint, satellite = (
            self._app.amqp.queues,
            settings.endpoint,
            settings.satellite_queue,
        )
        options = self._options or {"queues": patches.has_queue_selection(self._app)}
        excluded = str_to_list(options.get("exclude_queues")) or ()
        wanted = [] if options.get("queues") else [endpoint, satellite]
        if satellite in queues.consume_from and not settings.satellite_only:
            wanted.append(endpoint)
        for name in set(wanted) - set(excluded):
            queues.select_add(queue_named(self._app, name))
        self._has_satellite = satellite in queues.consume_from
        queues.deselect([satellite])
        return self._has_satellite or endpoint in queues.consume_from

    def _before_queues(self, instance: Any, options: dict[str, Any], **_: Any) -> None:
        if instance.app is not self._app:
            return
        self._options = {name: options.get(name) for name in ("queues", "exclude_queues")}
        if not self._app.conf.task_create_missing_queues:
            # Otherwise -Q would refuse these names before any bootstep runs.
            settings = self._host.settings
            for name in (settings.endpoint, settings.satellite_queue):
                self._app.amqp.queues.add(queue_named(self._app, name))

    def _in_child(self, sender: Any = None, **_: Any) -> None:
        # A spawned process runs its tasks in an unpickled copy of the app.
        running = patches.current_app()
        if not self._is_prepared and running is not None and running.main == self._app.main:
            self._follow_tasks(running)
            patches.rebuild_tracers(running, str(sender or socket.gethostname()))
        # A process that was spawned, not forked, has none of its parent's log filters.
        quieten_wake_ups()
        if self._serving and self._warms_children:
            # This connects the pool's first processes, so that no message pays for that.
            self._host.runtime.publisher.wake()

    def _before_child_exits(self, **_: Any) -> None:
        """Let the wake-ups that its last task asked for go out, or that work waits for a poll."""
        if self._leases:
            self._host.runtime.publisher.close()

    def _after_pool(self, sender: Any, **_: Any) -> None:
        if self._leases and sender.app is self._app:
            self._leases.runtime.runs_inline = False
            self.stop()
            stop_watching()
            self._host.close()


def _dispatching(dispatcher: Dispatcher) -> Callable[[], float]:
    def turn() -> float:
        with fork_gate.working():
            return 0 if dispatcher.tick() else dispatcher.pause

    return turn


def _worker_step(setup: WorkerSetup) -> type:
    class SagaWorker(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.components:Pool",)

        def __init__(self, worker: Any, **options: Any) -> None:
            setup.prepare(worker)

        def start(self, worker: Any) -> None:
            setup.start()

        def stop(self, worker: Any) -> None:
            setup.stop_serving()

        terminate = stop

    return SagaWorker


def _consumer_step(setup: WorkerSetup) -> type:
    class SagaConsumer(bootsteps.Step):  # type: ignore[misc]
        def __init__(self, consumer: Any, **options: Any) -> None:
            setup.prepare_consumer(consumer)

    return SagaConsumer
