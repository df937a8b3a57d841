"""The members of a called chain or chord: whose turn it is, and with which arguments."""

from collections import deque
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery import canvas

from celery_sagas.broker import canvases


class Member(NamedTuple):
    """A task whose turn has come, with what it was given, and the time at which it may start."""

    signature: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    at: datetime


class _Passed(NamedTuple):
    """What one part of a canvas gives to the next."""

    at: datetime
    # Empty at the start, and after members that were passed over.
    args: tuple[Any, ...] = ()
    # Whether the argument is a group's results, which an enclosing group lists among its own.
    is_group: bool = False


class Members:
    """The progress of one call. A plain task is a canvas with one member."""

    def __init__(self, signature: Any, at: datetime, has_stub: Callable[[str], bool]) -> None:
        self._signature = signature
        self._has_stub = has_stub
        self._last = canvases.last(signature)
        self._published_at = at
        self._ended: dict[str, _Passed] = {}
        self._begun: set[str] = set()
        self._ready: list[Member] = []

    def take_ready(self) -> list[Member]:
        """Return the members whose turn has come since the last time.

        A member with no stub waits for one, until a member that comes after it has a stub. It is
        then passed over, so that a test need only stub the tasks that it is about.
        """
        self._ready = []
        self._follow(self._signature, _Passed(self._published_at), {}, is_awaited=False)
        return self._ready

    def has_ended(self, task_id: str) -> bool:
        return task_id in self._ended

    def succeed(self, task_id: str, result: Any, at: datetime) -> None:
        self._ended[task_id] = _Passed(at, (result,))

    def publish_again(self, at: datetime, waiting: Iterable[str]) -> None:
        """Give the lost members another turn. Those that have ended or are ``waiting`` get none."""
        self._published_at, self._begun = at, set(waiting)

    def _follow(
        self, part: Any, given: _Passed, kwargs: dict[str, Any], *, is_awaited: bool
    ) -> _Passed | None:
        """Return what this part passes on, or None if it has not ended."""
        if part.subtask_type == "chain":
            steps = [
                canvas.maybe_unroll_group(step) if step.subtask_type == "group" else step
                for step in canvases.steps(part)
            ]
            return self._in_turn(steps, given, kwargs, is_awaited=is_awaited)
        if part.subtask_type == "group":
            return self._side_by_side(
                _unrolled(canvases.parts(part)), given, kwargs, is_awaited=is_awaited
            )
        if part.subtask_type == "chord":
            *header, body = canvases.parts(part)
            is_group = isinstance(part.tasks, canvas.group)
            results = self._side_by_side(
                _unrolled(canvases.parts(part.tasks) if is_group else header),
                _Passed(given.at, _arguments(part, given)),
                (part.kwargs.get("kwargs") or {}) | kwargs,
                is_awaited=is_awaited or self._any_stub(body),
            )
            return results and self._follow(body, results, {}, is_awaited=is_awaited)
        return self._task(part, given, kwargs, is_awaited=is_awaited)

    def _in_turn(
        self, steps: list[Any], given: _Passed, kwargs: dict[str, Any], *, is_awaited: bool
    ) -> _Passed | None:
        last_stub = max((n for n, step in enumerate(steps) if self._any_stub(step)), default=0)
        for n, step in enumerate(steps):
            passed = self._follow(step, given, kwargs, is_awaited=is_awaited or n < last_stub)
            if passed is None:
                return None
            given, kwargs = passed, {}
        return given

    def _side_by_side(
        self, parts: list[Any], given: _Passed, kwargs: dict[str, Any], *, is_awaited: bool
    ) -> _Passed | None:
        outcomes = [self._follow(part, given, kwargs, is_awaited=is_awaited) for part in parts]
        ended = [each for each in outcomes if each is not None]
        if len(ended) < len(parts):
            return None
        at = max((each.at for each in ended), default=given.at)
        if ended and not any(each.args for each in ended):
            return _Passed(at)
        results: list[Any] = []
        for each in ended:
            results += each.args[0] if each.is_group else each.args or [None]
        return _Passed(at, (results,), is_group=True)

    def _task(
        self, task: Any, given: _Passed, kwargs: dict[str, Any], *, is_awaited: bool
    ) -> _Passed | None:
        task_id = task.options["task_id"]
        if task_id not in self._ended and is_awaited and not self._has_stub(task.task):
            self._ended[task_id] = _Passed(given.at)
        if task_id not in self._ended and task_id not in self._begun:
            self._begun.add(task_id)
            # With only the last task stubbed, the canvas takes as long as that stub says.
            is_alone = task is self._last and not any(e.args for e in self._ended.values())
            at = max(given.at if is_alone else _due(task, given.at), self._published_at)
            named = task.kwargs if task.immutable else task.kwargs | kwargs
            self._ready.append(Member(task, _arguments(task, given), named, at))
        return self._ended.get(task_id)

    def _any_stub(self, part: Any) -> bool:
        return any(self._has_stub(task.task) for task in canvases.tasks(part))


def _unrolled(parts: list[Any]) -> list[Any]:
    """The members of a group. Celery takes those of a group inside it from last to first."""
    members, waiting = [], deque(parts)
    while waiting:
        part = waiting.popleft()
        if part.subtask_type == "group":
            waiting.extendleft(canvases.parts(part))
        elif any(canvases.tasks(part)):
            members.append(part)
    return members


def _arguments(part: Any, given: _Passed) -> tuple[Any, ...]:
    return (*(() if part.immutable else given.args), *part.args)


def _due(task: Any, published_at: datetime) -> datetime:
    due = canvases.take_due(task.clone()) or timedelta()
    return published_at + due if isinstance(due, timedelta) else max(due, published_at)
