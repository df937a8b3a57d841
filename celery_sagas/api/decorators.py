"""The decorators that mark a saga's methods as handlers."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar, overload

from celery_sagas.api.errors import DeclarationError
from celery_sagas.api.times import Delay

_F = TypeVar("_F", bound=Callable[..., None])
# Says where a message has a key: in a field, in several fields, or in what a function returns.
KeyArgument = str | tuple[str, ...] | Callable[[Any], object] | None


@dataclass(frozen=True)
class HandlerLimits:
    """A handler's own ``attempts=`` and ``time_limit=``. None leaves it to the settings."""

    attempts: int | None = None
    seconds: float | None = None

    @classmethod
    def checked(cls, attempts: int | None, time_limit: Delay | None) -> "HandlerLimits":
        if attempts is not None and (type(attempts) is not int or attempts < 1):
            raise DeclarationError(f"attempts={attempts!r} is not a whole number from 1.")
        seconds = time_limit.total_seconds() if isinstance(time_limit, timedelta) else time_limit
        if seconds is not None and not (type(seconds) in (int, float) and seconds > 0):
            raise DeclarationError(
                f"time_limit={time_limit!r} is not a timedelta or a number of seconds above 0. "
                "For no limit, give math.inf."
            )
        return cls(attempts, seconds)


@dataclass(frozen=True)
class Mark:
    role: Literal["starts", "handles", "on_timeout", "on_not_found"]
    key: KeyArgument = None
    header: str | None = None
    # if_completed or if_missing is "ignore".
    ignore: bool = False
    reply: bool = False
    limits: HandlerLimits = HandlerLimits()
    # The lookup that finds its sagas, in place of their key.
    by: str | None = None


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
    attempts: int | None = None,
    time_limit: Delay | None = None,
) -> Callable[[_F], _F]: ...
def starts(
    method: Any = None,
    /,
    *,
    key: KeyArgument = None,
    header: str | None = None,
    if_completed: Literal["restart", "ignore"] = "restart",
    attempts: int | None = None,
    time_limit: Delay | None = None,
) -> Any:
    """Mark a saga's method as the handler of a message that starts the saga.

    If an instance with the message's key is already live, the method runs on that instance. If the
    instance has ended, a new one starts, unless you give ``if_completed="ignore"``.

    The key is read from the message's field that has the same name as the saga's key. To read it
    from elsewhere, give ``key``, as field names or as a function of the message, or give
    ``header``, as the name of a header. If the key has several fields, the header supplies the one
    that the message lacks.

    ``attempts`` and ``time_limit`` replace the settings for retries and for the time limit, for
    this handler alone.
    """
    ignore = _ignores("if_completed", if_completed, "restart")
    return _apply(
        Mark("starts", key, header, ignore, limits=HandlerLimits.checked(attempts, time_limit)),
        method,
    )


@overload
def handles(method: _F, /) -> _F: ...
@overload
def handles(
    *,
    key: KeyArgument = None,
    header: str | None = None,
    by: str | None = None,
    if_missing: Literal["wait", "ignore"] = "wait",
    reply: bool = False,
    attempts: int | None = None,
    time_limit: Delay | None = None,
) -> Callable[[_F], _F]: ...
def handles(
    method: Any = None,
    /,
    *,
    key: KeyArgument = None,
    header: str | None = None,
    by: str | None = None,
    if_missing: Literal["wait", "ignore"] = "wait",
    reply: bool = False,
    attempts: int | None = None,
    time_limit: Delay | None = None,
) -> Any:
    """Mark a saga's method as the handler of a message for an instance that has already started.

    A message that comes before its saga has started waits for it, unless you give
    ``if_missing="ignore"``. With ``reply=True``, the method takes only replies.

    ``by`` names one of the saga's ``lookups``. The message then goes to every instance whose field
    holds the message's value, and ``key`` says where the message has that value. The other options
    are those of ``starts``.
    """
    ignore = _ignores("if_missing", if_missing, "wait")
    return _apply(
        Mark(
            "handles", key, header, ignore, reply, HandlerLimits.checked(attempts, time_limit), by
        ),
        method,
    )


@overload
def on_timeout(method: _F, /) -> _F: ...
@overload
def on_timeout(
    *, attempts: int | None = None, time_limit: Delay | None = None
) -> Callable[[_F], _F]: ...
def on_timeout(
    method: Any = None, /, *, attempts: int | None = None, time_limit: Delay | None = None
) -> Any:
    """Mark a saga's method as the handler of a timeout that the saga requested.

    The timeout's message must be of exactly the annotated class, or of one in the annotated union.
    ``attempts`` and ``time_limit`` are as for ``starts``.
    """
    return _apply(Mark("on_timeout", limits=HandlerLimits.checked(attempts, time_limit)), method)


@overload
def on_not_found(method: _F, /) -> _F: ...
@overload
def on_not_found() -> Callable[[_F], _F]: ...
def on_not_found(method: Any = None, /) -> Any:
    """Mark a saga's class method as the handler of messages that found no live instance.

    The method's annotation says which messages it takes. With no annotation, it takes them all.
    """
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
