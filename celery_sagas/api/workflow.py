"""Declaring a workflow: an async function, and the saga class that holds its record."""

import inspect
import types
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NoReturn, TypeVar, get_args

from celery_sagas.api import codec, keys
from celery_sagas.api.annotations import annotated_messages, constrained_type
from celery_sagas.api.decorators import HandlerLimits, KeyArgument, handles, on_timeout, starts
from celery_sagas.api.errors import DeclarationError
from celery_sagas.api.flow import Flow
from celery_sagas.api.message import Message, TaskFailed, TaskSucceeded
from celery_sagas.api.saga import Saga
from celery_sagas.api.timeouts import SLEEP
from celery_sagas.api.times import Delay

_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")
Receives = Sequence[type[Message]] | Mapping[type[Message], KeyArgument]
IfRunning = Literal["fail", "queue", "replace", "ignore"]
IfUntaken = Literal["fail", "ignore"]


class Sleep(Message, name=SLEEP):
    """The payload of the timeout behind ``flow.sleep``. Name it in ``explore(timeouts=)``."""


class ReceiveTimeout(Message, name="flow.receive"):
    """The payload of the timeout behind ``flow.receive``."""


class WorkflowState(Saga):
    """A turn is an input and what the code then awaited. Each is one line of the record."""

    # The code of each version, and of the highest.
    __workflows__: ClassVar[dict[int, "Workflow[Any, Any]"]]
    __workflow__: ClassVar["Workflow[Any, Any]"]
    __unjournaled__ = (
        *("flow_version", "flow_messages", "flow_rewinds", "flow_run", "flow_turns", "flow_size"),
        *("flow_tail", "flow_waits", "flow_forgotten", "flow_delayed"),
    )

    flow_version: int = 1
    # How many messages it has accepted, and how often its record has been cut back.
    flow_messages: int = 0
    flow_rewinds: int = 0
    # How often it has restarted; and since then, its turns and their length.
    flow_run: int = 0
    flow_turns: int = 0
    flow_size: int = 0
    # The newest turns. The others are in pages.
    flow_tail: str = ""
    # What it waits for, and where in the code.
    flow_waits: list[str] = []
    # The runs and numbers of the awaits whose calls or undos were unfinished at a retry.
    flow_forgotten: list[tuple[int, int]] = []
    # By number, the calls that wait for those, each with the task id that it is to keep.
    flow_delayed: dict[int, str | None] = {}

    @classmethod
    def version_for(cls, message: type[Message]) -> int | None:
        """The highest version that such a message starts."""
        able = (n for n, each in cls.__workflows__.items() if issubclass(message, each.starts))
        return max(able, default=None)

    def flow_succeeded(self, outcome: TaskSucceeded[Any], ctx: Any) -> None:
        """Names the outcome's class. The workflow's program takes every input itself."""

    def flow_failed(self, outcome: TaskFailed, ctx: Any) -> None:
        """The same."""


@dataclass(frozen=True)
class _Options:
    key: tuple[str, ...]
    name: str | None
    aliases: Sequence[str]
    version: int
    if_running: IfRunning
    if_untaken: IfUntaken
    if_completed: Literal["restart", "ignore"]
    if_missing: Literal["wait", "ignore"]
    attempts: int | None
    time_limit: Delay | None
    journal: Literal["events", "full"] | None
    retention: timedelta | float | None

    def __post_init__(self) -> None:
        if type(self.version) is not int or self.version < 1:
            raise DeclarationError(f"version={self.version!r} is not a whole number from 1.")
        for option, kind in (("if_running", IfRunning), ("if_untaken", IfUntaken)):
            if (value := getattr(self, option)) not in get_args(kind):
                choices = ", ".join(f'"{each}"' for each in get_args(kind))
                raise DeclarationError(f"{option}={value!r} is not known. Use one of {choices}.")


class Workflow(Generic[_M, _T]):
    """It stands wherever a saga class does. Called, it is its function, for use as a helper."""

    __saga__: type[WorkflowState]
    __name__: str

    def __init__(
        self,
        function: Callable[[Flow, _M], Coroutine[Any, Any, _T]],
        receives: Receives,
        options: _Options,
    ) -> None:
        update_wrapper(self, function)
        self.function, self.options, self.version = function, options, options.version
        parameters = list(inspect.signature(function).parameters.values())
        if not inspect.iscoroutinefunction(function) or len(parameters) < 2:
            raise DeclarationError(
                f"The workflow {self.__name__} must be an async function of a flow and a message: "
                f"async def {self.__name__}(flow: Flow, message: ...)."
            )
        self.starts = annotated_messages(self.__name__, function, parameters[1])
        given: Any = [receives] if isinstance(receives, type) else receives
        self.keys: dict[type[Message], KeyArgument] = (
            dict(given) if isinstance(given, Mapping) else dict.fromkeys(given)
        )
        if not all(isinstance(cls, type) and issubclass(cls, Message) for cls in self.keys):
            raise DeclarationError(
                f"{self.__name__} has receives={receives!r}. List message classes."
            )
        self.receives = tuple(self.keys)
        for cls in (*self.starts, *(each for each in self.receives if self.keys[each] is None)):
            _check_has_key(self, cls, options.key)
        self.__saga__ = state_class([self])

    def __call__(self, flow: Flow, message: _M) -> Coroutine[Any, Any, _T]:
        return self.function(flow, message)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            advice = " It is no task: start it by sending its first message with sagas.send."
            is_a_tasks = name in ("delay", "apply_async", "s", "si", "signature")
            raise AttributeError(f"A workflow has no {name!r}.{advice * is_a_tasks}")

    def __repr__(self) -> str:
        return f"<workflow {self.__name__}>"


def workflow(
    *,
    key: str | Sequence[str],
    receives: Receives = (),
    name: str | None = None,
    aliases: Sequence[str] = (),
    version: int = 1,
    if_running: IfRunning = "fail",
    if_untaken: IfUntaken = "fail",
    if_completed: Literal["restart", "ignore"] = "restart",
    if_missing: Literal["wait", "ignore"] = "wait",
    attempts: int | None = None,
    time_limit: Delay | None = None,
    journal: Literal["events", "full"] | None = None,
    retention: timedelta | float | None = None,
) -> Callable[[Callable[[Flow, _M], Coroutine[Any, Any, _T]]], Workflow[_M, _T]]:
    """Make ``async def name(flow, message)`` a saga, which that message starts.

    ``key`` names the message's field that tells instances apart. ``receives`` lists the messages
    that it takes later; as a dict, it also names the field in which each holds the key. Several
    versions may be registered under one ``name``: new instances start on the highest.
    ``if_running`` says what a second start for a live key does, and ``if_untaken`` what becomes of
    messages that the code never took. The other options are those of ``starts``, ``handles`` and
    ``Saga``.
    """
    fields = (key,) if isinstance(key, str) else tuple(key)
    policies = if_running, if_untaken, if_completed, if_missing
    options = _Options(
        fields, name, aliases, version, *policies, attempts, time_limit, journal, retention
    )
    return lambda function: Workflow(function, receives, options)


def state_class(versions: Sequence[Workflow[Any, Any]]) -> type[WorkflowState]:
    """The saga class that takes the messages of all these versions, with the highest's options."""
    by_version = {each.version: each for each in sorted(versions, key=lambda each: each.version)}
    latest = by_version[max(by_version)]
    options = latest.options
    limits: dict[str, Any] = {"attempts": options.attempts, "time_limit": options.time_limit}
    marks: dict[type[Message], Any] = {}
    for each in by_version.values():
        if each.options.key != options.key:
            raise DeclarationError(
                f"{each.__name__} and {latest.__name__} are versions of one workflow, so they "
                "must have the same key."
            )
        for cls, field in each.keys.items():
            marks[cls] = handles(key=field, if_missing=options.if_missing, **limits)
    for each in by_version.values():
        marks |= dict.fromkeys(each.starts, starts(if_completed=options.if_completed, **limits))
    marks |= dict.fromkeys((Sleep, ReceiveTimeout), on_timeout(**limits))
    members: dict[str, Any] = {
        f"on_{cls.__name__}_{n}": mark(_taking(cls)) for n, (cls, mark) in enumerate(marks.items())
    }
    members |= {
        "__module__": latest.function.__module__,
        "__workflow__": latest,
        "__workflows__": by_version,
        "__outcome_limits__": HandlerLimits.checked(**limits),
        "__annotations__": {field: _type_of(latest.starts[0], field) for field in options.key},
    }
    former = (each.options.aliases for each in by_version.values())
    aliases = [name for each in former for name in ([each] if isinstance(each, str) else each)]
    keywords = {"key": options.key, "name": options.name, "aliases": aliases}
    return types.new_class(
        latest.__name__,
        (WorkflowState,),
        keywords | {"journal": options.journal, "retention": options.retention},
        lambda namespace: namespace.update(members),
    )


def record_in(state: bytes | None) -> WorkflowState | None:
    """None if that is not a workflow's state. It needs none of the workflow's code."""
    values = codec.parse("The state", state) if state and b'"flow_tail"' in state else {}
    is_record = values.keys() >= {"flow_turns", "flow_tail", "flow_waits"}
    return WorkflowState.model_construct(**values) if is_record else None


def _taking(cls: type[Message]) -> Callable[..., None]:
    def take(self: Saga, message: Any, ctx: Any) -> None:
        """Only its annotation and its mark are used."""

    take.__annotations__ = {"message": cls}
    return take


def _check_has_key(made: Workflow[Any, Any], cls: type[Message], fields: Sequence[str]) -> None:
    for field in fields:
        if not keys.has_field(cls, field):
            advice = (
                f"Its fields are {', '.join(cls.model_fields) or 'none'}."
                if cls in made.starts
                else f'Name the field that holds it: receives={{{cls.__name__}: "..."}}.'
            )
            raise DeclarationError(
                f'{made.__name__} has the key "{field}", which {cls.__name__} lacks. {advice}'
            )


def _type_of(cls: type[Message], field: str) -> Any:
    return constrained_type(cls.model_fields[field]) if field in cls.model_fields else Any
