"""Messages and saga state to and from JSON."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import PydanticSerializationError

from celery_sagas.api.errors import InvalidArgument, problems
from celery_sagas.api.limits import MAX_DEPTH, check_size

JSON = "application/json"
_REPLACEMENT = "\ufffd".encode()

STORED_CONFIG = ConfigDict(
    hide_input_in_errors=True,
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_inf_nan="strings",
    validate_by_name=True,
)

_M = TypeVar("_M", bound=BaseModel)


def capture(model: _M, max_bytes: int) -> tuple[bytes, _M]:
    """The JSON to store, and the copy that reading it gives.

    Reading it back now finds a wrongly assigned field at the call, not 30 days later.
    """
    name = type(model).__name__
    try:
        body = _dump(model)
    except (ValueError, TypeError) as error:
        if "depth exceeded" in str(error):
            raise _too_deep(name) from None
        raise InvalidArgument(f"{name} cannot be stored as JSON: {error}") from None
    check_size(name, len(body), max_bytes)
    return body, load(type(model), body)


def load(cls: type[_M], body: bytes) -> _M:
    try:
        try:
            return cls.model_validate_json(body, by_name=True)
        except ValidationError as error:
            if error.error_count() > 1 or error.errors()[0]["type"] != "json_invalid":
                raise
            if "recursion limit" in error.errors()[0]["msg"]:
                raise _too_deep(cls.__name__) from None
        return cls.model_validate(parse(cls.__name__, body), by_name=True, strict=False)
    except ValidationError as error:
        raise InvalidArgument(f"{cls.__name__} is not valid: {problems(error)}.") from None


def parse(what: str, body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise InvalidArgument(f"{what} is not valid JSON: {error}.") from None


def plain_json(value: Any) -> bytes:
    """JSON that ``parse`` reads back exactly, whatever its strings hold."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogatepass")


def _too_deep(what: str) -> InvalidArgument:
    return InvalidArgument(f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels.")


def _dump(model: BaseModel) -> bytes:
    serializer = model.__pydantic_serializer__
    options: dict[str, Any] = {"round_trip": True, "by_alias": False, "warnings": False}
    try:
        body = serializer.to_json(model, **options)
        if body.isascii() or _REPLACEMENT not in body:
            return body
    except PydanticSerializationError as error:
        if "surrogate" not in str(error):
            raise
    # File names and cut-off emoji hold lone surrogates. pydantic's JSON refuses them in values,
    # and replaces them in keys.
    data = serializer.to_python(model, mode="json", **options)
    return plain_json(_with_exact_keys(data, serializer.to_python(model, **options)))


def _with_exact_keys(data: Any, original: Any) -> Any:
    """Put back the surrogates that pydantic's JSON mode replaces in dict keys."""
    if isinstance(data, dict) and isinstance(original, dict):
        return {
            exact if type(exact) is str else key: _with_exact_keys(data[key], original[exact])
            for key, exact in zip(data, original, strict=True)
        }
    if isinstance(data, list) and isinstance(original, list | tuple):
        return [_with_exact_keys(*pair) for pair in zip(data, original, strict=True)]
    return data
