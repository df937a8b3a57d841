"""What is remembered of a limit and of a share, and when each allows another start."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from pydantic import BaseModel

from celery_sagas.api.calls import Ceilings
from celery_sagas.api.times import EARLIEST

_NO_TIME, _LULL = timedelta(), timedelta(seconds=1)
# Above this many starts in a window, those of each hundredth of a second are remembered as one.
_MANY_STARTS, _GRAIN = 50, 10_000


class Leeway(NamedTuple):
    """What a rate allows for real time. A test's clock needs none."""

    # A task's code begins up to this long after its start is counted, so a window is longer by as
    # much.
    jitter: timedelta = _NO_TIME
    # A worker keeps a task that has come this much too early, rather than send it back.
    patience: timedelta = _NO_TIME

    @classmethod
    def of(cls, clock: object) -> "Leeway":
        return cls() if clock else cls(timedelta(seconds=0.05), timedelta(seconds=0.25))


class Rate(NamedTuple):
    """At most so many starts in any ``window``."""

    most: int
    window: timedelta

    @classmethod
    def of(cls, per_second: float | None, leeway: Leeway) -> "Rate | None":
        if per_second is None:
            return None
        most = math.ceil(per_second)
        return cls(most, timedelta(seconds=most / per_second) + leeway.jitter)

    @property
    def interval(self) -> timedelta:
        return self.window / self.most


@dataclass(frozen=True)
class Signed:
    """Records who made a change to a limit, when and why."""

    at: datetime
    actor: str | None = None
    reason: str | None = None


class Throttle(BaseModel):
    """What can hold back a whole limit, or one share."""

    paused: Signed | None = None
    backed_off_until: datetime | None = None
    # The time that the rate gave to the last place.
    last: datetime | None = None
    # The latest starts, oldest first: a time in microseconds, and how many there were then.
    starts: list[tuple[int, int]] = []

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def next_start(self, rate: Rate | None) -> datetime:
        """Return when a task may next start, unless there is a pause."""
        return max(self.backed_off_until or EARLIEST, self._window_opens(rate))

    def next_place(self, rate: Rate | None, leeway: Leeway) -> datetime:
        """Return when a place may next be given. Places are evenly spaced."""
        spaced = self.last + rate.interval if rate and self.last else EARLIEST
        opens = max(self._window_opens(rate), EARLIEST + leeway.patience) - leeway.patience
        return max(self.backed_off_until or EARLIEST, spaced, opens)

    def matters_until(self, rate: Rate | None) -> datetime:
        """Return the time after which nothing here but a pause can hold a task back."""
        newest = _time(self.starts[-1][0]) + rate.window if rate and self.starts else EARLIEST
        return max(self.next_place(rate, Leeway()), newest)

    def count_place(self, rate: Rate | None, leeway: Leeway, now: datetime) -> None:
        """A worker that looks late may catch up a little. After a lull, the spacing restarts."""
        if rate:
            due = self.last + rate.interval if self.last else now
            self.last = now if now - due > _LULL else max(due, now - leeway.patience)

    def count_start(self, rate: Rate | None, now: datetime) -> None:
        if rate is None:
            return
        grain = _GRAIN if rate.most > _MANY_STARTS else 1
        at = -(-((now - EARLIEST) // timedelta.resolution) // grain) * grain
        recent = {then: count for then, count in self.starts if _time(then) > now - rate.window}
        self.starts = sorted({**recent, at: recent.get(at, 0) + 1}.items())

    def back_off(self, until: datetime) -> None:
        self.backed_off_until = max(until, self.backed_off_until or until)

    def _window_opens(self, rate: Rate | None) -> datetime:
        seen = 0
        for at, count in reversed(self.starts):
            if rate and (seen := seen + count) >= rate.most:
                return _time(at) + rate.window
        return EARLIEST


class LimitState(Throttle):
    # The setting as a worker last saw it, since a task's own worker may not have the setting.
    configured: Ceilings = Ceilings()
    # What an operator has put in its place. None lifts a ceiling.
    overrides: dict[str, int | float | None] = {}
    changed: Signed | None = None
    # These spare a task a look at its share.
    paused_shares: int = 0
    shares_backed_off_until: datetime | None = None
    # How many turns its shares have been given, and when the last placed job was made due.
    turns: int = 0
    last_due_at: datetime | None = None
    # For each saga's job that has lent its place, the job that has borrowed it.
    loans: dict[str, str] = {}
    # Whether it has ever had a call from under any limit's saga. Only such a call borrows.
    has_nested_calls: bool = False
    # Whether something has changed since the last search for a loan.
    may_lend: bool = False

    @property
    def ceilings(self) -> Ceilings:
        return self.configured.model_copy(update=self.overrides)

    def checks_starts(self, now: datetime) -> bool:
        """Return whether a task that has its place may still have to wait."""
        ceilings = self.ceilings
        ends = self.backed_off_until, self.shares_backed_off_until
        is_held = self.paused or self.paused_shares or any(end and end > now for end in ends)
        return bool(is_held or ceilings.rate or ceilings.rate_per_share)


class ShareState(Throttle):
    """It is stored only while the share has waiting jobs, or is held back."""

    share: str
    # When it is next looked at, and its order among those of that time. None while it is full or
    # paused: the end of one of its jobs, or an operator, then gives it a time.
    turn_at: datetime | None = None
    turn: int = 0
    served_at: datetime | None = None


def _time(microseconds: int) -> datetime:
    return EARLIEST + microseconds * timedelta.resolution
