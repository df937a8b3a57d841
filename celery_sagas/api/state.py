"""A saga's state to and from JSON, keeping the stored fields that its class does not declare.

They are there after a rename, or when newer code has added a field during a deploy.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, RootModel

from celery_sagas.api import codec, sameness
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_size
from celery_sagas.api.places import SchemaPlace, place_of

_M = TypeVar("_M", bound=BaseModel)
# In the saga's __dict__, where pydantic copies it with the fields but never writes it.
_KEPT = "__unknown_fields__"


class _Unknown(NamedTuple):
    # The nested object that it belongs to, wherever a handler moves that. None for the saga.
    holder: object
    name: str
    value: Any
    # Without indexes and keys, so that it is the same for each item of a list.
    path: str


class _Holder(NamedTuple):
    value: object
    data: dict[str, Any]
    place: SchemaPlace
    path: str


def load(cls: type[_M], body: bytes) -> _M:
    saga = codec.load(cls, body)
    # Writing uses up an iterator.
    written = _written(codec.load(cls, body) if "generator" in place_of(cls).types else saga)
    if written != body and (unknown := _unknown(saga, body, written)):
        saga.__dict__[_KEPT] = unknown
    return saga


def dump(saga: BaseModel, max_bytes: int) -> bytes:
    body, back = codec.capture(saga, max_bytes)
    if _KEPT not in saga.__dict__:
        return body
    body = _merged(saga, body, _harmless(saga, body, back))
    check_size(type(saga).__name__, len(body), max_bytes)
    return body


def unknown_fields(saga: BaseModel) -> list[str]:
    """The paths of the stored fields that were kept when this state was loaded."""
    return sorted({each.path for each in saga.__dict__.get(_KEPT, ())})


def unknown_in(model: BaseModel, body: bytes) -> list[str]:
    """The paths of the fields that were dropped when the model was read from that JSON."""
    return sorted({each.path for each in _unknown(model, body, _written(model))})


def _written(saga: BaseModel) -> bytes:
    try:
        return codec.write(saga)
    except (ValueError, TypeError):  # A handler may yet replace the value that is at fault.
        return b"{}"


def _unknown(saga: BaseModel, body: bytes, written: bytes) -> list[_Unknown]:
    own = {id(each.value): each.data for each in _holders_in(saga, written)}
    return [
        _Unknown(None if each.value is saga else each.value, name, value, each.path + name)
        for each in _holders_in(saga, body)
        for name, value in each.data.items()
        if name not in each.place.input_names
        and name not in own.get(id(each.value), ())
        and not _converted(each)
    ]


def _converted(holder: _Holder) -> bool:
    """Whether the model's own validator has filled a field from what it does not declare."""
    model = holder.value
    if not isinstance(model, BaseModel):
        return False
    validators = model.__pydantic_decorators__.model_validators.values()
    reads_input = any(each.info.mode != "after" for each in validators)
    return reads_input and not model.model_fields_set <= holder.data.keys()


def _harmless(saga: BaseModel, body: bytes, back: BaseModel) -> list[_Unknown]:
    """A validator that reads an old name would put its stale value over the new one."""

    def changes_nothing(unknown: list[_Unknown]) -> bool:
        try:
            read = codec.load(type(saga), _merged(saga, body, unknown))
        except InvalidArgument:
            return False
        return sameness.difference(back, read) is None

    kept: list[_Unknown] = saga.__dict__[_KEPT]
    if codec.is_plain(type(saga)) or changes_nothing(kept):
        return kept
    groups = ([each for each in kept if each.path == path] for path in unknown_fields(saga))
    return [each for group in groups if changes_nothing(group) for each in group]


def _merged(saga: BaseModel, body: bytes, unknown: list[_Unknown]) -> bytes:
    data = codec.parse("The state", body)
    by_holder: dict[int, list[_Unknown]] = {}
    for each in unknown:
        by_holder.setdefault(id(saga if each.holder is None else each.holder), []).append(each)
    for holder in _holders(saga, data, place_of(type(saga)), ""):
        for each in by_holder.get(id(holder.value), ()):
            holder.data.setdefault(each.name, each.value)
    return codec.plain_json(data)


def _holders_in(saga: BaseModel, body: bytes) -> Iterator[_Holder]:
    return _holders(saga, codec.parse("The state", body), place_of(type(saga)), "")


def _holders(value: Any, data: Any, place: SchemaPlace, path: str) -> Iterator[_Holder]:
    """Each model, dataclass and TypedDict in a value, with its part of the JSON data."""
    if not place.holds_fields:
        return
    if isinstance(value, RootModel):
        yield from _holders(value.root, data, place.inside(type(value)), path)
    elif isinstance(data, list):
        if isinstance(value, list | tuple | deque) and len(value) == len(data):
            for index, pair in enumerate(zip(value, data, strict=True)):
                yield from _holders(*pair, place.at(index), path)
    elif isinstance(data, dict):
        record = sameness.is_record(value)
        parts = sameness.fields_of(value) if record else value
        place = place.inside(type(value)) if record else place
        if not isinstance(parts, Mapping):
            return
        if place.has_fields and (record or parts.keys() <= data.keys()):
            yield _Holder(value, data, place, path)
            for name in parts.keys() & data.keys():
                yield from _holders(parts[name], data[name], place.at(name), f"{path}{name}.")
        elif len(parts) == len(data):
            keys = parts if parts.keys() == data.keys() else data
            for part, key in zip(parts.values(), keys, strict=True):
                yield from _holders(part, data[key], place.at(key), path)
