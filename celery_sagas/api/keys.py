"""Finding a saga's key in a message, and writing keys so that equal values give equal text."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from decimal import Context as DecimalContext
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from celery_sagas.api.decorators import Mark
from celery_sagas.api.errors import DeclarationError, InvalidArgument, problems, subclasses
from celery_sagas.api.limits import MAX_NAME, check_name
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.api.times import UTC

KeyFinder = Callable[[Message, Mapping[str, str]], Sequence[object]]

# The default context would round long numbers, and so merge different keys.
_EXACT = DecimalContext(prec=10 * MAX_NAME)


def blank(cls: type[Saga], values: Sequence[object]) -> Saga:
    """A saga that has its key, converted to the declared types, and otherwise its defaults."""
    fields = cls.__key_fields__
    if len(values) != len(fields):
        raise InvalidArgument(f"the key of {cls.__name__} needs one value for each of {fields}")
    given = {}
    for place, field in enumerate(fields):
        given[field] = values[place]
        if given[field] is None:
            raise InvalidArgument(f'there is no value for "{field}"')
    try:
        return cls.model_validate(given, by_name=True, strict=False)
    except ValidationError as error:
        raise InvalidArgument(problems(error)) from None


def key_of(saga: Saga) -> str:
    """The key as stored: one value as plain text, several as a JSON array of texts."""
    fields = saga.__key_fields__
    if len(fields) == 1:
        return check_name("The key", key_part(getattr(saga, fields[0])))
    return check_name("The key", join_key([key_part(getattr(saga, field)) for field in fields]))


def value_of(cls: type[Saga], text: str) -> Any:
    """Return the value that a stored key stands for, or a tuple if it has several fields."""
    fields = cls.__key_fields__
    try:
        saga = blank(cls, [text] if len(fields) == 1 else json.loads(text))
    except ValueError:
        return text
    values = tuple(getattr(saga, field) for field in fields)
    return values[0] if len(fields) == 1 else values


def join_key(parts: Sequence[str]) -> str:
    return json.dumps(parts, ensure_ascii=False, separators=(",", ":"))


def key_part(value: object) -> str:
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) <= MAX_NAME:
        return f"{value.normalize(_EXACT):f}" if value else "0"
    if isinstance(value, float):
        return repr(value + 0.0)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        value = value.astimezone(UTC)
    if isinstance(value, set | frozenset):
        value = sorted(map(key_part, value))
    plain = to_jsonable_python(value, bytes_mode="base64")
    return plain if isinstance(plain, str) else json.dumps(plain, sort_keys=True)


def key_finder(label: str, saga: type[Saga], message: type[Message], mark: Mark) -> KeyFinder:
    """How one handler gets from its message to the values of the saga's key."""
    fields, key, header = (mark.by,) if mark.by else saga.__key_fields__, mark.key, mark.header
    if header is not None and key is not None and len(fields) == 1:
        raise DeclarationError(f"{label} has both key= and header=. Keep only one of them.")
    if callable(key):
        if header is not None:
            raise DeclarationError(f"{label} has header= and a function as key=. Keep one.")
        return lambda found, _: spread(key(found), len(fields))
    names: list[str | None] = list(fields if key is None else spread(key, len(fields)))
    if len(names) != len(fields):
        raise DeclarationError(
            f"{label} has key={key!r}, but the key of {saga.__name__} is {fields}. "
            "Name one message field for each."
        )
    lacking = [name for name in names if not has_field(message, str(name))]
    if header is not None:
        names[_header_position(label, header, names, lacking)] = None
    elif lacking:
        raise DeclarationError(
            f'{label} handles {message.__name__}, which has no field "{lacking[0]}" to find the '
            f'saga by. Name the field that holds it: @{mark.role}(key="..."), or its header with '
            'header="...". A handler that takes only replies needs none: @handles(reply=True).'
        )
    return lambda found, headers: [
        _header(headers, str(header)) if name is None else getattr(found, name, None)
        for name in names
    ]


def spread(key: object, count: int) -> Sequence[Any]:
    """A key, as a caller gives it, as one value for each field."""
    if isinstance(key, tuple | list) and (count > 1 or len(key) == 1):
        return key
    return (key,)


def has_field(message: type[Message], name: str) -> bool:
    if name in message.model_fields or isinstance(getattr(message, name, None), property):
        return True
    children = list(subclasses(message))[1:]
    return bool(children) and all(name in child.model_fields for child in children)


def _header_position(
    label: str, header: str, names: list[str | None], lacking: list[str | None]
) -> int:
    if len(names) == 1:
        return 0
    if len(lacking) == 1:
        return names.index(lacking[0])
    if header in names and not lacking:
        return names.index(header)
    raise DeclarationError(
        f'{label} has header="{header}", which can fill one part of the key {tuple(names)}. '
        "The message must have a field for each other part."
    )


def _header(headers: Mapping[str, str], name: str) -> str:
    if not headers.get(name, "").strip():
        raise InvalidArgument(f'the header "{name}" is absent or blank')
    return headers[name]
