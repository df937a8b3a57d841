"""Digests of an await's arguments. Equal values have equal digests, in every process."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import blake2b
from typing import Any

from kombu.utils.json import JSONEncoder
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from celery_sagas.api.flow import Wait
from celery_sagas.api.times import UTC

_CANVASES = ("chain", "group", "chord")


def of_wait(wait: Wait[Any]) -> str | None:
    """What a replay must find unchanged: a digest of the arguments, or an absolute time."""
    given = wait.given
    if wait.kind == "call":
        return digest(given["target"])
    if wait.kind == "step":
        function, args, kwargs = given["function"], given["args"], given["kwargs"]
        if isinstance(function, partial):
            args, kwargs = (*function.args, *args), function.keywords | kwargs
        return digest([args, kwargs])
    due = given["due"]
    return due.astimezone(UTC).isoformat() if isinstance(due, datetime) else None


def digest(value: object) -> str:
    return blake2b(canonical(value).encode("utf-8", "surrogatepass"), digest_size=9).hexdigest()


def canonical(value: Any, within: tuple[int, ...] = (), *, with_options: bool = False) -> str:
    """A text that depends on no hash seed, order or address. With no stored form, it is a type."""
    if isinstance(value, Enum):
        return canonical(value.value, within)
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        return f"{len(value)}:{str.__str__(value)}"
    if isinstance(value, int | float | Decimal):
        return _number(value)
    if isinstance(value, bytes | bytearray):
        return f"b{value.hex()}"
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return f"t{value.astimezone(UTC).isoformat()}"
    if id(value) in within:
        return "itself"
    inner = partial(canonical, within=(*within, id(value)), with_options=with_options)
    if isinstance(value, list | tuple | deque):
        return f"[{','.join(map(inner, value))}]"
    if isinstance(value, Set):
        return f"({','.join(sorted(map(inner, value)))})"
    if (fields := _fields(value, with_options)) is not None:
        return f"{{{','.join(sorted(f'{inner(k)}={inner(v)}' for k, v in fields.items()))}}}"
    # Writing an iterator would use it up.
    for write in () if isinstance(value, Iterator) else (to_jsonable_python, JSONEncoder().default):
        with suppress(ValueError, TypeError):
            return inner(write(value))
    return f"<{type(value).__name__}>"


def _number(value: int | float | Decimal) -> str:
    try:
        top, bottom = value.as_integer_ratio()
    except (OverflowError, ValueError):
        return str(float(value))
    return f"{top:x}/{bottom:x}"


def _fields(value: Any, with_options: bool) -> Mapping[Any, Any] | None:
    is_signature = isinstance(value, dict) and value.keys() >= {"task", "args", "kwargs", "options"}
    if is_signature and not with_options:
        # A signature's options may be edited freely. A canvas's kwargs hold its tasks.
        names = ("tasks", "header", "body") if value.get("subtask_type") in _CANVASES else None
        kwargs = {k: v for k, v in value["kwargs"].items() if names is None or k in names}
        return {"task": value["task"], "args": value["args"], "kwargs": kwargs}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return {name: each for name, each in value if not _is_default(value, name, each)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return None


def _is_default(model: BaseModel, name: str, value: object) -> bool:
    """Defaults are left out, so that a class may gain a field while instances are live."""
    field = type(model).model_fields.get(name)
    if field is None or field.is_required():
        return False
    first, second = (
        canonical(field.get_default(call_default_factory=True, validated_data=vars(model)))
        for _ in range(2)
    )
    # A factory such as uuid4 gives another value in each replay.
    return canonical(value) == first if first == second else name not in model.model_fields_set
