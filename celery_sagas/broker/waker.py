"""Publishing wake-ups and rings from a thread, so that no caller waits for the broker."""

import heapq
import os
import threading
import time
from collections.abc import Collection
from datetime import timedelta
from typing import Any, NamedTuple

from celery.utils.quorum_queues import detect_quorum_queues
from kombu.entity import TRANSIENT_DELIVERY_MODE
from kombu.serialization import registry

from celery_sagas.api.ids import new_id
from celery_sagas.api.times import utc_now
from celery_sagas.broker import bell
from celery_sagas.broker.link import Link
from celery_sagas.broker.threads import PATIENCE, fork_gate
from celery_sagas.engine.recovery import logger

WAKE_TASK = "celery_sagas.wake"

# The pause after a wake-up doubles while several are asked for in each. A lone message is announced
# at once, and a stream of them is handled in fewer, fuller batches.
_LEAST_GAP, _LONGEST_GAP = 0.005, 0.02
# With this many in the queue, a worker will look anyway...
_ENOUGH_QUEUED = 2
# ...unless they are other tasks that share the queue, so one goes out this often regardless.
_LONGEST_SILENCE = 1.0
# Looking at the queue costs as much as a wake-up, so after it was empty, this many go unchecked.
_UNCHECKED = 3
_IDLE_EXIT = 300.0


class _Work(NamedTuple):
    is_wanted: bool
    outbox: bool
    deadlines: list[float]
    rings: set[int]


class Waker:
    _pid: int
    _wanted: bool
    _outbox: bool

    def __init__(self, app: Any, queue: str) -> None:
        self._app = app
        self._queue = queue
        self._link = Link(app)
        self._reset()

    def wake(self, outbox: bool = False) -> None:
        if self._pid == os.getpid() and self._wanted and not outbox:
            self._is_stream = True
            return
        with self._lock():
            self._wanted = True
            self._outbox |= outbox
            self._alert()

    def wake_at(self, deadline: float) -> None:
        with self._lock():
            self._requested.append(deadline)
            self._alert()

    def ring(self, hashes: Collection[int]) -> None:
        with self._lock():
            self._rings.update(hashes)
            self._alert()

    def close(self) -> None:
        with self._lock():
            thread, self._closing = self._thread, True
            self._changed.notify()
        if thread is not None:
            thread.join(PATIENCE)
        self._closing = False

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._wanted = self._outbox = self._closing = self._is_stream = False
        self._requested: list[float] = []
        self._rings: set[int] = set()
        # Deadlines that we wait for ourselves, where ETA messages would starve other tasks.
        self._timers: list[float] = []
        self._can_ring = True
        self._last_sent, self._unchecked = 0.0, 0
        self._pid = os.getpid()

    def _lock(self) -> threading.Condition:
        if self._pid != os.getpid():
            self._reset()
        return self._changed

    def _alert(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="sagas-waker", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                # The interpreter is exiting or out of threads. The dispatcher will find the work.
                self._wanted, self._requested, self._rings = False, [], set()
                return
            self._thread = thread
        self._changed.notify()

    def _run(self) -> None:
        gap = _LEAST_GAP
        while work := self._next():
            try:
                with fork_gate.working(), self._link.using():
                    self._publish(*work)
            except Exception as error:
                logger.debug("A wake-up was not sent, so a dispatcher will send one: %s", error)
            self._is_stream = False
            time.sleep(gap)
            gap = min(2 * gap, _LONGEST_GAP) if self._is_stream else _LEAST_GAP

    def _next(self) -> _Work | None:
        """Wait for something to publish. None ends the thread."""
        with self._changed:
            wait = self._timers[0] - time.monotonic() if self._timers else _IDLE_EXIT
            self._changed.wait_for(lambda: self._has_work() or self._closing, wait)
            while self._timers and self._timers[0] <= time.monotonic():
                heapq.heappop(self._timers)
                self._wanted = True
            if self._has_work() or (self._timers and not self._closing):
                work = _Work(self._wanted, self._outbox, self._requested, self._rings)
                self._wanted, self._outbox, self._requested, self._rings = False, False, [], set()
                return work
            link, self._link, self._thread = self._link, Link(self._app), None
        link.close()
        return None

    def _has_work(self) -> bool:
        return bool(self._wanted or self._requested or self._rings)

    def _publish(self, wanted: bool, outbox: bool, deadlines: list[float], rings: set[int]) -> None:
        if deadlines and self._holds_etas():
            for deadline in deadlines:
                eta = utc_now() + timedelta(seconds=deadline - time.monotonic())
                self._send(False, eta=eta)
        else:
            for deadline in deadlines:
                heapq.heappush(self._timers, deadline)
        if wanted and self._is_needed():
            self._send(outbox)
            self._last_sent = time.monotonic()
        if rings and self._can_ring:
            self._ring(rings)

    def _ring(self, hashes: set[int]) -> None:
        try:
            bell.ring(self._link, self._queue, hashes)
        except Exception as error:
            # Each refusal would cost the wake-ups their connection.
            if bell.is_refusal(error):
                self._can_ring = False
                logger.warning("Answers are polled for, since they cannot be pushed: %s", error)
            raise

    def _is_needed(self) -> bool:
        if time.monotonic() - self._last_sent > _LONGEST_SILENCE:
            return True
        if self._unchecked:
            self._unchecked -= 1
            return True
        depth = self._link.depth(self._queue)
        self._unchecked = 0 if depth else _UNCHECKED
        return depth < _ENOUGH_QUEUED

    def _holds_etas(self) -> bool:
        conf = self._app.conf
        return not (
            conf.get("worker_eta_task_limit")
            or conf.get("worker_disable_prefetch")
            or (
                self._link.driver == "amqp"
                and conf.get("task_create_missing_queue_type") == "quorum"
            )
            or detect_quorum_queues(self._app, self._link.driver)[0]
        )

    def _send(self, outbox: bool, **options: Any) -> None:
        self._link.declare(self._queue, consumed=True)
        self._link.send_task(
            self._queue,
            WAKE_TASK,
            new_id(),
            (outbox,),
            serializer=_accepted_serializer(self._app.conf),
            delivery_mode=TRANSIENT_DELIVERY_MODE,
            **options,
        )


def _accepted_serializer(conf: Any) -> str:
    """The app's ``task_serializer``, unless that is only for other apps' workers to read."""
    accepted = [registry.type_to_name.get(each, each) for each in conf.accept_content or ()]
    usable = (name for name in (conf.task_serializer, "json", *accepted) if name in accepted)
    return str(next(usable, conf.task_serializer))
