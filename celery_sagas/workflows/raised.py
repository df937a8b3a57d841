"""How the record keeps what a step or task raised: its class, arguments, fields and cause."""

import builtins
import dataclasses
from contextlib import suppress
from enum import Enum
from functools import partial
from types import MemberDescriptorType
from typing import Any

from kombu.utils import json
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, subclasses
from celery_sagas.workflows.sets import steadied

# The key, in the body of a TaskFailed, of an exception that its call lists in ``raises``.
OF_TASK = "raised"
# Python has exception groups from 3.11.
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
_CONTAINERS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset)}
_SCALARS = (str, int, float, bool, type(None))


class ClassIsGone(LookupError):
    pass


def stored(error: Exception, ambient: BaseException | None) -> dict[str, Any] | None:
    """Return the error's stored form, or None if a replay could not raise it again.

    ``ambient`` is the exception that was being handled before the step.
    """
    data = _Writer(ambient).error(error)
    with suppress(ClassIsGone):
        restored(data)
        return data
    return None


def restored(data: dict[str, Any]) -> Exception:
    return _Reader().error(data)


class _Writer:
    """Writes all but JSON's scalars as ``[kind, content]``, and an error's repeats by number."""

    def __init__(self, ambient: BaseException | None) -> None:
        self._ambient = ambient
        self._errors: dict[int, int] = {}
        self._open: set[int] = set()

    def error(self, error: Exception) -> dict[str, Any]:
        self._errors[id(error)] = len(self._errors)
        data: dict[str, Any] = _named(type(error))
        if (made_from := _made_from(error)) is not None:
            data["made_from"] = self.value(made_from)
        built_in = {name: getattr(error, name, None) for name in _built_in_fields(type(error))}
        fields = {k: v for k, v in built_in.items() if v is not None and v is not self._ambient}
        parts = {"args": error.args, **fields, **vars(error)}
        return data | {"parts": {k: self.value(v) for k, v in parts.items()}}

    def value(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Exception):
            number = self._errors.get(id(value))
            return ["error", self.error(value)] if number is None else ["again", number]
        if id(value) in self._open:
            return _placeholder(value)
        self._open.add(id(value))
        try:
            return self._compound(value)
        except (TypeError, ValueError):
            return _placeholder(value)
        finally:
            self._open.remove(id(value))

    def _compound(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return ["enum", [_named(type(value)), self.value(value.value)]]
        if isinstance(value, dict):
            return ["dict", [[self.value(k), self.value(v)] for k, v in value.items()]]
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                return [name, list(map(self.value, value))]
        if isinstance(value, BaseModel):
            return ["model", [_named(type(value)), codec.write(value).decode()]]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return ["dataclass", [_named(type(value)), self.value(fields)]]
        return ["json", json.dumps(value)]


class _Reader:
    def __init__(self) -> None:
        self._errors: list[Exception] = []

    def error(self, data: dict[str, Any]) -> Exception:
        # It is numbered before the errors that it is made from. Until then, a stand-in serves.
        number = len(self._errors)
        self._errors.append(Exception(data["name"]))
        cls, made_from = _class(Exception, data), self.value(data.get("made_from"))
        if cls is ValidationError:
            error: Exception = _validation_error(*made_from or _from_format_2(*data["args"]))
        else:
            error = _GROUP.__new__(cls, *made_from) if made_from else _blank(cls)
        self._errors[number] = error
        if "parts" in data:
            parts = {name: steadied(self.value(each)) for name, each in data["parts"].items()}
        else:  # Format 2 kept only what JSON holds.
            parts = {} if cls is ValidationError else {"args": data["args"], **data["fields"]}
        for name, value in parts.items():
            with suppress(AttributeError, TypeError):  # The class derives it from the others.
                object.__setattr__(error, name, value)
        return error

    def value(self, tree: Any) -> Any:
        if not isinstance(tree, list):
            return tree
        match tree:
            case "error", data:
                try:
                    return self.error(data)
                except ClassIsGone:
                    return Exception(data["name"])
            case "again", number:
                return self._errors[number]
            case "json", text:
                return json.loads(text)
            case "dict", pairs:
                return {self.value(key): self.value(each) for key, each in pairs}
            case "enum", (named, content):
                return _class(Enum, named)(self.value(content))
            case "model", (named, text):
                with suppress(InvalidArgument):
                    return codec.load(_class(BaseModel, named), text.encode())
                return f"<{named['name']}>"
            case "dataclass", (named, fields):
                made = object.__new__(_class(object, named))
                for name, each in self.value(fields).items():
                    object.__setattr__(made, name, each)
                return made
        return _CONTAINERS[tree[0]](map(self.value, tree[1]))


def _named(cls: type) -> dict[str, str]:
    return {"module": cls.__module__, "name": cls.__qualname__}


def _class(base: Any, named: dict[str, Any]) -> Any:
    """Only classes that are already imported are searched. One that has moved is still found."""
    found = [cls for cls in subclasses(base) if cls.__qualname__ == named["name"]]
    if not found:
        raise ClassIsGone(named["name"])
    return ([cls for cls in found if cls.__module__ == named["module"]] or found)[-1]


def _blank(cls: type[Exception]) -> Exception:
    """Make an instance without its constructor, since that one's arguments are not known."""
    for base in cls.__mro__:
        if issubclass(base, Exception):
            with suppress(TypeError):
                return base.__new__(cls)
    raise ClassIsGone(cls.__qualname__)


def _built_in_fields(cls: type[Exception]) -> list[str]:
    """Return the names of the fields that are kept outside an exception's ``__dict__``."""
    slots = (
        name
        for base in cls.__mro__
        for name, each in vars(base).items()
        if isinstance(each, MemberDescriptorType)
    )
    # An AttributeError's "obj" may be anything of any size. A group is made from its own two.
    skipped = ("message", "exceptions") if issubclass(cls, _GROUP) else ("obj",)
    return ["__cause__", "__context__", *(name for name in slots if name not in skipped)]


def _made_from(error: Any) -> list[Any] | None:
    """Return what it must be given when it is made, for the classes that cannot be made blank."""
    if isinstance(error, ValidationError):
        return [error.title, error.errors(), "input_value=" not in str(error)]
    return [error.message, list(error.exceptions)] if isinstance(error, _GROUP) else None


def _from_format_2(title: str, errors: list[Any]) -> list[Any]:
    details = [{"type": kind, "msg": text, "loc": tuple(place)} for kind, text, place in errors]
    return [title, [each | {"input": None} for each in details], False]


def _validation_error(title: str, errors: list[Any], hides_input: bool) -> ValidationError:
    """Keep pydantic's own types, which have links to its manual, if they give the same words."""
    make = partial(ValidationError.from_exception_data, title, hide_input=hides_input)

    def custom(error: Any) -> Any:
        return error | {"type": PydanticCustomError(error["type"], error["msg"], error.get("ctx"))}

    details = [each if "url" in each else custom(each) for each in errors]
    for source in ("python", "json"):
        with suppress(KeyError, TypeError):
            made = make(details, input_type=source)
            if [each["msg"] for each in made.errors()] == [each["msg"] for each in errors]:
                return made
    return make(list(map(custom, errors)))


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"
