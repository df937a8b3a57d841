"""Sets that iterate in the same order in every process, whatever its hash seed."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

from pydantic import BaseModel

from celery_sagas.workflows.digests import canonical

_T = TypeVar("_T")
_SCALARS = (str, int, float, bool, bytes, type(None))
_OPERATIONS = (
    *("copy", "union", "intersection", "difference", "symmetric_difference"),
    *(f"__{side}{name}__" for name in ("or", "and", "sub", "xor") for side in ("", "r")),
)


def _steady(base: Any) -> Any:
    """A subclass that iterates in sorted order, as do the sets that its operations give."""

    def iterate(self: Any) -> Iterator[Any]:
        return iter(sorted(base.__iter__(self), key=_sort_key))

    def keeping_order(name: str) -> Callable[..., Any]:
        def operate(self: Any, *others: Any) -> Any:
            result = getattr(base, name)(self, *others)
            return result if result is NotImplemented else type(self)(result)

        return operate

    def pop(self: Any) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        self.remove(first := min(base.__iter__(self), key=_sort_key))
        return first

    members = {
        **{name: keeping_order(name) for name in _OPERATIONS},
        **({"pop": pop} if base is set else {}),
        "__iter__": iterate,
        "__slots__": (),
        "__deepcopy__": lambda self, memo: type(self)(deepcopy(list(self), memo)),
        "__copy__": lambda self: type(self)(self),
        # Whoever unpickles it may not have this package.
        "__reduce__": lambda self: (base, (list(self),)),
    }
    return type(base.__name__, (base,), members)


_STEADY = {each: _steady(each) for each in (set, frozenset)}


def steadied(value: _T) -> _T:
    """The value, with each set in it made steady. It was just decoded, so it may be changed."""
    found: Any = value
    if type(found) in _SCALARS:
        return value
    if type(found) in _STEADY:
        if not (found and all(map(_has_fixed_hash, found))):
            found = _STEADY[type(found)](map(steadied, found))
    elif isinstance(found, tuple):
        found = tuple.__new__(type(found), map(steadied, found))
    elif isinstance(found, list | deque):
        items = list(map(steadied, found))
        found.clear()
        found.extend(items)
    elif isinstance(found, dict):
        found.update({key: steadied(each) for key, each in found.items()})
    elif isinstance(found, BaseModel):
        steadied(vars(found))
    elif dataclasses.is_dataclass(found) and not isinstance(found, type):
        for field in dataclasses.fields(found):
            object.__setattr__(found, field.name, steadied(getattr(found, field.name)))
    result: _T = found
    return result


def _has_fixed_hash(value: object) -> bool:
    """A set of these has one order already, and live instances may be part of the way through."""
    if type(value) is tuple:
        return all(map(_has_fixed_hash, value))
    return isinstance(value, int | float | Decimal | UUID)


def _sort_key(value: object) -> tuple[bool, str]:
    return (False, value) if isinstance(value, str) else (True, canonical(value))
