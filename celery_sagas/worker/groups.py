"""Running a group of leased inline calls, one after another."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from celery import states
from celery.utils.saferepr import saferepr

from celery_sagas.broker import inline, patches
from celery_sagas.broker.events import TaskEvents, event
from celery_sagas.broker.following import FollowedTasks
from celery_sagas.broker.inline import InlineTask, NotInline
from celery_sagas.broker.threads import fork_gate
from celery_sagas.engine import crash
from celery_sagas.engine.inline import note_not_inline
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.tasks.inline import InlineJob, give_back
from celery_sagas.tasks.runs import Run
from celery_sagas.worker.delivery import Delivery
from celery_sagas.worker.leases import Leases, Success
from celery_sagas.worker.tickets import Ticket, run_of

# The others wait this long for one task, and no task starts later than this after the first.
_SLOW_SECONDS, _LATEST_START = 0.02, 0.1
_END_EVENTS = {states.RETRY: "task-retried", states.IGNORED: None, states.REJECTED: None}


class _Member(NamedTuple):
    run: Run
    received: InlineTask


class InlineGroup:
    def __init__(
        self, codec: FollowedTasks, leases: Leases, events: TaskEvents, ticket: Ticket
    ) -> None:
        self._codec, self._leases, self._ticket = codec, leases, ticket
        self._send_events, self._stopwatch = events.send, leases.runtime.stopwatch
        # How many tasks have been started, and the time that they took.
        self.started, self.seconds = 0, 0.0
        # Guards what follows, which a second thread takes over while a task is slow.
        self._lock = threading.Lock()
        self._unstarted: deque[_Member] = deque()
        self._successes: list[Success] = []
        self._events: list[dict[str, Any]] = []
        self._last_start = self._stopwatch()
        # Held while that thread stores what it took: the leases, and perhaps the process, end with
        # the wake-up.
        self._letting_go = threading.Lock()

    def run(self, jobs: Sequence[InlineJob]) -> list[Success]:
        """Run the jobs, and return the successes for the caller to store. Other ends are stored."""
        self._admit(jobs)
        # The first always starts, or a group that is slow to admit would be given back for ever.
        member, deadline = self._next(), self._stopwatch() + _LATEST_START
        try:
            with self._watched() if member else nullcontext():
                while member:
                    self._run(*member)
                    member = self._next() if self._stopwatch() <= deadline else None
        except BaseException:
            self._let_go()
            raise
        successes, self._successes = self._successes, []
        self._let_go()
        return successes

    def _admit(self, jobs: Sequence[InlineJob]) -> None:
        refused = []
        for job in jobs:
            assert job.meta.report_to is not None
            run = run_of(self._ticket, job.meta.report_to, job.meta.report_to["task_id"])
            try:
                self._unstarted.append(_Member(run, self._received(job, run)))
            except Exception as error:
                # What cannot be read or routed fails when it is published, with its cause.
                if isinstance(error, NotInline):
                    note_not_inline(job.name, str(error))
                refused.append(run)
        self._give_back(refused, to_broker=True)

    def _received(self, job: InlineJob, run: Run) -> InlineTask:
        if self._ticket["has_time_limit"]:
            raise NotInline("this worker gives its tasks a time limit")
        return inline.received(
            self._codec, job.body, run.address, run.worker, self._ticket["queues"]
        )

    def _next(self) -> _Member | None:
        with self._lock:
            self._last_start = self._stopwatch()
            return self._unstarted.popleft() if self._unstarted else None

    def _run(self, run: Run, received: InlineTask) -> None:
        task, args, kwargs, request, line = received
        delivery = Delivery(task, run.task_id, run.address, request)
        delivery.keep_lease(self._leases, run, line)
        note = self._noter(received)
        if note:
            note("task-received", _described(request))
            note("task-started", {})
        crash.reach("leased", [run])
        try:
            traced = delivery.run(patches.bare_tracer(task), args, kwargs)
        except Exception as error:
            logger.exception("%s %s raised %s", task.name, run.task_id, summary(error))
        else:
            if note and (ending := _ending(traced)):
                note(*ending)
        self.started += 1
        self.seconds += self._stopwatch() - self._last_start
        with self._lock:
            self._successes += filter(None, [delivery.success])

    def _noter(self, received: InlineTask) -> Callable[[str, dict[str, Any]], None] | None:
        """Return a function that keeps one of the task's events, or None if it sends none."""
        if not ((hostname := self._ticket["events_as"]) and received.task.send_events):
            return None

        def note(kind: str, fields: dict[str, Any]) -> None:
            made = event(hostname, kind, {"uuid": received.request["id"]} | fields)
            with self._lock:
                self._events.append(made)

        return note

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Have another thread let go of the rest of the group if a task is slow."""
        is_over = threading.Event()
        if self._unstarted or self._ticket["events_as"]:
            watch = partial(self._watch, is_over)
            # Out of threads, the others wait for a slow task, under leases that are renewed.
            with suppress(RuntimeError):
                threading.Thread(target=watch, name="sagas-inline", daemon=True).start()
        try:
            yield
        finally:
            with self._letting_go:
                is_over.set()

    def _watch(self, is_over: threading.Event) -> None:
        while (patience := self._last_start + _SLOW_SECONDS - self._stopwatch()) > 0:
            if is_over.wait(patience):
                return
        with fork_gate.working(), self._letting_go:
            if is_over.is_set():
                return
            try:
                self._let_go()
            finally:
                self._leases.runtime.database.release()

    def _let_go(self) -> None:
        """Store what has succeeded, and leave what has not started to other workers."""
        with self._lock:
            successes, self._successes = self._successes, []
            unstarted, self._unstarted = self._unstarted, deque()
            events, self._events = self._events, []
        self._leases.store_successes(successes)
        self._give_back([each.run for each in unstarted], to_broker=False)
        self._send_events(events)

    def _give_back(self, runs: list[Run], *, to_broker: bool) -> None:
        if runs:
            ids = [run.job_id for run in runs]
            self._leases.store(runs[0], partial(give_back, runs[0].token, ids, to_broker))


def _described(request: dict[str, Any]) -> dict[str, Any]:
    own = {name: request[name] for name in ("root_id", "parent_id", "retries", "eta", "expires")}
    shown = {"args": request["argsrepr"], "kwargs": request["kwargsrepr"]}
    return own | shown | {"name": request["shadow"] or request["task"]}


def _ending(traced: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the event that Celery would send for that end of a task, if any."""
    state, value = patches.state_of(traced)
    if state == states.SUCCESS:
        return "task-succeeded", {"result": traced.retstr, "runtime": traced.runtime}
    kind = _END_EVENTS.get(state, "task-failed")
    trace = getattr(traced.retval, "traceback", None)
    return (kind, {"exception": saferepr(value), "traceback": trace}) if kind else None
