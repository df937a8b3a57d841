"""The options of a call, the limits that it may wait for, and how operators see it."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument

IfUnknown = Literal["ignore", "undo", "park"]
CallStatus = Literal[
    "waiting",  # for a place in its limit
    "queued",  # published, and not known to have started
    "running",
    "failed",  # its outcome is in the failed list
    "given_up",  # its saga has gone on, but would still undo a late success
    "succeeded",  # and kept for its undo
    "undoing",
    "undo_failed",
]

_RATE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:(?:/|per )\s*(\d+)?\s*([a-z]+))?")
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


def _per_second(rate: object) -> object:
    if not isinstance(rate, str | bool):
        return rate
    found = _RATE.fullmatch(str(rate).strip().lower())
    seconds = found and _UNITS.get(found[3] or "s", 0) * int(found[2] or 1)
    if not (found and seconds):
        raise ValueError(f'{rate!r} is not a rate such as "5/s", "100/m" or "20/10s"')
    return float(found[1]) / seconds


_Count = Annotated[int, Field(ge=1)]
_Rate = Annotated[float, Field(ge=1e-9, le=1e6), BeforeValidator(_per_second)]


class Limit(BaseModel):
    """One entry of ``sagas_limits``. The rate is kept as starts a second."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    concurrency: _Count | None = None
    rate: _Rate | None = None
    concurrency_per_share: _Count | None = None

    @model_validator(mode="after")
    def _limits_something(self) -> "Limit":
        if not any(vars(self).values()):
            raise ValueError("give concurrency, rate or concurrency_per_share")
        return self


class CallOptions(NamedTuple):
    undo: Any = None
    timeout: timedelta | None = None
    if_unknown: IfUnknown = "ignore"
    limit: str | None = None
    share: object = None

    @classmethod
    def checked(
        cls,
        undo: Any,
        timeout: times.Delay | None,
        if_unknown: IfUnknown | None,
        limit: str | None,
        share: object,
    ) -> "CallOptions":
        wait = None if timeout is None else times.duration(timeout, "timeout")
        if wait is not None and wait <= timedelta(0):
            raise InvalidArgument("timeout= must be more than zero. For no limit, leave it out.")
        if if_unknown is None:
            if_unknown = "ignore" if undo is None else "park"
        if if_unknown not in get_args(IfUnknown):
            raise InvalidArgument(
                f'if_unknown={if_unknown!r} is not known. Use "ignore", "undo" or "park".'
            )
        if if_unknown != "ignore" and undo is None:
            raise InvalidArgument(f'if_unknown="{if_unknown}" needs an undo= to run.')
        return cls(undo, wait, if_unknown, limit, share)


@dataclass(frozen=True)
class Call:
    """A task or child saga that was called, or a plain task that was given a limit."""

    # What ``ctx.call`` or ``enqueue`` returned, unless the signature had a task id of its own.
    id: str
    task: str
    # None for a task that no saga called.
    saga_type: str | None
    key: str | None
    status: CallStatus
    # When it, or its undo, was last called.
    since: datetime
    task_id: str | None = None
    saga_id: str | None = None
    limit: str | None = None
    share: str | None = None
    # The worker that runs it now, and how many have died while running it.
    worker: str | None = None
    deaths: int = 0
    # "endpoint", "saga_type", "key" and "saga_id", once a child saga has started.
    child: dict[str, str] | None = None
