"""Declaring a workflow: an async function, and the saga class that holds its record."""

import inspect
import types
from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import timedelta
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NoReturn, TypeVar

from celery_sagas.api import keys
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


class Sleep(Message, name=SLEEP):
    """The payload of the timeout behind ``flow.sleep``. Name it in ``explore(timeouts=)``."""


class ReceiveTimeout(Message, name="flow.receive"):
    """The payload of the timeout behind ``flow.receive``."""


class WorkflowState(Saga):
    """A turn is an input and what the code then awaited. Each is one line of the record."""

    __workflow__: ClassVar["Workflow[Any, Any]"]
    __unjournaled__ = ("flow_run", "flow_turns", "flow_size", "flow_tail", "flow_waits")

    # How often it has restarted; and since then, its turns and their length.
    flow_run: int = 0
    flow_turns: int = 0
    flow_size: int = 0
    # The newest turns. The others are in pages.
    flow_tail: str = ""
    # What it waits for, and where in the code.
    flow_waits: list[str] = []

    def flow_succeeded(self, outcome: TaskSucceeded[Any], ctx: Any) -> None:
        """Names the outcome's class. The workflow's program takes every input itself."""

    def flow_failed(self, outcome: TaskFailed, ctx: Any) -> None:
        """The same."""


class Workflow(Generic[_M, _T]):
    """It stands wherever a saga class does. Called, it is its function, for use as a helper."""

    __saga__: type[WorkflowState]
    __name__: str

    def __init__(
        self, function: Callable[[Flow, _M], Coroutine[Any, Any, _T]], receives: Receives
    ) -> None:
        update_wrapper(self, function)
        self.function = function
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
    if_completed: Literal["restart", "ignore"] = "restart",
    if_missing: Literal["wait", "ignore"] = "wait",
    attempts: int | None = None,
    time_limit: Delay | None = None,
    journal: Literal["events", "full"] | None = None,
    retention: timedelta | float | None = None,
) -> Callable[[Callable[[Flow, _M], Coroutine[Any, Any, _T]]], Workflow[_M, _T]]:
    """Make ``async def name(flow, message)`` a saga, which that message starts.

    ``key`` names the message's field that tells instances apart. ``receives`` lists the messages
    that it takes later; as a dict, it also names the field in which each holds the key. The
    other options are those of ``starts``, ``handles`` and ``Saga``.
    """

    def declare(function: Callable[[Flow, _M], Coroutine[Any, Any, _T]]) -> Workflow[_M, _T]:
        made = Workflow(function, receives)
        fields = (key,) if isinstance(key, str) else tuple(key)
        limits: dict[str, Any] = {"attempts": attempts, "time_limit": time_limit}
        marks = {cls: starts(if_completed=if_completed, **limits) for cls in made.starts}
        for cls in (*made.starts, *(each for each in made.receives if made.keys[each] is None)):
            _check_has_key(made, cls, fields)
        for cls in made.receives:
            marks.setdefault(cls, handles(key=made.keys[cls], if_missing=if_missing, **limits))
        marks |= dict.fromkeys((Sleep, ReceiveTimeout), on_timeout(**limits))
        members: dict[str, Any] = {
            f"on_{cls.__name__}_{n}": mark(_taking(cls))
            for n, (cls, mark) in enumerate(marks.items())
        }
        members |= {"__module__": function.__module__, "__workflow__": made}
        members["__outcome_limits__"] = HandlerLimits.checked(attempts, time_limit)
        members["__annotations__"] = {field: _type_of(made.starts[0], field) for field in fields}
        keywords = {"key": fields, "name": name, "aliases": aliases, "ordered": True}
        made.__saga__ = types.new_class(
            made.__name__,
            (WorkflowState,),
            keywords | {"journal": journal, "retention": retention},
            lambda namespace: namespace.update(members),
        )
        return made

    return declare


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
