"""The fields, other than its key, that a saga can be found by."""

from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from celery_sagas.api import keys
from celery_sagas.api.annotations import constrained_type
from celery_sagas.api.decorators import KeyArgument
from celery_sagas.api.errors import DeclarationError, InvalidArgument, problems, suggestion
from celery_sagas.api.limits import MAX_NAME, check_name
from celery_sagas.api.saga import Saga

_COLLECTIONS = (list, tuple, set, frozenset, deque)
# It sorts after the names of sagas, so that a value is locked after them, wherever it is locked.
LOCK_MARK = "~"


@dataclass(frozen=True)
class Lookup:
    """Routes a message to workflows by a field other than their key. Use it in ``receives``.

    The message goes to every instance whose lookup ``field`` holds the message's value. Give
    ``key`` if the message has that value in a field of another name.
    """

    field: str
    key: KeyArgument = None


def as_published(field: str, value: object) -> Any:
    """Return a value as a workflow's field holds it, in JSON's shapes."""
    try:
        return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings")
    except (PydanticSerializationError, ValueError) as error:
        raise InvalidArgument(f'The field "{field}" cannot be stored as JSON: {error}.') from None


def lock_name(saga_name: str, field: str) -> str:
    """The saga type under which a value is locked and waited for, as if it were a key."""
    return f"{LOCK_MARK}{saga_name}.{field}"


def saga_name_in(name: str) -> str:
    return name[1:].rpartition(".")[0] if name.startswith(LOCK_MARK) else name


def check_declared(cls: type[Saga]) -> None:
    for field in cls.__lookups__:
        if field not in cls.model_fields and not _is_workflow(cls):
            raise DeclarationError(
                f'{cls.__name__} has the lookup "{field}", but no such field.'
                + suggestion(field, cls.model_fields)
            )
        if any(len(lock_name(name, field)) > MAX_NAME for name in cls.__stored_names__):
            raise DeclarationError(f"{cls.__name__} and {field} have too long names for a lookup.")


def why_not_declared(cls: type[Saga], field: str) -> str | None:
    if field in cls.__lookups__:
        return None
    known = ", ".join(f'"{each}"' for each in cls.__lookups__)
    return f'{cls.__name__} has no lookup "{field}". ' + (
        f"It has {known}." if known else f'Declare it with the keyword lookups=("{field}",).'
    )


def text_of(cls: type[Saga], field: str, value: object) -> str:
    """One value as the index holds it: converted to the field's type, and written as a key is."""
    if problem := why_not_declared(cls, field):
        raise InvalidArgument(problem)
    if value is None or isinstance(value, _COLLECTIONS):
        raise InvalidArgument(f'"{field}" is looked up by one value, not by {value!r:.80}')
    if _is_workflow(cls):
        return _texts(field, [as_published(field, value)])[0]
    try:
        converted = _adapter(cls, field).validate_python(value, strict=False)
    except ValidationError as error:
        for adapter in _element_adapters(cls, field):
            with suppress(ValidationError):
                return _texts(field, adapter.validate_python(value, strict=False))[0]
        raise InvalidArgument(f'{value!r:.80} is no "{field}": {problems(error)}') from None
    return _texts(field, converted)[0]


def held_by(saga: Saga) -> dict[str, frozenset[str]]:
    cls = type(saga)
    if (fields := saga.__published__()) is not None:
        return {field: frozenset(_texts(field, fields.get(field))) for field in cls.__lookups__}
    return {
        field: frozenset(
            _texts(field, _adapter(cls, field).validate_python(getattr(saga, field), strict=False))
            if getattr(saga, field) is not None
            else ()
        )
        for field in cls.__lookups__
    }


def _is_workflow(cls: type[Saga]) -> bool:
    return cls.__published__ is not Saga.__published__


def _texts(field: str, value: Any) -> list[str]:
    items: Iterable[object] = value if isinstance(value, (*_COLLECTIONS, dict)) else [value]
    what = f'A value of the lookup "{field}"'
    return [check_name(what, keys.key_part(each)) for each in items if each is not None]


@cache
def _element_adapters(cls: type[Saga], field: str) -> list[TypeAdapter[Any]]:
    return [TypeAdapter(each) for each in _element_types(cls.model_fields[field].annotation)]


def _element_types(annotation: Any) -> list[Any]:
    """Of a collection's elements, or a dict's keys."""
    origin, inside = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return [found for each in inside for found in _element_types(each)]
    if not (isinstance(origin, type) and issubclass(origin, Collection)) or issubclass(
        origin, str | bytes
    ):
        return []
    return [e for e in (inside if origin is tuple else inside[:1]) if e is not ...] or [Any]


@cache
def _adapter(cls: type[Saga], field: str) -> TypeAdapter[Any]:
    return TypeAdapter(constrained_type(cls.model_fields[field]))
