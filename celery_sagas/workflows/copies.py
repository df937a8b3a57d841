"""Giving a step copies of the workflow's objects, since a replay does not run the step."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any

from celery_sagas.api.flow import Wait

_SCALARS = (str, int, float, bool, bytes, type(None))
_SEQUENCES = (list, tuple, set, frozenset, deque)


def isolated(wait: Wait[Any], frames: Sequence[FrameType]) -> Callable[[Any], Any]:
    """The step as a function of its context. ``frames`` are those of the code that awaits it."""
    copier, given = _Copier(frames), wait.given
    function, args, kwargs = map(copier.copy, (given["function"], given["args"], given["kwargs"]))
    return lambda context: function(context, *args, **kwargs)


class _Copier:
    def __init__(self, frames: Sequence[FrameType]) -> None:
        self._frames = frames
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        """What cannot be copied, such as a connection, is shared. So is a module's own object."""
        kind = type(value)
        if kind in _SCALARS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if kind is list:
            self._copies[id(value)] = items = list[Any]()
            items += map(self.copy, value)
            return items
        if kind is dict:
            self._copies[id(value)] = entries = dict[Any, Any]()
            entries |= {key: self.copy(each) for key, each in value.items()}
            return entries
        if kind is tuple:
            return tuple(map(self.copy, value))
        if kind is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__))
        if kind is partial:
            return partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, _SEQUENCES) or not self._is_from_outside(value):
            with suppress(Exception):
                copied = deepcopy(value, dict(self._copies))
                # An object that is equal only to itself and holds nothing is a marker.
                return self._copies.setdefault(id(value), value if kind is object else copied)
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        """A function that was defined in the workflow gets copies of the variables that it uses."""
        own = {name for frame in self._frames for name in frame.f_code.co_cellvars}
        is_inner = any(function.__code__ in frame.f_code.co_consts for frame in self._frames)
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        if not (is_inner or any(self._is_own(*each) for each in zip(names, cells, strict=True))):
            return function
        fresh = [CellType() if n in own else cell for n, cell in zip(names, cells, strict=True)]
        made = FunctionType(function.__code__, function.__globals__, closure=tuple(fresh))
        self._copies[id(function)] = made
        made.__defaults__ = self.copy(function.__defaults__)
        made.__kwdefaults__ = self.copy(copy(function.__kwdefaults__))
        for new, old in zip(fresh, cells, strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                if new is not old:
                    new.cell_contents = self.copy(old.cell_contents)
        return made

    def _is_own(self, name: str, cell: CellType) -> bool:
        holders = (each for each in self._frames if name in each.f_code.co_cellvars)
        with suppress(ValueError):
            return any(each.f_locals.get(name) is cell.cell_contents for each in holders)
        return False

    def _is_from_outside(self, value: object) -> bool:
        outermost = self._frames[0]
        enclosing = (outermost.f_locals.get(name) for name in outermost.f_code.co_freevars)
        modules = {id(each.f_globals): each.f_globals for each in self._frames}.values()
        return any(each is value for each in enclosing) or any(
            each is value for names in modules for each in list(names.values())
        )
