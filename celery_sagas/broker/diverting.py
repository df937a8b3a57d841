"""Diverting one object's method for one thread or coroutine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

_detours: ContextVar[Mapping["_Fork", Callable[..., Any]] | None] = ContextVar(
    "celery_sagas.detours", default=None
)


class _Fork:
    """Stays in a method's place, and calls the method wherever no detour is set."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._own = vars(owner).get(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, since a tracing library may patch the class later.
        method = self._own or partial(getattr(type(self._owner), self._name), self._owner)
        detour = (_detours.get() or {}).get(self)
        return detour(method, *args, **kwargs) if detour else method(*args, **kwargs)


@contextmanager
def divert(owner: Any, name: str, detour: Callable[..., Any]) -> Iterator[None]:
    """Call ``detour(method, *args, **kwargs)`` for one object's method, in this context alone."""
    fork = getattr(owner, name)
    if not isinstance(fork, _Fork):
        fork = _Fork(owner, name)
        setattr(owner, name, fork)
    token = _detours.set({**(_detours.get() or {}), fork: detour})
    try:
        yield
    finally:
        _detours.reset(token)


def is_replaced(owner: Any, name: str, original: object) -> bool:
    """Whether a subclass, a library or a test has put other code in the place of a method."""
    own = vars(owner).get(name)
    if isinstance(own, _Fork):
        own = vars(own)["_own"]
    return own is not None or getattr(type(owner), name) is not original
