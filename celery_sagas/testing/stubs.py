"""Answers for the tasks that sagas call."""

import asyncio
import inspect
from collections import Counter, deque
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery import Task, states
from celery.exceptions import Ignore, Reject, Retry

from celery_sagas.api import results
from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.calls import BackOff
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.workflow import Workflow
from celery_sagas.broker import callbacks, canvases, exact, inbox
from celery_sagas.broker.diverting import divert
from celery_sagas.broker.following import FollowedTasks
from celery_sagas.broker.signatures import result_serializer
from celery_sagas.broker.workflow_signatures import workflow_named
from celery_sagas.engine import reports
from celery_sagas.runtime import Runtime
from celery_sagas.tasks import runs
from celery_sagas.tasks.gate import checks_starts
from celery_sagas.tasks.progress import store_progress
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.testing import workflow_members
from celery_sagas.testing.recorder import PublishedTask, Recorder
from celery_sagas.worker import awaiting, progress
from celery_sagas.worker.delivery import Deferred
from celery_sagas.worker.running import Cancellation, cancellation
from celery_sagas.worker.tracing import awaiting_eagerly

# A stub's own retries take no time, so nothing else would stop one that never gives up.
_MOST_RUNS = 1000
# How many of a real task's last updates a watcher is shown.
_MOST_UPDATES = 100


@dataclass(frozen=True)
class Stub:
    returns: Any
    raises: BaseException | None
    after: timedelta
    is_async: bool


_WORKFLOW = Stub(None, None, timedelta(), False)


class Answer(NamedTuple):
    at: datetime
    task: PublishedTask
    address: ReportTo


class _Ran(NamedTuple):
    """What a stub's code gave, and its updates that have yet to be shown."""

    result: Any
    error: BaseException | None
    updates: deque[bytes]


class _Replaced(Exception):
    """A task has asked for a signature to take its place."""

    def __init__(self, sig: Any) -> None:
        self.sig = sig


class Stubs:
    def __init__(self, runtime: Runtime, recorder: Recorder) -> None:
        self._runtime = runtime
        self._recorder = recorder
        self._by_name: dict[str, Stub] = {}
        self._losses: Counter[str] = Counter()
        # The runs that hold leases, by job and task id; and when the leases of lost runs run out.
        self._running: dict[tuple[str, str], runs.Run] = {}
        self.expiries: list[datetime] = []
        # The newest retry or replacement of a real task, from which its next attempt goes on.
        self._latest: dict[tuple[str, str], Any] = {}
        self._reruns: Counter[tuple[str, str]] = Counter()
        # The runs whose code has ended, and whose answers have not been given, by token.
        self._ran: dict[str, _Ran] = {}
        self._lease = timedelta(seconds=runtime.settings.call_lease)
        recorder.has_stub = lambda name: bool(self._stub(name)) or self._losses[name] > 0

    def _stub(self, name: str) -> Stub | None:
        """A workflow needs no stub, since the harness runs it."""
        if name in self._by_name:
            return self._by_name[name]
        return (
            _WORKFLOW if workflow_named(self._recorder.app, self._runtime.registry, name) else None
        )

    def add(self, task: Any, returns: Any, raises: Any, after: timedelta) -> None:
        name = _name("stub", task, self._recorder.app)
        if returns is not None and raises is not None:
            raise InvalidArgument("Both returns= and raises= were given. Give only one of them.")
        error = raises() if isinstance(raises, type) else raises
        if not isinstance(error, BaseException | None):
            raise InvalidArgument(f"raises= takes an exception, not {type(error).__name__}.")
        if not callable(returns):
            self._sent(name, returns, {})
        self._by_name[name] = Stub(returns, error, after, _is_async(task) or _is_async(returns))
        self._queue_members()

    def lose(self, task: Any, times: int) -> None:
        self._losses[_name("lose", task, self._recorder.app)] += times
        self._queue_members()

    def _queue_members(self) -> None:
        for job in self._recorder.unfinished:
            self._recorder.queue_members(job)

    def answers(self) -> list[Answer]:
        """The answers that are still to be given, soonest first."""
        waiting = (
            Answer(self._answer_time(task, address), task, address)
            for task, address in self._recorder.calls
            if self._stub(task.name)
        )
        return sorted(waiting, key=lambda answer: answer.at)

    def _answer_time(self, task: PublishedTask, address: ReportTo) -> datetime:
        """An ``async def`` task that is cancelled does not take the rest of its time."""
        stub = self._stub(task.name) or _WORKFLOW
        is_cut_short = stub.is_async and self._is_cancelled(task, address)
        return self._recorder.now() if is_cut_short else task.at + stub.after

    def _is_cancelled(self, task: PublishedTask, address: ReportTo) -> bool:
        is_running = (address["job"], task.id) in self._running
        return is_running and runs.is_cancelled(self._runtime, address["job"])

    def start(self, now: datetime) -> None:
        """Do as workers would with the tasks that take time, and with those that are to be lost."""
        done, self._recorder.unstubbed = self._recorder.unstubbed, []
        if done:
            self._runtime.transact(
                lambda store: TaskRows(store.sql).end(dict.fromkeys(done, "done"))
            )
        for task, address in list(self._recorder.calls):
            stub = self._by_name.get(task.name)
            if self._losses[task.name] > 0:
                self._losses[task.name] -= 1
                self.kill(Answer(now, task, address), now + self._lease)
            elif stub and task.at + stub.after > now:
                self._take(task, address, task.at + stub.after + self._lease - now)

    def kill(self, answer: Answer, lease_ends: datetime, *, ran: bool = False) -> None:
        _, task, address = answer
        if self._take(task, address, timedelta()):
            self._recorder.calls.remove((task, address))
            run = self._running.pop((address["job"], task.id))
            if not self._ran.pop(run.token, None) and ran and task.name in self._by_name:
                self._outcome(task, address, is_cancelled=False)
            runs.take(self._runtime, run, lease_ends - self._recorder.now())
            self.expiries.append(lease_ends)
            self._recorder.note(f"{task.name} was lost with its worker")

    def _take(self, task: PublishedTask, address: ReportTo, length: timedelta) -> bool:
        if (address["job"], task.id) not in self._running:
            run = runs.Run(address, task.id, new_id(), "harness")
            if runs.take(self._runtime, run, length).verdict not in ("leased", "unleased"):
                self._recorder.calls.remove((task, address))
                self._recorder.note(f"{task.name} was not started")
                return False
            self._running[run.job_id, task.id] = run
        return True

    def give(self, answer: Answer, *, gradually: bool = False) -> None:
        """Run the stub, and store its outcome. ``gradually`` first takes a turn for each update."""
        _, task, address = answer
        if not self._take(task, address, self._lease):
            return
        run = self._running[address["job"], task.id]
        self._recorder.calls.remove((task, address))
        result, error, updates = ran = self._ran.pop(run.token, None) or self._run(task, address)
        if gradually and updates:
            store_progress(self._runtime, run, updates.popleft())
            self._ran[run.token] = ran
            self._recorder.calls.insert(0, (task, address))
            return
        del self._running[address["job"], task.id]
        if isinstance(error, Deferred):
            return
        if error is not None:
            self._fail(task, run, error)
            return
        is_wanted = "call" in address or not run.is_last
        (data, shapes), for_undo = self._sent(
            task.name, result if is_wanted else None, task.options
        )
        self._recorder.note(f"{task.name} returned {result!r:.160}")
        if run.is_last:
            del self._recorder.unfinished[run.job_id]
            inbox.accept_result(self._runtime, address, data, for_undo, shapes)
            return
        runs.succeed(self._runtime, run, for_undo.encode())
        members, *_ = self._recorder.unfinished[run.job_id]
        arrived = exact.loads(self._recorder.app, for_undo.encode())
        members.succeed(task.id, arrived, self._recorder.now())
        self._recorder.queue_members(run.job_id)

    def _run(self, task: PublishedTask, address: ReportTo) -> _Ran:
        if task.name not in self._by_name:
            lease = self._running[address["job"], task.id]
            return _Ran(*workflow_members.run(self._runtime, task, lease), deque())
        is_cancelled = self._is_cancelled(task, address)
        updates: deque[bytes] = deque(maxlen=_MOST_UPDATES)
        with progress.listening(task.id, self._runtime.settings.max_bytes, updates.append):
            return _Ran(*self._outcome(task, address, is_cancelled=is_cancelled), updates)

    def _fail(self, task: PublishedTask, run: runs.Run, error: BaseException) -> None:
        if asked := _back_off_in(error, run.address):
            self._recorder.note(f"{task.name} backed off for {asked.delay.total_seconds():g} s")
            runs.back_off(self._runtime, run, asked)
            return
        if _runs_again(error) and not runs.is_cancelled(self._runtime, run.job_id):
            runs.requeue(self._runtime, run, runs.NextRun(0, is_published=False))
            return
        if isinstance(error, _Replaced) or _runs_again(error):
            self._recorder.note(f"{task.name} was cancelled, and does not go on")
            if isinstance(error, _Replaced):
                runs.fail(self._runtime, run, reports.Failure(reports.STOPPED, is_unknown=True))
            else:
                runs.requeue(self._runtime, run, runs.NextRun(0))
            return
        text = f"{type(error).__name__}: {error}"
        self._recorder.note(f"{task.name} raised {text}")
        failure = callbacks.failure_of(error, run.address)
        is_raised = not isinstance(error, Ignore | Reject)
        runs.fail(self._runtime, run, replace(failure, error=text) if is_raised else failure)

    def _sent(self, name: str, result: Any, options: dict[str, Any]) -> tuple[results.Result, str]:
        """The result as the saga's worker would store it, for the saga and for an undo."""
        app = self._recorder.app
        serializer = result_serializer(app, {"task": name, "options": options})
        try:
            arrived = exact.delivered(result, serializer)
            return results.split(arrived), exact.dumps(app, arrived, serializer).decode()
        except exact.ERRORS as error:
            form = "JSON" if serializer == "json" else serializer
            raise InvalidArgument(
                f"The stub for {name} returns what Celery cannot send as {form}: {error}."
            ) from None

    def _outcome(
        self, task: PublishedTask, address: ReportTo, *, is_cancelled: bool
    ) -> tuple[Any, BaseException | None]:
        """Run the stub, and then its retries and replacements unless it is cancelled.

        A retry that must pass a limit's rate is left to do so.
        """
        key = address["job"], task.id
        while self._reruns[key] < _MOST_RUNS:
            result, error = self._run_once(task, self._latest.get(key), is_cancelled=is_cancelled)
            if _back_off_in(error, address) is not None:
                return result, error
            if is_cancelled or not (isinstance(error, _Replaced) or _runs_again(error)):
                del self._reruns[key]
                return result, error
            self._reruns[key] += 1
            if isinstance(error, _Replaced | Retry):
                self._latest[key] = error.sig
            if _runs_again(error) and checks_starts(self._runtime, address.get("limit")):
                return result, error
        raise AssertionError(f"The stub for {task.name} asked to run again {_MOST_RUNS} times.")

    def _run_once(
        self, task: PublishedTask, latest: Any, *, is_cancelled: bool
    ) -> tuple[Any, BaseException | None]:
        stub = self._by_name[task.name]
        if not callable(stub.returns):
            is_cut_short = is_cancelled and stub.is_async
            return (None, asyncio.CancelledError()) if is_cut_short else (stub.returns, stub.raises)
        told = Cancellation(lambda: is_cancelled)
        told.ask()
        token = cancellation.set(told)
        try:
            return _run(stub.returns, task, latest), None
        except AssertionError:
            # That is the test speaking, not the task.
            raise
        except (Exception, asyncio.CancelledError) as error:
            return None, error
        finally:
            cancellation.reset(token)


def _runs_again(error: BaseException | None) -> bool:
    is_retry = isinstance(error, Retry) and error.sig is not None
    return is_retry or (isinstance(error, Reject) and bool(error.requeue))


def _back_off_in(error: BaseException | None, address: ReportTo) -> BackOff | None:
    """Outside a worker, ``autoretry_for`` may have wrapped it in a retry."""
    cause = error.exc if isinstance(error, Retry) else error
    return cause if isinstance(cause, BackOff) and "limit" in address else None


def _is_async(code: Any) -> bool:
    function = code.run if isinstance(code, Task) else code
    return callable(function) and inspect.iscoroutinefunction(inspect.unwrap(function))


def _name(method: str, task: Any, app: Any) -> str:
    if isinstance(task, Workflow):
        return task.task_names(app)[0]
    name = task if isinstance(task, str) else getattr(task, "name", None)
    if not isinstance(name, str):
        raise InvalidArgument(f"{method} takes a Celery task or its name, not {task!r:.100}.")
    return name


def _run(function: Any, task: PublishedTask, latest: Any) -> Any:
    if isinstance(function, Task):
        options = {"task_id": task.id, "headers": dict(task.headers)}
        result = _apply(latest or function.signature(task.args, task.kwargs, **options))
    else:
        result = function(*task.args, **task.kwargs)
    return awaiting.complete(None, result) if inspect.iscoroutine(result) else result


def _apply(signature: Any) -> Any:
    """Run a real task once. Called directly, it would have no id, and would never retry."""
    app, replacements = signature.app, []

    def keep(*_: Any, **__: Any) -> None:
        raise Ignore

    def on_replace(proceed: Any, replacement: Any) -> Any:
        """Celery would run it inside this task, and without the program's publishing hooks."""
        FollowedTasks(app).run_hooks(replacement)
        replacements.append(replacement)
        with divert(replacement, "apply", keep):
            return proceed(replacement)

    # The registry has the tasks themselves, where a decorator may have given a proxy.
    tasks = [app.tasks[each.task] for each in canvases.tasks(signature)]
    for task in tasks:
        progress.intercept(task)
    is_alone = signature.subtask_type is None
    with (
        awaiting_eagerly(tasks),
        divert(tasks[0], "on_replace", on_replace) if is_alone else nullcontext(),
    ):
        result = signature.apply(throw=True)
    if replacements:
        raise _Replaced(replacements[0])
    if is_alone and result.state in (states.IGNORED, states.REJECTED):
        raise result.result
    return result.get(disable_sync_subtasks=False)
