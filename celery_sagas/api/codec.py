"""Messages and saga state to and from JSON."""

import json
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, RootModel, ValidationError
from pydantic_core import PydanticSerializationError

from celery_sagas.api import numbers, results, sameness
from celery_sagas.api.errors import InvalidArgument, problems
from celery_sagas.api.limits import MAX_DEPTH, check_size
from celery_sagas.api.places import place_of

JSON = "application/json"
_SHAPES = f'"{results.SHAPES}"'.encode()
_REPLACEMENT = "\ufffd".encode()

STORED_CONFIG = ConfigDict(
    hide_input_in_errors=True,
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_inf_nan="strings",
    validate_by_name=True,
)
# Settings that have no effect on how a value is written or read.
_NEUTRAL = {
    *("title", "frozen", "extra", "validate_assignment", "validate_default", "defer_build"),
    *("from_attributes", "hide_input_in_errors", "json_schema_extra", "protected_namespaces"),
    *("populate_by_name", "validate_by_name", "validate_by_alias"),
}
_WRITING: dict[str, Any] = {"round_trip": True, "by_alias": False, "warnings": False}

_M = TypeVar("_M", bound=BaseModel)


def capture(model: _M, max_bytes: int) -> tuple[bytes, _M]:
    """The JSON to store, and the copy that reading it gives. Refuses what would not come back.

    Reading it back now finds a wrongly assigned field at the call, not 30 days later.
    """
    cls = type(model)
    try:
        body = write(model)
    except (ValueError, TypeError) as error:
        if "depth exceeded" in str(error):
            raise _too_deep(cls.__name__) from None
        place = _dotted(cls, _unwritable(model))
        raise InvalidArgument(f"{place} cannot be stored as JSON: {error}") from None
    check_size(cls.__name__, len(body), max_bytes)
    try:
        back = load(cls, body)
    except TypeError as error:  # Pydantic lets this through from a validator, even its own.
        raise InvalidArgument(f"{cls.__name__} is not valid: {error}.") from error
    # In a plain class, only a value that was assigned without validation can differ.
    if not (is_plain(cls) and sameness.equal_fields(model, back)):
        _check_same(model, back)
    return body, back


def dump(model: BaseModel, max_bytes: int) -> bytes:
    """The JSON to store. Refuses what would not come back."""
    return capture(model, max_bytes)[0]


def is_plain(cls: type[BaseModel]) -> bool:
    """Whether every valid value of the class is known to come back exactly as it was given."""
    if "__is_plain__" not in vars(cls):
        cls.__is_plain__ = _is_plain(cls)  # type: ignore[attr-defined]
    return bool(cls.__is_plain__)  # type: ignore[attr-defined]


def load(cls: type[_M], body: bytes) -> _M:
    if _has_decimals(cls) and numbers.MAY_BE_WRITTEN.search(body):
        body = _with_exact_numbers(cls, body)
    try:
        if _SHAPES in body and (restored := _restored(cls, body)) is not None:
            return restored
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


def _has_decimals(cls: type[BaseModel]) -> bool:
    if "__has_decimals__" not in vars(cls):
        if not cls.__pydantic_complete__:
            return True
        found = "'decimal'" in repr(cls.__pydantic_core_schema__)
        cls.__has_decimals__ = found  # type: ignore[attr-defined]
    return bool(cls.__has_decimals__)  # type: ignore[attr-defined]


def _with_exact_numbers(cls: type[BaseModel], body: bytes) -> bytes:
    """Pydantic would read an unquoted ``Decimal`` by way of a float."""
    try:
        values = json.loads(body, parse_float=numbers.read)
        return plain_json(numbers.fitted(values, cls, may_round=True))
    except (ValueError, RecursionError):
        return body


def load_partly(cls: type[_M], body: bytes) -> _M:
    """Load what can be loaded of a body that may be invalid. Other fields stay as in the JSON."""
    with suppress(Exception):
        return load(cls, body)
    with suppress(InvalidArgument):
        if isinstance(data := parse(cls.__name__, body), dict):
            return _partly(cls, data)
    return _partly(cls, {})


def _partly(cls: type[_M], data: dict[str, Any]) -> _M:
    # These two are the names of ``model_construct``'s own parameters.
    model = cls.model_construct(
        **{k: v for k, v in data.items() if k not in ("cls", "_fields_set")}
    )
    for name in model.model_fields_set & cls.model_fields.keys():
        value, kind = getattr(model, name), cls.model_fields[name].annotation
        try:
            cls.__pydantic_validator__.validate_assignment(model, name, value, strict=False)
        except Exception:
            if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, BaseModel):
                vars(model)[name] = _partly(kind, value)
    return model


def parse(what: str, body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise InvalidArgument(f"{what} is not valid JSON: {error}.") from None


def plain_json(value: Any) -> bytes:
    """JSON that ``parse`` reads back exactly, whatever its strings hold."""
    return as_bytes(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def as_text(body: bytes) -> str:
    """Decode a stored body, keeping any lone surrogates."""
    return body.decode("utf-8", "surrogatepass")


def as_bytes(text: str) -> bytes:
    """Encode text as a stored body, keeping any lone surrogates."""
    return text.encode("utf-8", "surrogatepass")


def _restored(cls: type[_M], body: bytes) -> _M | None:
    """A task's outcome, if its result had bytes or containers that JSON lacks."""
    data = parse(cls.__name__, body) if hasattr(cls, "__is_result__") else None
    if not (isinstance(data, dict) and results.SHAPES in data and "result" in data):
        return None
    shapes = data.pop(results.SHAPES)
    try:
        data["result"] = results.restore(data["result"], shapes)
    except (ValueError, TypeError, LookupError, AttributeError):
        return None  # An operator has edited the result.
    try:
        return cls.model_validate(data, by_name=True, strict=False)
    except ValidationError:
        if results.has_bytes(shapes):
            raise  # They would be taken for their base64 text.
        return None  # JSON's shapes may fit, as text keys do a dict[str, int].


def _too_deep(what: str) -> InvalidArgument:
    return InvalidArgument(f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels.")


def _is_plain(cls: type[BaseModel]) -> bool:
    fields = place_of(cls).inside(cls)
    config = {name: value for name, value in cls.model_config.items() if name not in _NEUTRAL}
    decorators = cls.__pydantic_decorators__
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return (
        config == {name: value for name, value in STORED_CONFIG.items() if name not in _NEUTRAL}
        and cls.model_config.get("extra") != "allow"
        and not (decorators.model_validators or decorators.model_serializers)
        and not (decorators.root_validators or cls.__pydantic_root_model__)
        # Private attributes count here, as pydantic sets them in model_post_init.
        and not (cls.__pydantic_post_init__ or cls.__pydantic_custom_init__)
        and not any(isinstance(member, cached_property) for member in members)
        and fields.has_fields
        and all(fields.at(name).exact for name in cls.model_fields)
    )


def _check_same(model: BaseModel, back: BaseModel) -> None:
    try:
        found = sameness.difference(model, back)
    except RecursionError:
        raise _too_deep(type(model).__name__) from None
    if found:
        raise InvalidArgument(
            f"{_dotted(type(model), found.path)} {found.problem}, so it cannot be stored. Declare "
            "the field with the value's own type, or convert the value to one that JSON holds."
        )


def _dotted(cls: type, path: Iterable[object]) -> str:
    return ".".join((cls.__name__, *(f"{step!s:.60}" for step in path)))


def _unwritable(model: BaseModel) -> list[object]:
    """The path to a value that cannot be written, since pydantic's error does not give it."""
    path: list[object] = []

    def fails(steps: list[Any]) -> bool:
        include: Any = dict.fromkeys(steps, True)
        for step in reversed(path):
            include = {step: include}
        try:
            model.__pydantic_serializer__.to_python(model, mode="json", include=include, **_WRITING)
        except (ValueError, TypeError):
            return True
        return False

    value: Any = model
    while len(path) < MAX_DEPTH:
        value = value.root if isinstance(value, RootModel) else value
        parts = sameness.fields_of(value) if sameness.is_record(value) else value
        parts = dict(enumerate(parts)) if isinstance(parts, list | tuple | deque) else parts
        if not isinstance(parts, dict) or fails([]) or not fails(steps := list(parts)):
            break
        while half := len(steps) // 2:
            steps = steps[:half] if fails(steps[:half]) else steps[half:]
        path.append(steps[0])
        value = parts[steps[0]]
    return path


def write(model: BaseModel) -> bytes:
    """The model's JSON, unchecked."""
    serializer = type(model).__pydantic_serializer__
    try:
        body = serializer.to_json(model, round_trip=True, by_alias=False, warnings=False)
        if body.isascii() or _REPLACEMENT not in body:
            return body
    except PydanticSerializationError as error:
        if "surrogate" not in str(error):
            raise
    # File names and cut-off emoji hold lone surrogates. pydantic's JSON refuses them in values,
    # and replaces them in keys.
    data = serializer.to_python(model, mode="json", **_WRITING)
    return plain_json(_with_exact_keys(data, serializer.to_python(model, **_WRITING)))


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
