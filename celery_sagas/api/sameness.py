"""The rule for stored values: what is read back equals what was given, at any depth.

An untyped place takes JSON's shapes, and a zone becomes its offset. A value that was assigned
without validation is compared in the form that validation gives it.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from datetime import datetime
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel, TypeAdapter
from pydantic_core import to_json

from celery_sagas.api.places import UNTYPED, SchemaPlace, place_of

_SEQUENCES = (list, tuple, deque)
_UNDECLARED = SchemaPlace([], {})
_ABSENT: Any = object()


class Difference(NamedTuple):
    # What would happen to the value. It never quotes the value, since errors are logged.
    problem: str
    path: tuple[object, ...] = ()
    # Found inside a model, whose own validation has been given its say.
    settled: bool = False

    def under(self, step: object) -> "Difference":
        return self._replace(path=(step, *self.path))


def difference(given: BaseModel, back: BaseModel) -> Difference | None:
    """The first place at which ``back`` is not what was given."""
    return _compare(given, back, place_of(type(back)))


def untyped_difference(given: Any, back: Any) -> Difference | None:
    """The first place at which the JSON data ``back`` has lost more than the given shape."""
    return _reshaped(given, back)


def is_record(value: Any) -> bool:
    return isinstance(value, BaseModel) or hasattr(type(value), "__dataclass_fields__")


def fields_of(record: Any) -> dict[str, Any]:
    """The data of a model or dataclass. Private attributes and cached properties are not data."""
    if not isinstance(record, BaseModel):
        names = (field.name for field in dataclasses.fields(record))
        return {name: getattr(record, name) for name in names if hasattr(record, name)}
    held = record.__dict__
    declared = {name: held[name] for name in record.__pydantic_fields__ if name in held}
    return declared | record.__pydantic_extra__ if record.__pydantic_extra__ else declared


def equal_fields(given: Any, back: Any) -> bool:
    """A quick test for two models of one class. False settles nothing."""
    try:
        extras = given.__pydantic_extra__ == back.__pydantic_extra__
        return bool(extras and given.__dict__ == back.__dict__)
    except Exception:  # A dataclass, an array or a signalling NaN.
        return False


def _compare(given: Any, back: Any, place: SchemaPlace) -> Difference | None:
    # A record's own == may look at only some of its fields, or at private attributes.
    if not place.holds_records and _equal(given, back):
        return None
    if is_record(back) and (type(given) is type(back) or is_record(given)):
        return _records(given, back, place)
    if place.untyped:
        return _reshaped(given, back)
    if isinstance(given, Iterator) or (isinstance(back, Iterator) and "generator" in place.types):
        return None  # Writing it used it up, so there is nothing to compare with.
    if isinstance(given, Mapping) and isinstance(back, Mapping):
        return _mappings(given, back, place)
    if isinstance(given, Set) and isinstance(back, Set):
        return _items(sorted(given, key=_text), sorted(back, key=_text), place)
    if any(isinstance(given, kind) and isinstance(back, kind) for kind in _SEQUENCES):
        return _items(given, back, place)
    return None if _same_scalar(given, back) else _changed(given, back)


def _items(given: Any, back: Any, place: SchemaPlace) -> Difference | None:
    if len(given) != len(back):
        return _resized(given, back)
    for index, (ours, theirs) in enumerate(zip(given, back, strict=True)):
        if found := _compare(ours, theirs, place.at(index)):
            return found.under(index)
    return None


def _mappings(
    given: Mapping[Any, Any], back: Mapping[Any, Any], place: SchemaPlace
) -> Difference | None:
    if place.has_fields and (lost := [key for key in given if key not in back]):
        return Difference("would be lost", (lost[0],))
    if len(given) != len(back):
        return _resized(given, back)
    # JSON keeps the order of keys, so one that has changed is found by its position.
    keys = given if given.keys() == back.keys() else back
    for (key, value), other in zip(given.items(), keys, strict=True):
        if key is not other and _key_differs(key, other, place.keys()):
            return Difference(f"has a key that {_changed(key, other).problem}")
        if found := _compare(value, back[other], place.at(other)):
            return found.under(key)
    return None


def _key_differs(given: Any, back: Any, place: SchemaPlace) -> bool:
    if not (place.untyped and isinstance(back, str)):
        return _compare(given, back, place) is not None
    if isinstance(given, Enum):
        return _key_differs(given.value, back, place)
    if isinstance(given, tuple):
        parts = back.split(",")
        return len(parts) != len(given) or any(
            map(_key_differs, given, parts, [place] * len(parts))
        )
    return not isinstance(given, int | float | None) and _reshaped(given, back) is not None


def _records(given: Any, back: Any, place: SchemaPlace) -> Difference | None:
    cls = type(back)
    if type(given) is not cls and _origin(type(given)) is not _origin(cls):
        return _reshaped(given, back) if place.untyped else _changed(given, back)
    inside = place.inside(cls)
    if not inside.holds_records and equal_fields(given, back):
        return None
    ours, theirs = fields_of(given), fields_of(back)
    for name, value in ours.items():
        if name not in theirs:
            return Difference("would be lost", (name,), settled=True)
        field = inside if isinstance(back, RootModel) else inside.at(name)
        found = _compare(value, theirs[name], field)
        if found and not found.settled:
            found = _once_validated(value, back, name, field, found)
        if found:
            return found.under(name)._replace(settled=True)
    return None


def _once_validated(
    value: Any, back: Any, name: str, place: SchemaPlace, found: Difference
) -> Difference | None:
    """Assignment does not validate: ``self.day = "2031-03-08"`` rightly comes back as a date."""
    read = fields_of(back)[name]
    try:
        cls: type = type(back)
        adapter = _adapter(cls)
        data = adapter.dump_python(back, round_trip=True, by_alias=False, warnings=False)
    except Exception:  # Serializers and validators are the user's code.
        return found

    def validated(field: Any) -> Any:
        whole = field if isinstance(back, RootModel) else {**data, name: field}
        record = adapter.validate_python(whole, strict=False, by_name=True, by_alias=False)
        return fields_of(record).get(name, _ABSENT)

    try:
        converted = validated(value)
    except Exception:
        # It is not of the declared type, as a UUID is no str, but JSON's shape of it is.
        return _reshaped(value, read) and found
    if differs := _compare(converted, read, place):
        return differs
    # A validator that changes its own output would change the value again at every read.
    with suppress(Exception):
        return _compare(validated(read), read, place) and found
    return None


def _reshaped(given: Any, back: Any) -> Difference | None:
    """Only the class may be lost, as when a tuple becomes a list or a date becomes its text."""
    if isinstance(given, Iterator) or (not is_record(given) and _equal(given, back)):
        return None
    if isinstance(given, Enum):
        return _reshaped(given.value, back)
    if is_record(given):
        found = _reshaped_record(given, back)
        return None if found is None or _reads_back(given, back) else found
    if isinstance(given, Mapping) and (isinstance(back, Mapping) or is_record(back)):
        return _mappings(given, back if isinstance(back, Mapping) else fields_of(back), UNTYPED)
    if isinstance(given, (*_SEQUENCES, Set)) and isinstance(back, _SEQUENCES):
        return _items(given, back, UNTYPED)
    if isinstance(given, (*_SEQUENCES, Set)) and isinstance(back, Set):
        return _items(sorted(given, key=_text), sorted(back, key=_text), UNTYPED)
    # JSON's shape for a float is a number, so infinity has none.
    if _same_scalar(given, back) or (not isinstance(given, float) and _reads_back(given, back)):
        return None
    return _changed(given, back)


def _reshaped_record(given: Any, back: Any) -> Difference | None:
    if isinstance(given, RootModel):
        return _reshaped(given.root, back)
    theirs = fields_of(back) if is_record(back) else back
    if not isinstance(theirs, Mapping):
        return _changed(given, back)
    for name, value in fields_of(given).items():
        found = _reshaped(value, theirs[name]) if name in theirs else Difference("would be lost")
        if found:
            return found.under(name)
    return None


def _reads_back(given: Any, back: Any) -> bool:
    """Whether the class of ``given`` makes an equal value from the JSON of ``back``."""
    for cls in type(given).__mro__[:-1]:
        try:
            adapter = _adapter(cls)
        except Exception:  # Pydantic may still know a base class.
            continue
        try:
            again = adapter.validate_json(to_json(back), by_name=True)
        except Exception:
            return False
        if isinstance(given, BaseModel):
            return difference(given, again) is None
        return _same_scalar(given, again)
    return False


def _same_scalar(given: Any, back: Any) -> bool:
    if _equal(given, back):
        return True
    if isinstance(given, datetime) and isinstance(back, datetime):
        # In the hour that a clock change repeats, == is false for any other zone.
        return (given.utcoffset() is None) == (back.utcoffset() is None) and not given - back
    if type(given) is not type(back):
        return False
    if isinstance(given, complex):
        return _same_scalar(given.real, back.real) and _same_scalar(given.imag, back.imag)
    if not _equal(given, given):  # NaN, or an array, whose == gives no single answer.
        return not _equal(back, back) and _same_contents(given, back)
    by_identity = not any("__eq__" in vars(cls) for cls in type(given).__mro__[:-1])
    return by_identity and _same_contents(given, back)


def _same_contents(given: Any, back: Any) -> bool:
    """For an object without a usable ==, compare what ``copy.copy`` would take from it."""
    if isinstance(given, float):
        return True
    try:
        ours, theirs = (each.__reduce_ex__(4)[1:3] for each in (given, back))
        return _compare(ours, theirs, _UNDECLARED) is None
    except (TypeError, RecursionError):
        return True  # Only its serializer and validator know what it holds.


def _equal(given: Any, back: Any) -> bool:
    try:
        return bool(given == back)
    except Exception:
        return False


def _changed(given: Any, back: Any) -> Difference:
    ours, theirs = type(given).__name__, type(back).__name__
    if type(given) is type(back):
        return Difference(f"would come back as a different {ours}")
    return Difference(f"would change from {ours} to {'None' if back is None else theirs}")


def _resized(given: Any, back: Any) -> Difference:
    return Difference(f"would come back with {len(back)} items in place of {len(given)}")


def _origin(cls: type) -> type:
    """``Box(item=1)`` equals ``Box[int](item=1)``."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def _text(value: Any) -> bytes:
    """What two sets are sorted by, to pair their members."""
    if isinstance(value, Set):
        return b",".join(sorted(map(_text, value)))
    parts: Iterable[Any] | None = fields_of(value).values() if is_record(value) else None
    if parts is not None or isinstance(value, tuple):
        return b",".join(map(_text, value if parts is None else parts))
    try:
        return to_json(value, bytes_mode="hex", serialize_unknown=True)
    except ValueError:
        return ascii(value).encode()


@lru_cache(maxsize=256)
def _adapter(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)
