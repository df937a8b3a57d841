"""The thread in a worker's main process that renews its leases, and recovers those of others."""

import math
import os
import time
import weakref
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from celery import signals
from celery.worker import state

from celery_sagas.broker import callbacks
from celery_sagas.broker.threads import fork_gate
from celery_sagas.core.rows import WorkerRow, lease_id
from celery_sagas.features import jobs
from celery_sagas.runtime import Runtime
from celery_sagas.worker.leases import Leases, for_endpoint

_LONGEST_TICK, _LONGEST_BEAT = 0.25, 5.0
# A worker that has missed this many beats is taken for dead.
_MISSES = 4


class Death(NamedTuple):
    address: dict[str, Any]
    task_id: str
    text: str


class _Receipt(NamedTuple):
    lease: str
    at: float
    consumer: Any
    restarts: int

    @property
    def is_current(self) -> bool:
        """With its connection, a consumer drops the tasks that it has not started."""
        return bool(self.consumer.restart_count == self.restarts)


class Keeper:
    def __init__(self, app: Any, runtime: Runtime, leases: Leases, name: str, serves: bool) -> None:
        self._app = app
        self._runtime = runtime
        self._leases = leases
        self._name = name[:200]
        self._hostname = name
        self._serves = serves
        self._lease = runtime.settings.call_lease
        self._beat = min(self._lease / _MISSES, _LONGEST_BEAT)
        # Each called task that this worker has received.
        self._requests: dict[weakref.ref[Any], _Receipt] = {}
        self._marked: set[str] = set()
        self.deaths: deque[Death] = deque()
        self._renewed = -math.inf
        # Since when the database has answered every beat.
        self._steady_since = math.inf
        signals.task_received.connect(self._received)

    def turn(self) -> float:
        tick = min(self._beat / 2, _LONGEST_TICK)
        try:
            with fork_gate.working():
                self._record_deaths()
                self._renew(tick)
            return tick
        except Exception:
            self._steady_since = math.inf
            if not self._leases.reached:
                # This worker may be meant to run tasks only, with no way to the database.
                return self._beat
            raise

    def check_in(self, life: float | None = None) -> None:
        queues = {"queues": sorted(self._app.amqp.queues.consume_from)}
        with self._runtime.at_once() as store:
            now, life = store.now(), self._beat * _MISSES if life is None else life
            times = now, now + timedelta(seconds=life)
            store.jobs.check_in(
                WorkerRow(f"{self._name} {os.getpid()}", queues, self._serves, *times)
            )
        self._leases.reached = True

    def finish(self) -> None:
        """The broker gives what this worker has not started to another."""
        with suppress(Exception):
            if self._leases.reached:
                self._record_deaths()
                with self._runtime.at_once() as store:
                    store.jobs.let_go(self._hostname, sorted(self._marked))
                self.check_in(0)
        self._runtime.database.release()

    def _received(self, sender: Any, request: Any, **_: Any) -> None:
        address = callbacks.address_in(request.errbacks)
        if address and "job" in address and sender.app is self._app:
            lease = lease_id(address["job"], request.id)
            receipt = _Receipt(lease, time.monotonic(), sender, sender.restart_count)
            self._requests[weakref.ref(request)] = receipt

    def _renew(self, tick: float) -> None:
        now, (running, held) = time.monotonic(), self._in_hand(tick)
        is_beat = now >= self._renewed + self._beat
        if is_beat:
            self.check_in()
        else:
            running, held = set(), held - self._marked
        if running or held:
            with self._runtime.at_once() as store:
                length = timedelta(seconds=self._lease)
                store.jobs.extend(self._hostname, sorted(running), sorted(held), length)
        self._marked = held if is_beat else self._marked | held
        if not is_beat:
            return
        # After an outage, the others are given one lease period to renew theirs.
        late = time.monotonic() - self._renewed > self._lease * 0.6
        self._steady_since = time.monotonic() if late else min(self._steady_since, now)
        self._renewed = now
        if not (self._serves and now - self._steady_since >= self._lease):
            return
        while jobs.recover(self._runtime) and time.monotonic() < now + self._beat:
            pass

    def _in_hand(self, tick: float) -> tuple[set[str], set[str]]:
        """The leases of the tasks that run here, and of those that wait here unstarted.

        If this worker dies, Redis gives the second kind back only after its visibility timeout.
        """
        running, held, now = set(), set(), time.monotonic()
        for reference, receipt in list(self._requests.items()):
            request = reference()
            if request is not None and request in state.active_requests:
                running.add(receipt.lease)
            elif request is None or (
                request.acknowledged and request not in state.reserved_requests
            ):
                del self._requests[reference]
            elif request.time_start is None and now - receipt.at > tick and receipt.is_current:
                held.add(receipt.lease)
        return running, held

    def _record_deaths(self) -> None:
        while self.deaths:
            address, task_id, text = self.deaths[0]
            runtime = for_endpoint(self._runtime, address["endpoint"])
            if not (self._leases.reached and jobs.record_death(runtime, address["job"], task_id)):
                callbacks.send_failure(self._app, address, task_id, text)
            self.deaths.popleft()
