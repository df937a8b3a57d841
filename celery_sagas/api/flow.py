"""What a workflow can wait for and do."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import PurePath
from random import Random
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, Protocol, TypeVar, overload
from uuid import UUID

from celery_sagas.api import times
from celery_sagas.api.annotations import check_synchronous
from celery_sagas.api.calls import CallOptions, IfUnknown, Raises, RetryPolicy
from celery_sagas.api.context import Context
from celery_sagas.api.errors import InvalidArgument, Rejected
from celery_sagas.api.limits import check_name
from celery_sagas.api.lookups import as_published
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.scopes import Signature
from celery_sagas.api.times import Delay

_T = TypeVar("_T")
_A = TypeVar("_A")
_B = TypeVar("_B")
_C = TypeVar("_C")
_D = TypeVar("_D")
_M = TypeVar("_M", bound=Message)
_P = ParamSpec("_P")


class Abort(Exception):
    """Aborts the workflow that raises it.

    The undos of the workflow's calls run, newest first. Then the message ``then`` is published, if
    you gave one, and the workflow ends.
    """

    def __init__(self, reason: str = "", *, then: Message | None = None) -> None:
        super().__init__(reason)
        self.then = then


class CallFailed(Exception):
    """Raised by ``await flow.call(...)`` if the task failed or timed out, or the child aborted.

    Its attributes are the fields of ``TaskFailed``. Its text is one line, with no traceback.
    """

    def __init__(
        self,
        task: str,
        task_id: str,
        error: str,
        timed_out: bool = False,
        error_type: str | None = None,
        message: str | None = None,
    ) -> None:
        super().__init__(task, task_id, error, timed_out)
        self.task, self.task_id, self.error, self.timed_out = task, task_id, error, timed_out
        self.error_type = error_type
        self.message = error.partition("\n")[0] if message is None else message

    def __str__(self) -> str:
        cause = ": ".join(filter(None, (self.error_type, " ".join(self.message.split()))))
        return f"{self.task} failed: {cause}"


class SleepCancelled(Exception):
    """Raised by ``await flow.sleep(...)`` if an operator cancelled the sleep's timeout."""


class Cancelled(BaseException):
    """Raised at a workflow's current await when the workflow is aborted from outside.

    It is also raised in a branch that ``flow.first`` or ``flow.gather`` cancels. Clean up in
    ``finally``. As with asyncio's cancellation, ``except Exception`` does not catch it.
    """


class Restart(BaseException):
    """How ``flow.restart`` leaves the code. ``except Exception`` does not stop it."""


class FlowEngine(Protocol):
    """The engine's side of one instance."""

    key: Any
    now: datetime
    # False once the instance has been dropped from memory.
    is_active: bool
    # How often an error or a withdrawal has broken into its code.
    interruptions: int

    @property
    def random(self) -> Random: ...

    def uuid(self) -> UUID: ...

    def emit(self, method: str, *arguments: Any, **options: Any) -> None: ...

    def changed(self, name: str) -> bool: ...

    def publish_fields(self, fields: dict[str, Any]) -> None: ...

    def unwinds(self) -> bool:
        """Whether an await in a dropped instance should still raise, to get out of the code."""

    def forget(self, wait: Wait[Any]) -> None: ...


class Wait(Generic[_T]):
    """Stands for a call, a step, a sleep or a receive. Nothing happens until you await it.

    You can also pass it to ``flow.gather`` or ``flow.first``.
    """

    __slots__ = ("_made_at", "_run", "given", "handling", "is_awaited", "kind", "label", "where")

    def __init__(self, run: FlowEngine, kind: str, label: str | None, **given: Any) -> None:
        caller = sys._getframe(2)
        self._run, self.kind, self.label, self.given = run, kind, label, given
        file = _file(caller.f_code.co_filename, caller.f_globals.get("__name__"))
        self.where = f"{file}:{caller.f_lineno}"
        self.is_awaited, self._made_at = False, run.interruptions
        # The exception that the code was handling when it awaited this.
        self.handling: BaseException | None = None

    def __await__(self) -> Generator[Any, Any, _T]:
        if not self._run.is_active and self._run.unwinds():
            # A finally block, run as the instance is dropped from memory.
            discard(self)
            raise GeneratorExit
        self.handling = sys.exc_info()[1]
        result: _T
        # An error is sent rather than thrown, or the callers' own exceptions would be out of sight.
        result, error = yield self
        if error is not None:
            raise error
        return result

    def __del__(self) -> None:
        # After an interruption, code that meant to await it may not have got that far.
        if not self.is_awaited and self._made_at == self._run.interruptions:
            self._run.forget(self)

    def __repr__(self) -> str:
        return f"flow.{self.kind}({self.label or ''})"


def discard(awaitable: object) -> None:
    """Drop an awaitable that will never begin, with no warning that it was not awaited."""
    if isinstance(awaitable, Wait):
        awaitable.is_awaited = True
        for part in awaitable.given.get("parts", ()):
            discard(part)
    elif isinstance(awaitable, Coroutine):
        awaitable.close()


class Flow:
    """Lets a workflow run tasks, sleep and wait for messages. It is the workflow's first argument.

    A worker may replay the workflow: it runs the function again from the top, and each await that
    has finished gives its recorded result. So the code must get everything that varies from
    ``flow``: results, messages, the time and random numbers.
    """

    __slots__ = ("_run",)

    def __init__(self, run: FlowEngine) -> None:
        self._run = run

    def __deepcopy__(self, memo: object) -> Flow:
        return self

    @property
    def key(self) -> Any:
        """The workflow's key, as a tuple if it has several fields."""
        return self._run.key

    @property
    def now(self) -> datetime:
        """The database's time, in UTC, when the workflow last went on after waiting."""
        return self._run.now

    @property
    def random(self) -> Random:
        """A random number generator that gives the same numbers in a replay. Not for secrets."""
        return self._run.random

    def uuid(self) -> UUID:
        """Return a new UUID, which is the same in a replay."""
        return self._run.uuid()

    def changed(self, name: str) -> bool:
        """Return whether this instance should take the new branch of code that you have changed.

        It is False for an instance that passed this point before the code had it, and True
        otherwise. In a loop, an old instance takes the new branch in its next round.
        """
        return self._run.changed(check_name("A change's name", name))

    def set(self, **fields: Any) -> None:
        """Publish values that a handle can read, and that ``lookups`` can find. Do not await it.

        The values are stored as JSON. Others see them when the workflow next waits or ends.
        """
        self._run.publish_fields({k: as_published(k, value) for k, value in fields.items()})

    # Waiting

    @overload
    def call(
        self,
        signature: Signature | Message,
        *,
        returns: type[_T],
        undo: Signature | Message | None = None,
        timeout: Delay | None = None,
        if_unknown: IfUnknown | None = None,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        raises: Raises = (),
        strict: bool = True,
        inline: bool = False,
    ) -> Wait[_T]: ...
    @overload
    def call(
        self,
        signature: Signature | Message,
        *,
        returns: Any = Any,
        undo: Signature | Message | None = None,
        timeout: Delay | None = None,
        if_unknown: IfUnknown | None = None,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        raises: Raises = (),
        strict: bool = True,
        inline: bool = False,
    ) -> Wait[Any]: ...
    def call(
        self,
        signature: Signature | Message,
        *,
        returns: Any = Any,
        undo: Signature | Message | None = None,
        timeout: Delay | None = None,
        if_unknown: IfUnknown | None = None,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        raises: Raises = (),
        strict: bool = True,
        inline: bool = False,
    ) -> Wait[Any]:
        """Run a Celery task or a child workflow. Await it for the result, of the type ``returns``.

        If the task raises an exception of a class in ``raises``, the task is not retried, and that
        exception is raised here. Any other failure raises ``CallFailed``. A replay stops if the
        call's arguments differ from the recorded ones, unless you give ``strict=False``. With
        ``inline=True``, a short task runs in the workflow's own worker, with no trip through the
        broker. The other options are those of ``ctx.call``.
        """
        options = CallOptions.checked(
            undo, timeout, if_unknown, limit, share, retry, inline, raises
        )
        given = {"target": signature, "returns": returns, "options": options, "strict": strict}
        return Wait(self._run, "call", _called(signature), **given)

    def sleep(
        self, delay: Delay | None = None, *, at: datetime | None = None, name: str | None = None
    ) -> Wait[None]:
        """Wait for ``delay``, or until ``at``, without holding a worker.

        The sleep is a timeout in the database, which operators can move or end early.
        """
        if (due := times.when(at, delay)) is None:
            raise InvalidArgument("flow.sleep needs to know how long: give a delay or at=.")
        return Wait(self._run, "sleep", _timeout_name(name), due=due, name=name)

    @overload
    def receive(self, cls: type[_M], *, name: str | None = None) -> Wait[_M]: ...
    @overload
    def receive(
        self, cls: type[_M], *, timeout: Delay | datetime | None, name: str | None = None
    ) -> Wait[_M | None]: ...
    def receive(
        self, cls: type[_M], *, timeout: Delay | datetime | None = None, name: str | None = None
    ) -> Wait[Any]:
        """Wait for a message of the class ``cls``, and give it, or None after ``timeout``.

        If such messages are already waiting, you get the oldest.
        """
        if not (isinstance(cls, type) and issubclass(cls, Message)):
            raise InvalidArgument(f"flow.receive takes a message class, not {cls!r:.100}.")
        due: times.When | None = None
        if timeout is not None:
            convert = times.instant if isinstance(timeout, datetime) else times.duration
            due = convert(timeout, "timeout")
        label = cls.__stored_names__[0]
        return Wait(self._run, "receive", label, cls=cls, due=due, name=_timeout_name(name))

    def step(
        self,
        function: Callable[Concatenate[Context, _P], _T],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Wait[_T]:
        """Run ``function(ctx, ...)`` in the workflow's transaction, so that its writes commit once.

        The function gets copies of the arguments. Its result is stored as the type in its return
        annotation. If it raises, its writes are rolled back.
        """
        if not callable(function) or hasattr(function, "apply_async"):
            raise InvalidArgument(
                "flow.step takes a plain function, and then its arguments: flow.step(save, order). "
                "A Celery task goes to flow.call(task.s(...))."
            )
        label = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        check_synchronous(f"The step {label}", function)
        return Wait(self._run, "step", label, function=function, args=args, kwargs=kwargs)

    @overload
    def gather(self, a: Awaitable[_A], b: Awaitable[_B], /) -> Wait[tuple[_A, _B]]: ...
    @overload
    def gather(
        self, a: Awaitable[_A], b: Awaitable[_B], c: Awaitable[_C], /
    ) -> Wait[tuple[_A, _B, _C]]: ...
    @overload
    def gather(
        self, a: Awaitable[_A], b: Awaitable[_B], c: Awaitable[_C], d: Awaitable[_D], /
    ) -> Wait[tuple[_A, _B, _C, _D]]: ...
    @overload
    def gather(self, *awaitables: Awaitable[_T]) -> Wait[tuple[_T, ...]]: ...
    def gather(self, *awaitables: Awaitable[Any]) -> Wait[Any]:
        """Wait for all the awaitables. Await it for their results, in the order given.

        If one of them raises, so does ``gather``, and the others are cancelled as for ``first``.
        """
        return Wait(self._run, "gather", None, parts=_parts("gather", awaitables))

    @overload
    def first(self, a: Awaitable[_A], b: Awaitable[_B], /) -> Wait[_A | _B]: ...
    @overload
    def first(
        self, a: Awaitable[_A], b: Awaitable[_B], c: Awaitable[_C], /
    ) -> Wait[_A | _B | _C]: ...
    @overload
    def first(
        self, a: Awaitable[_A], b: Awaitable[_B], c: Awaitable[_C], d: Awaitable[_D], /
    ) -> Wait[_A | _B | _C | _D]: ...
    @overload
    def first(self, *awaitables: Awaitable[_T]) -> Wait[_T]: ...
    def first(self, *awaitables: Awaitable[Any]) -> Wait[Any]:
        """Wait for whichever awaitable finishes first. Await it for that result.

        The others are cancelled: a timeout is removed, a child saga is aborted, and a task that has
        not started never starts. A call that succeeds all the same is undone, if it has an undo.
        """
        if not awaitables:
            raise InvalidArgument("flow.first was given nothing, so it would wait for ever.")
        return Wait(self._run, "first", None, parts=_parts("first", awaitables))

    # Doing. Each happens once, and is not awaited.

    def send(
        self,
        message: Message,
        *,
        to: str | None = None,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | Delay | None = None,
    ) -> None:
        """Send a message, as ``ctx.send`` does.

        Do not await it. A replay does not send it again.
        """
        self._run.emit("send", message, to=to, at=at, delay=delay, headers=headers, expires=expires)

    def publish(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | Delay | None = None,
    ) -> None:
        """Publish an event, as ``ctx.publish`` does.

        Do not await it. A replay does not repeat it.
        """
        self._run.emit("publish", message, at=at, delay=delay, headers=headers, expires=expires)

    def enqueue(
        self,
        signature: Signature,
        *,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        unique: str | None = None,
        debounce: Delay | None = None,
        max_wait: Delay | None = None,
    ) -> None:
        """Publish a task, as ``ctx.enqueue`` does. Do not await it. A replay does not repeat it."""
        alike = {"unique": unique, "debounce": debounce, "max_wait": max_wait}
        self._run.emit("enqueue", signature, limit=limit, share=share, retry=retry, **alike)

    def reply(self, message: Message, *, to: Message | None = None) -> None:
        """Answer the sender of the message ``to``.

        By default, that is the message which this branch of the workflow last received.
        """
        check_message(message)
        self._run.emit("reply", message, to=to)

    def reject(self, reason: str | Rejected, *, to: Message | None = None) -> None:
        """Tell a message's sender that the message is refused. ``to`` is as for ``reply``.

        The workflow carries on, and nothing is rolled back.
        """
        error = reason if isinstance(reason, Rejected) else Rejected(reason)
        self._run.emit("reject", error, to=to)

    def restart(self, /, *args: Any, keep_undos: bool | None = None, **kwargs: Any) -> NoReturn:
        """Run the workflow again from the top with new arguments, and forget its recorded awaits.

        The values from ``flow.set``, and the messages not yet received, are kept. If earlier calls
        have undos, ``keep_undos`` must say whether a later abort still runs them.
        """
        raise Restart(args, kwargs, keep_undos)


@lru_cache(maxsize=1024)
def _file(path: str, module: str | None) -> str:
    """Return the path from its top package on, which is the same wherever it is deployed."""
    depth = (module or "").count(".") + 1 + path.endswith("__init__.py")
    return "/".join(PurePath(path).parts[-depth:])


def _called(target: Any) -> str:
    if isinstance(target, Message):
        return target.__stored_names__[0]
    if not (isinstance(target, dict) and "task" in target):
        raise InvalidArgument(
            f"flow.call takes a Celery signature or a message, not {type(target).__name__}. Make "
            "one with task.s(...). A plain function goes to flow.step."
        )
    inside = target["kwargs"] if target.get("subtask_type") in ("chain", "chord") else {}
    last = inside.get("body") or next(reversed(list(inside.get("tasks", ()))), None)
    return str(target["task"]) if last is None else _called(last)


def _timeout_name(name: str | None) -> str | None:
    return None if name is None else check_name("A timeout's name", name)


def _parts(method: str, awaitables: tuple[Any, ...]) -> tuple[Any, ...]:
    for each in awaitables:
        if not isinstance(each, Awaitable):
            raise InvalidArgument(
                f"flow.{method} takes things to await, one by one, not a {type(each).__name__}. "
                f"For a list, write flow.{method}(*items)."
            )
    return awaitables
