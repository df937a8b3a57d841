"""Answers for the tasks that sagas call."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery import Task
from celery.exceptions import Retry

from celery_sagas.api import results
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.broker import exact
from celery_sagas.broker.signatures import result_serializer
from celery_sagas.features import inbox
from celery_sagas.runtime import Runtime
from celery_sagas.testing.recorder import PublishedTask, Recorder


@dataclass(frozen=True)
class Stub:
    returns: Any
    raises: BaseException | None
    after: timedelta


class Answer(NamedTuple):
    at: datetime
    task: PublishedTask
    address: dict[str, Any]


class Stubs:
    def __init__(self, runtime: Runtime, recorder: Recorder) -> None:
        self._runtime = runtime
        self._recorder = recorder
        self._by_name: dict[str, Stub] = {}

    def add(self, task: Any, returns: Any, raises: Any, after: timedelta) -> None:
        name = task if isinstance(task, str) else getattr(task, "name", None)
        if not isinstance(name, str):
            raise InvalidArgument(f"stub takes a Celery task or its name, not {task!r:.100}.")
        if returns is not None and raises is not None:
            raise InvalidArgument("Both returns= and raises= were given. Give only one of them.")
        error = raises() if isinstance(raises, type) else raises
        if not isinstance(error, BaseException | None):
            raise InvalidArgument(f"raises= takes an exception, not {type(error).__name__}.")
        if not callable(returns):
            self._sent(name, returns, {})
        self._by_name[name] = Stub(returns, error, after)

    def answers(self) -> list[Answer]:
        """The answers that are still to be given, soonest first."""
        waiting = (
            Answer(task.at + self._by_name[task.name].after, task, address)
            for task, address in self._recorder.calls
            if task.name in self._by_name
        )
        return sorted(waiting, key=lambda answer: answer.at)

    def give(self, answer: Answer) -> None:
        _, task, address = answer
        self._recorder.calls.remove((task, address))
        result, error = self._outcome(task)
        if error is not None:
            text = f"{type(error).__name__}: {error}"
            self._recorder.note(f"{task.name} raised {text}")
            inbox.accept_failure(self._runtime, address, task.id, text)
            return
        (data, shapes), for_undo = self._sent(task.name, result, task.options)
        self._recorder.note(f"{task.name} returned {result!r:.160}")
        inbox.accept_success(self._runtime, address, task.id, data, for_undo, shapes)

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

    def _outcome(self, task: PublishedTask) -> tuple[Any, BaseException | None]:
        stub = self._by_name[task.name]
        if not callable(stub.returns):
            return stub.returns, stub.raises
        try:
            return _run(stub.returns, task), None
        except AssertionError:
            # That is the test speaking, not the task.
            raise
        except Exception as error:
            return None, error


def _run(function: Any, task: PublishedTask) -> Any:
    if not isinstance(function, Task):
        return function(*task.args, **task.kwargs)
    # Called directly, a task has no id to use as its idempotency key, and never retries.
    return _apply(function.signature(task.args, task.kwargs, task_id=task.id))


def _apply(signature: Any) -> Any:
    try:
        return signature.apply(throw=True).get(disable_sync_subtasks=False)
    except Retry as retry:
        # Celery follows retries itself only while task_eager_propagates is off.
        return _apply(retry.sig)
