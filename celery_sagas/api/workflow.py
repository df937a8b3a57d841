"""Declaring a workflow: an async function, and the saga class that holds its record."""

import inspect
import types
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial, update_wrapper
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    get_args,
    overload,
)

from celery_sagas.api import codec, keys, task_arguments
from celery_sagas.api.annotations import constrained_type, evaluated, messages_in
from celery_sagas.api.arguments import Arguments, Parameters, any_field_names
from celery_sagas.api.decorators import HandlerLimits, KeyArgument, handles, on_timeout, starts
from celery_sagas.api.errors import DeclarationError, InvalidArgument
from celery_sagas.api.flow import Flow
from celery_sagas.api.ids import new_id
from celery_sagas.api.lookups import Lookup
from celery_sagas.api.message import Message, TaskFailed, TaskSucceeded
from celery_sagas.api.saga import Saga
from celery_sagas.api.starting import Startable
from celery_sagas.api.timeouts import SLEEP
from celery_sagas.api.times import Delay

_P = ParamSpec("_P")
_T = TypeVar("_T")
Code = Callable[Concatenate[Flow, _P], Coroutine[Any, Any, _T]]
Receives = Sequence[type[Message]] | Mapping[type[Message], KeyArgument | Lookup]
IfRunning = Literal["fail", "queue", "replace", "ignore"]
IfUntaken = Literal["fail", "ignore"]


class Sleep(Message, name=SLEEP):
    """Stands for the timeout that ``flow.sleep`` makes. Name it in ``explore(timeouts=)``."""


class ReceiveTimeout(Message, name="flow.receive"):
    """Stands for the timeout that ``flow.receive(timeout=...)`` makes."""


class WorkflowState(Saga):
    """Holds a workflow's record, with a line for each turn: an input, and what was then awaited."""

    # The code of each version, and of the highest.
    __workflows__: ClassVar[dict[int, "Workflow[..., Any]"]]
    __workflow__: ClassVar["Workflow[..., Any]"]
    __unjournaled__ = (
        *("flow_version", "flow_messages", "flow_rewinds", "flow_run", "flow_turns", "flow_size"),
        *("flow_tail", "flow_waits", "flow_forgotten", "flow_delayed", "flow_fields", "flow_kept"),
        "flow_renewals",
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
    # The points from which ``flow.random`` gives new values, as ``workflows.chance`` explains.
    flow_renewals: list[tuple[int, int, int, int, int]] = []
    # What ``flow.set`` has published; and what it had by the last restart.
    flow_fields: dict[str, Any] = {}
    flow_kept: dict[str, Any] = {}

    def __published__(self) -> dict[str, Any]:
        return self.flow_fields

    @classmethod
    def version_for(cls, message: type[Message]) -> int | None:
        """The highest version that such a message starts."""
        able = (n for n, each in cls.__workflows__.items() if issubclass(message, each.starts))
        return max(able, default=None)

    @classmethod
    def newest_form(cls, message: Message) -> Message:
        """Return a start's plain arguments as those of the highest version that takes them."""
        for code in reversed(cls.__workflows__.values()) if isinstance(message, Arguments) else ():
            if isinstance(message, code.starts):
                break
            if code.parameters:
                with suppress(InvalidArgument):
                    return code.parameters.taken_over(message)
        return message

    @classmethod
    def start_from(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Message:
        """Return the start of the highest version that takes these arguments."""
        refusals = []
        for code in reversed(cls.__workflows__.values()):
            try:
                return code.start_from(args, kwargs)
            except InvalidArgument as error:
                refusals.append(error)
        raise refusals[0]

    @classmethod
    def start_from_task(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Message:
        """Return the start for a signature's arguments, in which a message is a dict."""
        with suppress(InvalidArgument):
            return cls.start_from(args, kwargs)
        versions = reversed(cls.__workflows__.values())
        classes = tuple(each for code in versions if not code.parameters for each in code.starts)
        return task_arguments.message_in(args, kwargs, classes) or cls.start_from(args, kwargs)

    def flow_succeeded(self, outcome: TaskSucceeded[Any], ctx: Any) -> None:
        """Names the outcome's class. The workflow's program takes every input itself."""

    def flow_failed(self, outcome: TaskFailed, ctx: Any) -> None:
        """The same."""


@dataclass(frozen=True)
class _Options:
    key: tuple[str, ...]
    lookups: tuple[str, ...]
    name: str | None
    aliases: tuple[str, ...]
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


class Workflow(Startable[_P, _T]):
    """A function that ``@workflow`` has decorated. Start it as you would a Celery task.

    You can pass a workflow to any method that takes a saga class. Calling it directly starts
    nothing: it runs as a plain coroutine, so one workflow can use another as a helper.
    """

    __saga__: type[WorkflowState]

    def __init__(self, function: Code[_P, _T], receives: Receives, options: _Options) -> None:
        update_wrapper(self, function)
        self.function, self.options, self.version = function, options, options.version
        self.name = options.name or self.__name__
        self.starts, self.parameters = self._read_parameters()
        given: Any = [receives] if isinstance(receives, type) else receives
        # The message classes in `receives`, each with the place where it has the key.
        self.keys: dict[type[Message], KeyArgument | Lookup] = (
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

    def __call__(self, flow: Flow, *args: _P.args, **kwargs: _P.kwargs) -> Coroutine[Any, Any, _T]:
        return self.function(flow, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<workflow {self.__name__}>"

    @cached_property
    def returns(self) -> Any:
        """The annotation of its result. It is Any if that is only there for type checking."""
        annotation = inspect.signature(self.function).return_annotation
        if annotation is not inspect.Signature.empty:
            with suppress(DeclarationError):
                return evaluated(self.__name__, self.function, annotation)
        return Any

    def start_from(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Message:
        if self.parameters:
            return self.parameters.message(args, kwargs)
        given = [*args, *kwargs.values()]
        if len(given) == 1 and isinstance(given[0], self.starts):
            return given[0]
        wanted = " or ".join(cls.__name__ for cls in self.starts)
        found = ", ".join(type(each).__name__ for each in given) or "nothing"
        raise InvalidArgument(f"{self.__name__} takes a {wanted}, not {found}.")

    def task_names(self, app: Any) -> list[str]:
        """Return first the name that ``@app.task`` would give it, and then its other names."""
        stored, module = (self.name, *self.options.aliases), self.function.__module__
        plain = (each for each in (self.__name__, *stored) if "." not in each)
        names = self.options.name, *(app.gen_task_name(each, module) for each in plain), *stored
        return list(dict.fromkeys(filter(None, (*names, *map(continuation_name, stored)))))

    def begin(self, flow: Flow, start: Message) -> Coroutine[Any, Any, _T]:
        """Call the function with the message that starts it, or with the arguments in that."""
        function: Callable[..., Coroutine[Any, Any, _T]] = self.function
        if self.parameters is None:
            return function(flow, start)
        bound = self.parameters.bound(start)
        return function(flow, *bound.args, **bound.kwargs)

    def _read_parameters(self) -> tuple[tuple[type[Message], ...], Parameters | None]:
        """Return the classes of its starts, and its parameters unless it takes a message."""
        function, label = self.function, self.__name__
        parameters = list(inspect.signature(function).parameters.values())
        if not inspect.iscoroutinefunction(function) or not parameters or _is_data(parameters[0]):
            raise DeclarationError(
                f"The workflow {label} must be an async function that first takes a flow: "
                f"async def {label}(flow: Flow, ...)."
            )
        takes_one = parameters[1:] and all(e.default is not e.empty for e in parameters[2:])
        first = evaluated(label, function, parameters[1].annotation) if takes_one else None
        if classes := messages_in(first):
            return classes, None
        suffix = f".v{self.version}" * (self.version != 1)
        made = Parameters(function, [each + suffix for each in (self.name, *self.options.aliases)])
        return (made.cls,), made


class Declaring(Protocol):
    """The decorator that ``workflow(...)`` returns."""

    def __call__(self, function: Code[_P, _T], /) -> Workflow[_P, _T]: ...


@overload
def workflow(function: Code[_P, _T], /) -> Workflow[_P, _T]: ...
@overload
def workflow(
    *,
    key: str | Sequence[str] | None = None,
    receives: Receives = (),
    lookups: str | Sequence[str] = (),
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
) -> Declaring: ...
def workflow(
    function: Any = None,
    /,
    *,
    key: str | Sequence[str] | None = None,
    receives: Receives = (),
    lookups: str | Sequence[str] = (),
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
) -> Any:
    """Turn ``async def name(flow, ...)`` into a workflow, which you can start like a Celery task.

    After ``flow``, the function takes annotated arguments, or one message.

    - ``key`` names the argument, or the message's field, that tells one instance from another. With
      no key, each start makes a new instance.
    - ``receives`` lists the message classes that the code waits for with ``flow.receive``. As a
      dict, it maps each class to the field that holds the key, or to a ``Lookup``.
    - ``lookups`` names the fields of ``flow.set`` by which an instance can be found.
    - ``version`` lets you register several functions under one ``name``. New instances start on the
      highest version.
    - ``if_running`` says what becomes of a second start while its key is live. With ``"fail"`` the
      start goes to the failed list, and with ``"queue"`` it waits for the end of the run.
      ``"replace"`` aborts the run and starts a new one, and ``"ignore"`` drops the start.
    - ``if_untaken`` says what becomes of messages that the code has not received when it ends. With
      ``"fail"`` they go to the failed list, and ``"ignore"`` drops them.

    The other options are those of ``starts``, ``handles`` and ``Saga``.
    """
    names = _tuple(key or ()), _tuple(lookups), name, _tuple(aliases)
    policies = if_running, if_untaken, if_completed, if_missing
    options = _Options(*names, version, *policies, attempts, time_limit, journal, retention)
    declare = partial(Workflow, receives=receives, options=options)
    return declare if function is None else declare(function)


def state_class(versions: Sequence[Workflow[..., Any]]) -> type[WorkflowState]:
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
            route = _route(field, is_keyless=not options.key)
            marks[cls] = handles(**route, if_missing=options.if_missing, **limits)
    # Routing puts the message's own id in the place of this key.
    start_key = None if options.key else lambda _: new_id()
    start = starts(key=start_key, if_completed=options.if_completed, **limits)
    for each in by_version.values():
        marks |= dict.fromkeys(each.starts, start)
    marks |= dict.fromkeys((Sleep, ReceiveTimeout), on_timeout(**limits))
    members: dict[str, Any] = {
        f"on_{cls.__name__}_{n}": mark(_taking(cls)) for n, (cls, mark) in enumerate(marks.items())
    }
    key_types = {field: _type_of(latest.starts[0], field) for field in options.key} or {"id": str}
    members |= {
        "__module__": latest.function.__module__,
        "__workflow__": latest,
        "__workflows__": by_version,
        "__outcome_limits__": HandlerLimits.checked(**limits),
        "__is_keyless__": not options.key,
        "__annotations__": key_types,
    }
    keywords = {
        "key": tuple(key_types),
        "name": options.name,
        "aliases": [name for each in by_version.values() for name in each.options.aliases],
        "lookups": list({n: None for each in by_version.values() for n in each.options.lookups}),
    }
    with any_field_names():
        return types.new_class(
            latest.__name__,
            (WorkflowState,),
            keywords | {"journal": options.journal, "retention": options.retention},
            lambda namespace: namespace.update(members),
        )


def latest_version(cls: type[Saga]) -> Workflow[..., Any]:
    """Return the highest version of the workflow whose state this class holds."""
    return cast(type[WorkflowState], cls).__workflow__


def continuation_name(stored_name: str) -> str:
    """Return the task name that passes a result on. It outlasts a move to another module."""
    return f"sagas.result.{stored_name}"


def record_in(state: bytes | None) -> WorkflowState | None:
    """Read a workflow's state without its code. Return None for any other saga's state."""
    values = codec.parse("The state", state) if state and b'"flow_tail"' in state else {}
    is_record = values.keys() >= {"flow_turns", "flow_tail", "flow_waits"}
    return WorkflowState.model_construct(**values) if is_record else None


def _route(given: KeyArgument | Lookup, *, is_keyless: bool) -> dict[str, Any]:
    """Return the options of ``handles`` for one entry of ``receives``."""
    if isinstance(given, Lookup):
        return {"by": given.field, "key": given.key}
    return {"reply": True} if is_keyless and given is None else {"key": given}


def _tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _is_data(parameter: inspect.Parameter) -> bool:
    """Return whether a first parameter is plainly not the flow, as in a task that was converted."""
    plain = (int, str, float, bool, bytes, list, dict)
    return parameter.annotation in (*plain, *(each.__name__ for each in plain))


def _taking(cls: type[Message]) -> Callable[..., None]:
    def take(self: Saga, message: Any, ctx: Any) -> None:
        """Only its annotation and its mark are used."""

    take.__annotations__ = {"message": cls}
    return take


def _check_has_key(made: Workflow[..., Any], cls: type[Message], fields: Sequence[str]) -> None:
    for field in fields:
        if not keys.has_field(cls, field):
            if made.parameters and cls in made.starts:
                raise DeclarationError(
                    f'{made.__name__} has the key "{field}", but no such argument. It takes '
                    f"{', '.join(cls.model_fields) or 'none'}."
                )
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
