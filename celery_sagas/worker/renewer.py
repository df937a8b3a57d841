"""A worker's main process: renewing its leases, and recovering the tasks that others have lost."""

import math
import os
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from celery import signals
from celery.exceptions import WorkerLostError
from celery.worker import state

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.broker import callbacks
from celery_sagas.broker.link import Link
from celery_sagas.broker.threads import Supervised, fork_gate
from celery_sagas.broker.waker import WAKE_TASK
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.reports import Failure
from celery_sagas.engine.rows import WorkerRow
from celery_sagas.runtime import Runtime
from celery_sagas.tasks import inline, losses, runs
from celery_sagas.tasks.isolation import reporting
from celery_sagas.tasks.leases import LeaseRows
from celery_sagas.tasks.runs import Run
from celery_sagas.worker import green
from celery_sagas.worker.leases import for_endpoint
from celery_sagas.worker.tickets import TICKET, Ticket, run_of, ticket_for

_LONGEST_TICK, _LONGEST_BEAT = 0.25, 5.0
# A worker that has missed this many beats is taken for dead.
_MISSES = 4
_MOST_UNREADABLE = 1000


class _Receipt(NamedTuple):
    run: Run
    ticket: Ticket
    at: float
    consumer: Any
    restarts: int

    @property
    def is_current(self) -> bool:
        """With its connection, a consumer drops the tasks that it has not started."""
        return bool(self.consumer.restart_count == self.restarts)


class _Stop(NamedTuple):
    """A run that ended where only the main process could see it."""

    run: Run
    failure: Failure
    is_death: bool


class LeaseRenewer:
    def __init__(
        self, app: Any, runtime: Runtime, name: str, *, serves: bool, has_satellite: bool = False
    ) -> None:
        self._app = app
        self._runtime = runtime
        self._name = name[:200]
        self._serves = serves
        # Celery does not know of this queue, which a thread of ours reads.
        self._own_queues = [runtime.settings.satellite_queue] if has_satellite else []
        # Whether this worker is known to have the database. Only then does a task wait for it.
        self._has_database = serves
        self._lease = runtime.settings.call_lease
        self._beat = min(self._lease / _MISSES, _LONGEST_BEAT)
        self._tick = min(self._beat / 2, _LONGEST_TICK)
        # Each followed task that this worker has received.
        self._requests: dict[weakref.ref[Any], _Receipt] = {}
        # By their ids: the wake-ups, each with the ticket for its inline calls; and the tokens of
        # those whose processes have died.
        self._wake_ups: dict[str, tuple[weakref.ref[Any], Ticket]] = {}
        self._dead: deque[str] = deque()
        self._marked: set[str] = set()
        self._stops: deque[_Stop] = deque()
        # A task that is forgotten here is found to be lost, and then comes again.
        self._unreadable: deque[tuple[str, Failure]] = deque(maxlen=_MOST_UNREADABLE)
        self._renewed = self._recovered = self._searched = -math.inf
        # Since when the database has answered every beat.
        self._steady_since = math.inf
        self._link = Link(app)
        self._search = losses.QueueSearch(runtime, self._depth)
        signals.task_received.connect(self._received)
        signals.task_failure.connect(self._failed)

    def threads(self) -> list[Any]:
        """Return what renews the leases, and what does all that may wait for the broker."""
        recovery = Supervised("task recovery", self._recover, self._finish_recovering)
        if green.is_green():
            return [_RealRenewer(self, self._runtime), recovery]
        renewer = Supervised(
            "lease renewer", self._renew_beside_forks, lambda: self.sign_off(self._runtime)
        )
        return [renewer, recovery]

    def note_stop(
        self, request: Any, address: ReportTo, failure: Failure, *, is_death: bool = False
    ) -> bool:
        """Take on a run that was killed. Returns False if it was not started from here."""
        if not (ticket := getattr(request, TICKET, None)):
            return False
        # Celery reports a hard time limit twice, and a terminated task's process as lost.
        if not ticket.get("is_reported"):
            ticket["is_reported"] = True
            self._stops.append(_Stop(run_of(ticket, address, request.id), failure, is_death))
        return True

    def note_unreadable(self, task_id: str, failure: Failure) -> None:
        if self._has_database:
            self._unreadable.append((task_id, failure))

    # Renewing

    def check_in(self, runtime: Runtime, life: float | None = None) -> None:
        queues = sorted([*self._app.amqp.queues.consume_from, *self._own_queues])
        with runtime.at_once() as store:
            now, life = store.now(), self._beat * _MISSES if life is None else life
            times = now, now + timedelta(seconds=life)
            row = WorkerRow(f"{self._name} {os.getpid()}", queues, self._serves, *times)
            store.workers.check_in(row)
        self._has_database = True

    def renew(self, runtime: Runtime) -> float:
        """Do one tick's work, and return the pause before the next."""
        try:
            self._renew(runtime)
        except Exception:
            self._steady_since = math.inf
            if not self._has_database:
                # This worker may be meant to run tasks only, with no way to the database.
                return self._beat
            raise
        return self._tick

    def sign_off(self, runtime: Runtime) -> None:
        """Mark this worker as gone, and release the tasks that it had reserved but not started."""
        with suppress(Exception):
            if self._has_database:
                with runtime.at_once() as store:
                    LeaseRows(store.sql).let_go(self._name, sorted(self._marked))
                self.check_in(runtime, 0)
        runtime.database.release()

    def _renew_beside_forks(self) -> float:
        with fork_gate.working():
            return self.renew(self._runtime)

    def _received(self, sender: Any, request: Any, **_: Any) -> None:
        address = callbacks.address_in(request.errbacks)
        is_wake_up = request.type == WAKE_TASK
        if sender.app is not self._app or not (is_wake_up or (address and "job" in address)):
            return
        request.request_dict[TICKET] = ticket = ticket_for(sender, request, self._name)
        ticket["has_database"], ticket["serves"] = self._has_database, self._serves
        if is_wake_up:
            self._wake_ups[request.id] = weakref.ref(request), ticket
        elif address:
            run = run_of(ticket, address, request.id)
            receipt = _Receipt(run, ticket, time.monotonic(), sender, sender.restart_count)
            self._requests[weakref.ref(request)] = receipt

    def _failed(self, task_id: str, exception: BaseException, **_: Any) -> None:
        if isinstance(exception, WorkerLostError) and (wake_up := self._wake_ups.get(task_id)):
            self._dead.append(wake_up[1]["token"])

    def _renew(self, runtime: Runtime) -> None:
        now, (running, held) = time.monotonic(), self._in_hand()
        is_beat = now >= self._renewed + self._beat
        wake_ups = self._running_wake_ups()
        if is_beat:
            self.check_in(runtime)
        else:
            running, held, wake_ups = {}, held - self._marked, []
        if running or held or wake_ups:
            with runtime.at_once() as store:
                length = timedelta(seconds=self._lease)
                LeaseRows(store.sql).renew(running, length)
                LeaseRows(store.sql).hold(self._name, sorted(held), length)
                inline.InlineRows(store.sql).renew(wake_ups, length)
        self._marked = held if is_beat else self._marked | held
        if is_beat:
            self._steady_since = (
                time.monotonic() if self._is_late() else min(self._steady_since, now)
            )
            self._renewed = now

    def _is_late(self) -> bool:
        return time.monotonic() - self._renewed > self._lease * 0.6

    def _in_hand(self) -> tuple[dict[str, str], set[str]]:
        """Return the rows of the tasks that run here, by token, and of those that wait here.

        If this worker dies, Redis gives the second kind back only after its visibility timeout.
        """
        running, held, now = {}, set(), time.monotonic()
        for reference, receipt in list(self._requests.items()):
            request, run = reference(), receipt.run
            if request is None or receipt.ticket.get("is_over"):
                del self._requests[reference]
            elif request in state.active_requests:
                running[run.token] = run.row_id
            elif request.acknowledged and request not in state.reserved_requests:
                del self._requests[reference]
            elif (
                request.time_start is None and now - receipt.at > self._tick and receipt.is_current
            ):
                held.add(run.row_id)
        return running, held

    def _running_wake_ups(self) -> list[str]:
        """Return the tokens of the wake-ups that are running, and forget those that have ended."""
        tokens = []
        for task_id, (reference, ticket) in list(self._wake_ups.items()):
            if (request := reference()) is None or ticket.get("is_over"):
                self._wake_ups.pop(task_id, None)
            elif request in state.active_requests:
                tokens.append(ticket["token"])
        return tokens

    # Recovering

    def _recover(self) -> float:
        runtime, now = self._runtime, time.monotonic()
        with fork_gate.working():
            self._record_stops()
        # After an outage, the others are given one lease period to renew theirs.
        if not self._serves or self._is_late() or now - self._steady_since < self._lease:
            self._search.forget()
            return self._tick
        if now >= self._recovered + self._beat:
            with fork_gate.working(), reporting(runtime, "Lost tasks cannot be recovered."):
                if not losses.recover_expired(runtime):
                    self._recovered = now
        if now >= self._searched + 2 * self._beat:
            with (
                fork_gate.working(),
                reporting(runtime, "Queues cannot be searched for lost tasks."),
            ):
                self._search.round()
            self._searched = time.monotonic()
        return self._tick

    def _finish_recovering(self) -> None:
        with suppress(Exception):
            self._record_stops()
        self._link.close()
        self._runtime.database.release()

    def _depth(self, queue: str) -> int | None:
        with (
            reporting(self._runtime, f"The queue {queue} cannot be measured."),
            suppress(BrokerUnavailable),
        ):
            return self._link.count(queue)
        return None

    def _record_stops(self) -> None:
        if unreadable := dict(self._unreadable.popleft() for _ in range(len(self._unreadable))):
            with reporting(self._runtime, "Unreadable tasks cannot be failed."):
                runs.fail_unstarted(self._runtime, unreadable)
        while self._dead:
            with reporting(self._runtime, "A dead process's inline calls cannot be recovered."):
                inline.recover(self._runtime, self._dead[0])
            self._dead.popleft()
        while self._stops:
            run, failure, is_death = self._stops[0]
            is_known = False
            with reporting(self._runtime, f"The end of {run.task_id} cannot be stored."):
                runtime = for_endpoint(self._runtime, run.address["endpoint"])
                if self._has_database:
                    is_known = (
                        runs.record_death(runtime, run)
                        if is_death
                        else runs.fail(runtime, run, failure)
                    )
            if not is_known:
                callbacks.send_failure(self._app, run.address, run.task_id, failure)
            self._stops.popleft()


class _RealRenewer:
    """Renews the leases of a green pool, which one blocking call would otherwise lose."""

    def __init__(self, renewer: LeaseRenewer, runtime: Runtime) -> None:
        self._renewer = renewer
        self._runtime = replace(runtime, database=green.with_own_pool(runtime.database))
        self._thread: green.RealThread | None = None
        self._is_stopping = False

    def start(self) -> None:
        self._thread = green.RealThread(self._run)

    def stop(self) -> None:
        self._is_stopping = True
        if self._thread:
            self._thread.result()

    def _run(self) -> None:
        pause, last_problem = 0.0, None
        while not self._is_stopping:
            try:
                pause, last_problem = self._renewer.renew(self._runtime), None
            except Exception as error:
                if (problem := summary(error)) != last_problem:
                    logger.warning("The lease renewer will keep trying. %s", problem)
                last_problem = problem
            green.sleep(min(pause or _LONGEST_TICK, 1))
        self._renewer.sign_off(self._runtime)
        self._runtime.database.return_kept()
        self._runtime.database.engine.dispose()
