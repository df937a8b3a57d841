"""A called task's result, as JSON data and a note of the shapes that JSON lacks.

The note is stored beside the data, so that an operator can read and edit the data alone.
"""

from base64 import urlsafe_b64decode
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from celery_sagas.api import sameness

# The note's key in the body of a TaskSucceeded.
SHAPES = "result_shapes"

_CONTAINERS: dict[str, type] = {each.__name__: each for each in (tuple, set, frozenset)}


class Result(NamedTuple):
    data: Any
    shapes: Any


def split(result: Any) -> Result:
    """Split a result into JSON data and shapes. Raises ``ValueError`` if a part would be lost."""
    try:
        data = to_jsonable_python(result, bytes_mode="base64", fallback=repr)
        shapes = _shapes(result, data)
        found = sameness.untyped_difference(result, restore(data, shapes))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if found:
        raise ValueError(f"{'.'.join(map(str, ('result', *found.path))):.200} {found.problem}")
    return Result(data, shapes)


def restore(data: Any, shapes: Any) -> Any:
    """Rebuild a result. Shapes that no longer fit, as after an operator's edit, are ignored."""
    if shapes == "bytes" and isinstance(data, str):
        return urlsafe_b64decode(data)
    if not (isinstance(shapes, dict) and isinstance(data, list | dict)):
        return data
    inside = shapes.get("inside", {})
    if isinstance(data, dict):
        keys = shapes.get("keys", {})
        return {
            restore(*keys[key]) if key in keys else key: restore(value, inside.get(key))
            for key, value in data.items()
        }
    items = [restore(item, inside.get(str(index))) for index, item in enumerate(data)]
    return _CONTAINERS[shapes["as"]](items) if "as" in shapes else items


def has_bytes(shapes: Any) -> bool:
    if not isinstance(shapes, dict):
        return bool(shapes == "bytes")
    keys = (shape for _, shape in shapes.get("keys", {}).values())
    return any(map(has_bytes, (*shapes.get("inside", {}).values(), *keys)))


def _shapes(value: Any, data: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return "bytes"
    note: dict[str, Any] = {}
    if isinstance(value, dict) and len(value) == len(data):
        pairs = list(zip(value, data, strict=True))
        note["keys"] = {text: list(split(key)) for key, text in pairs if not isinstance(key, str)}
        note["inside"] = {t: s for key, t in pairs if (s := _shapes(value[key], data[t]))}
    elif isinstance(value, list | tuple | set | frozenset):
        inside = map(_shapes, value, data)
        note["inside"] = {str(index): each for index, each in enumerate(inside) if each}
        note["as"] = next((n for n in _CONTAINERS if isinstance(value, _CONTAINERS[n])), None)
    return {name: part for name, part in note.items() if part} or None
