"""The options of a call, and the limits that it may wait for."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument

IfUnknown = Literal["ignore", "undo", "park"]
Raises = Iterable[type[Exception]] | type[Exception]

_MOST_ATTEMPTS = 1_000_000
_SHORTEST_BACK_OFF = timedelta(seconds=1)
_LONGEST_WAIT = timedelta(days=365)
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


class Ceilings(BaseModel):
    """How much a limit allows. The rates are kept as starts a second."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    concurrency: _Count | None = None
    rate: _Rate | None = None
    concurrency_per_share: _Count | None = None
    rate_per_share: _Rate | None = None


class Limit(Ceilings):
    """One entry of ``sagas_limits``."""

    @model_validator(mode="after")
    def _limits_something(self) -> "Limit":
        if not any(vars(self).values()):
            raise ValueError("give concurrency, rate, concurrency_per_share or rate_per_share")
        return self

    @property
    def ceilings(self) -> Ceilings:
        return Ceilings(**vars(self))


class BackOff(Exception):
    """Holds back the tasks of a limit for a time. Raise it in such a task, as after an HTTP 429.

    No task with the same ``share=`` starts for ``seconds``, or at least for one second. With
    ``everyone=True``, no task of the whole limit does. The task that raised it goes back to
    waiting, and spends no retry. In a task that has no limit, it is an error like any other.
    """

    def __init__(self, seconds: times.Delay, *, everyone: bool = False) -> None:
        self.delay, self.everyone = times.duration(seconds, "seconds"), everyone
        if not timedelta(0) <= self.delay <= _LONGEST_WAIT:
            raise InvalidArgument(f"BackOff takes from 0 seconds to a year, not {seconds!r:.100}.")
        self.delay = max(self.delay, _SHORTEST_BACK_OFF)
        super().__init__(self.delay.total_seconds())

    def __str__(self) -> str:
        return (
            f"The task asked to back off for {self.delay.total_seconds():g} s. That needs a "
            "limit=, and a worker that takes leases."
        )


@dataclass(frozen=True)
class RetryPolicy:
    """Says how often a task that fails is run again. Pass it as ``retry=``.

    ``attempts`` includes the first run. The first wait is ``delay``, and each later one is
    ``backoff`` times as long, up to ``max_delay``. The task waits in the database, not in a worker.
    """

    attempts: int = 3
    delay: times.Delay = 1
    backoff: float = 2
    max_delay: times.Delay | None = None

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or not 1 <= self.attempts <= _MOST_ATTEMPTS:
            raise InvalidArgument(
                f"attempts={self.attempts!r:.100} is not a whole number from 1 to "
                f"{_MOST_ATTEMPTS:,}. It includes the first run."
            )
        if type(self.backoff) not in (int, float) or not 1 <= self.backoff < math.inf:
            raise InvalidArgument(
                f"backoff={self.backoff!r:.100} is not a number of 1 or more. For equal waits, "
                "give 1."
            )
        stored = stored_policy(self)
        for name in ("delay", "max_delay"):
            if stored[name] < 0:
                raise InvalidArgument(f"{name}= cannot be negative.")


class StoredPolicy(TypedDict):
    """A ``RetryPolicy`` as JSON data, with its waits in seconds."""

    attempts: int
    delay: float
    backoff: float
    max_delay: float


def stored_policy(policy: RetryPolicy) -> StoredPolicy:
    if not isinstance(policy, RetryPolicy):
        raise InvalidArgument(
            f"retry= takes a RetryPolicy, such as RetryPolicy(attempts=3), not {policy!r:.100}."
        )
    longest = _LONGEST_WAIT if policy.max_delay is None else policy.max_delay
    return {
        "attempts": policy.attempts,
        "delay": times.duration(policy.delay, "delay").total_seconds(),
        "backoff": policy.backoff,
        "max_delay": times.duration(longest, "max_delay").total_seconds(),
    }


def wait_after(failures: int, policy: StoredPolicy | None) -> timedelta | None:
    """Return a stored policy's wait after that many failed attempts, or None if none is left."""
    if policy is None or failures >= policy["attempts"]:
        return None
    try:
        seconds = policy["delay"] * float(policy["backoff"]) ** (failures - 1)
    except OverflowError:
        seconds = policy["delay"] and math.inf
    return timedelta(seconds=min(seconds, policy["max_delay"]))


class CallOptions(NamedTuple):
    undo: Any = None
    timeout: timedelta | None = None
    if_unknown: IfUnknown = "ignore"
    limit: str | None = None
    share: object = None
    retry: RetryPolicy | None = None
    raises: tuple[type[Exception], ...] = ()
    is_inline: bool = False

    @classmethod
    def checked(
        cls,
        undo: Any,
        timeout: times.Delay | None,
        if_unknown: IfUnknown | None,
        limit: str | None,
        share: object,
        retry: RetryPolicy | None,
        inline: bool,
        raises: Raises = (),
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
        if retry is not None:
            stored_policy(retry)
        classes = tuple(raises) if isinstance(raises, Iterable) else (raises,)
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
            raise InvalidArgument(
                f"raises= takes exception classes, as in [CardDeclined], not {raises!r:.100}."
            )
        if not isinstance(inline, bool):
            raise InvalidArgument(f"inline= takes True or False, not {inline!r:.100}.")
        return cls(undo, wait, if_unknown, limit, share, retry, classes, inline)
