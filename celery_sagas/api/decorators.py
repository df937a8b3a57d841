"""The decorators that mark a saga's methods as handlers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from celery_sagas.api.errors import DeclarationError

_F = TypeVar("_F", bound=Callable[..., None])
KeyArgument = str | tuple[str, ...] | Callable[[Any], object] | None


@dataclass(frozen=True)
class Mark:
    role: Literal["starts", "handles", "on_timeout", "on_not_found"]
    key: KeyArgument = None
    header: str | None = None
    # if_completed or if_missing is "ignore".
    ignore: bool = False
    reply: bool = False


def marks(member: object) -> tuple[Mark, ...]:
    return getattr(getattr(member, "__func__", member), "__saga_marks__", ())


@overload
def starts(method: _F, /) -> _F: ...
@overload
def starts(
    *,
    key: KeyArgument = None,
    header: str | None = None,
    if_completed: Literal["restart", "ignore"] = "restart",
) -> Callable[[_F], _F]: ...
def starts(
    method: Any = None,
    /,
    *,
    key: KeyArgument = None,
    header: str | None = None,
    if_completed: Literal["restart", "ignore"] = "restart",
) -> Any:
    """Handle a message that starts the saga, or continues it if it is live."""
    ignore = _ignores("if_completed", if_completed, "restart")
    return _apply(Mark("starts", key, header, ignore), method)


@overload
def handles(method: _F, /) -> _F: ...
@overload
def handles(
    *,
    key: KeyArgument = None,
    header: str | None = None,
    if_missing: Literal["wait", "ignore"] = "wait",
    reply: bool = False,
) -> Callable[[_F], _F]: ...
def handles(
    method: Any = None,
    /,
    *,
    key: KeyArgument = None,
    header: str | None = None,
    if_missing: Literal["wait", "ignore"] = "wait",
    reply: bool = False,
) -> Any:
    """Handle a message for a live saga. With ``reply=True`` it takes only replies."""
    ignore = _ignores("if_missing", if_missing, "wait")
    return _apply(Mark("handles", key, header, ignore, reply), method)


@overload
def on_timeout(method: _F, /) -> _F: ...
@overload
def on_timeout() -> Callable[[_F], _F]: ...
def on_timeout(method: Any = None, /) -> Any:
    """Handle a timeout, of exactly the annotated type, that this saga requested."""
    return _apply(Mark("on_timeout"), method)


@overload
def on_not_found(method: _F, /) -> _F: ...
@overload
def on_not_found() -> Callable[[_F], _F]: ...
def on_not_found(method: Any = None, /) -> Any:
    """Mark a class method that takes the messages which found no live saga."""
    return _apply(Mark("on_not_found"), method)


def _ignores(option: str, value: str, default: str) -> bool:
    if value not in (default, "ignore"):
        raise DeclarationError(f'{option}={value!r} is not known. Use "{default}" or "ignore".')
    return value == "ignore"


def _apply(mark: Mark, method: Any) -> Any:
    def decorate(member: Any) -> Any:
        function = getattr(member, "__func__", member)
        if isinstance(function, type) or not callable(function):
            raise DeclarationError(
                f"@{mark.role} was given {member!r}. The message type comes from the method's "
                f"annotation and options are keywords: write @{mark.role} alone."
            )
        function.__saga_marks__ = (*marks(function), mark)
        return member

    return decorate if method is None else decorate(method)
