"""How a workflow's record keeps results and errors, and how its entries are named."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Generic, TypeVar, get_type_hints

from pydantic import PydanticUserError, ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, Unrecoverable, subclasses
from celery_sagas.api.flow import CallFailed, Wait
from celery_sagas.api.message import Message, TaskFailed, TaskSucceeded
from celery_sagas.api.stored import Stored

_T = TypeVar("_T")
# Gives the message that a stored name and a body stand for.
Read = Callable[[str, str], Message]
# An OSError keeps these outside its ``__dict__``.
_OS_FIELDS = ("errno", "strerror", "filename")


class _Step(Stored, Generic[_T], name="Step"):
    result: _T


def text(body: bytes) -> str:
    return body.decode("utf-8", "surrogatepass")


def body(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def described(entry: list[Any]) -> str:
    kind, label = entry[:2]
    if kind == "withdrawn":
        return f"the withdrawal of {label or 'a sleep'}"
    return f'{kind} "{label}"' if label else str(kind)


def is_same(entry: list[Any], kind: str, wait: Wait[Any]) -> bool:
    if entry[0] != kind:
        return False
    if wait.kind == "sleep" and None in (entry[1], wait.label):
        return True
    named = wait.given.get("cls") or wait.given.get("target")
    return entry[1] in getattr(named, "__stored_names__", (wait.label,))


def too_long(name: str, limit: str) -> Unrecoverable:
    return Unrecoverable(
        f"The record of {name} has reached its limit of {limit}. In a loop that never ends, call "
        "flow.restart(message) now and then, to begin again with an empty record."
    )


def no_record(name: str, key: str) -> Unrecoverable:
    return Unrecoverable(
        f"{name} {key!r} was started by a saga class, so the workflow has no record of it. Keep "
        "that class until its instances have ended, and give the workflow another name=."
    )


def outcome(wait: Wait[Any], succeeded: bool, stored: str) -> tuple[Any, Exception | None]:
    try:
        if not succeeded:
            return None, CallFailed(**dict(codec.load(TaskFailed, body(stored))))
        cls: Any = TaskSucceeded.__class_getitem__(wait.given["returns"])
        return codec.load(cls, body(stored)).result, None
    except (InvalidArgument, PydanticUserError) as error:
        raise Unrecoverable(
            f"What {wait.label} gave does not fit the returns= at {wait.where}. {error}"
        ) from None


def step_success(wait: Wait[Any], result: Any, max_bytes: int) -> Any:
    try:
        cls = _result_class(wait.given["function"])
        return text(codec.dump(cls.model_construct(result=result), max_bytes))
    except (InvalidArgument, PydanticUserError) as error:
        raise Unrecoverable(
            f"The result of the step {wait.label} at {wait.where} cannot be stored. Return an id, "
            f"plain values or a pydantic model, and annotate it. {error}"
        ) from None


def step_failure(error: Exception) -> dict[str, Any] | None:
    """Its class, and as much of it as JSON holds. None if a replay could not raise it again."""
    fields = dict(vars(error))
    if isinstance(error, OSError):
        fields |= {name: found for name in _OS_FIELDS if (found := getattr(error, name))}
    data = {
        "module": type(error).__module__,
        "name": type(error).__qualname__,
        "args": list(error.args) if _is_json(list(error.args)) else [str(error)],
        "fields": {name: value for name, value in fields.items() if _is_json(value)},
    }
    if isinstance(error, ValidationError):
        data["args"] = [error.title, [[e["type"], e["msg"], e["loc"]] for e in error.errors()]]
    return None if _restored(type(error), data) is None else data


def step_result(wait: Wait[Any], data: Any) -> tuple[Any, Exception | None]:
    """A first run gets its result from here too, so that a replay gets just the same."""
    if isinstance(data, str):
        try:
            return codec.load(_result_class(wait.given["function"]), body(data)).result, None
        except (InvalidArgument, PydanticUserError) as error:
            raise Unrecoverable(
                f"The recorded result of the step {wait.label} at {wait.where} no longer fits its "
                f"annotation. {error}"
            ) from None
    named = [cls for cls in subclasses(Exception) if cls.__qualname__ == data["name"]]
    if not (found := [cls for cls in named if cls.__module__ == data["module"]] or named):
        raise Unrecoverable(
            f"The step {wait.label} at {wait.where} raised {data['name']}, a class that is gone."
        )
    return None, _restored(found[-1], data)


def _restored(cls: type[Exception], data: dict[str, Any]) -> Exception | None:
    """Its own constructor is passed over, since what that was given is not known."""
    if cls is ValidationError:
        title, errors = data["args"]
        details = [
            InitErrorDetails(type=PydanticCustomError(kind, text), loc=tuple(place), input=None)
            for kind, text, place in errors
        ]
        return ValidationError.from_exception_data(title, details)
    for base in cls.__mro__:
        if issubclass(base, Exception):
            with suppress(TypeError, AttributeError):
                restored = base.__new__(cls)
                for name, value in {"args": tuple(data["args"]), **data["fields"]}.items():
                    object.__setattr__(restored, name, value)
                return restored
    return None


def _result_class(function: Any) -> Any:
    plain = getattr(function, "func", function)
    annotation = getattr(plain, "__annotations__", {}).get("return", Any)
    return _step_of(plain) if isinstance(annotation, str) else _Step.__class_getitem__(annotation)


@lru_cache(maxsize=1024)
def _step_of(function: Any) -> Any:
    """Only the result's annotation is evaluated: the others may be for type checking alone."""
    holder = type("Holder", (), {"__annotations__": {"return": function.__annotations__["return"]}})
    try:
        hints = get_type_hints(holder, getattr(function, "__globals__", {}))
    except NameError as error:
        raise InvalidArgument(f"Its annotation cannot be resolved: {error}.") from None
    return _Step.__class_getitem__(hints["return"])


def _is_json(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError, RecursionError):
        return False
