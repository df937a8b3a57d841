"""JSON that an operator typed, checked against the class it stands for."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from celery_sagas.api import codec, numbers, state
from celery_sagas.api.errors import InvalidArgument, suggestion
from celery_sagas.api.limits import check_size
from celery_sagas.api.message import Message

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[][{},:]|[^][{},:"\s]+')
# Past this, indenting would take too long.
_DEEPEST = 40
_TOO_DEEP = "The JSON is nested too deeply."


def typed_object(text: str, max_bytes: int) -> dict[str, object]:
    check_size("The JSON", len(text), max_bytes)
    try:
        values = parse_json(text)
    except ValueError as error:
        raise InvalidArgument(
            f"Cannot read that: {error}. Names and text need double quotes."
        ) from None
    if not isinstance(values, dict):
        raise InvalidArgument('The JSON must be an object, such as {"field": "value"}.')
    return values


def typed_result(text: str | None) -> Any:
    """Read what a task is said to have returned. With no text, that is None."""
    try:
        return parse_json(text or "null")
    except ValueError as error:
        raise InvalidArgument(f"The result is {error}. Put text in double quotes.") from None


def typed_message(cls: type[Message], text: str, max_bytes: int) -> Message:
    values = typed_object(text, max_bytes)
    fields = cls.model_fields
    known = {*fields, *(field.alias for field in fields.values() if field.alias)}
    # Pydantic would drop a misspelt field, and the edit would seem to have worked.
    if cls.model_config.get("extra") != "allow" and (unknown := sorted(values.keys() - known)):
        raise InvalidArgument(
            f'{cls.__name__} has no field "{unknown[0]}".{suggestion(unknown[0], known)}'
        )
    body = codec.plain_json(exactly(values, cls))
    if nested := state.unknown_in(codec.load(cls, body), body):
        raise InvalidArgument(
            f'{cls.__name__} has no field "{nested[0]}", so its value would be lost.'
        )
    return codec.load(cls, body)


def exactly(value: Any, annotation: Any = Any) -> Any:
    """Return what `parse_json` gave, in the form in which that type loses none of its digits."""
    try:
        return numbers.fitted(value, annotation)
    except RecursionError:
        raise InvalidArgument(_TOO_DEEP) from None


def as_typed(value: Any) -> str:
    """Return what `parse_json` gave as JSON again, for a reader that knows its type."""
    try:
        return numbers.dumps(value)
    except RecursionError:
        raise InvalidArgument(_TOO_DEEP) from None


def indented(text: str) -> str:
    """Indent JSON without reading its values, so that no number is rounded. Other text stays."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return "".join(_indented(_JSON_TOKEN.findall(text)))


def _indented(tokens: Iterable[str]) -> Iterator[str]:
    depth = 0
    for token in tokens:
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        line = "\n" + "  " * min(depth, _DEEPEST)
        if token in ("{", "[", ","):
            yield token + line
        elif token in ("}", "]"):
            yield line + token
        else:
            yield ": " if token == ":" else token


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError. Pass the result through `exactly` or `as_typed` before it is stored."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=numbers.read)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg} at character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values and values[name] != value:
            raise ValueError(f'"{name}" is given twice')
        values[name] = value
    return values
