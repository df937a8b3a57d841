"""What operators are shown of a limit and its shares."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from celery_sagas.api.calls import Ceilings
from celery_sagas.limits.state import Signed

# Says what holds back the waiting tasks of a limit.
Why = Literal["paused", "backed off", "concurrency", "rate"]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@dataclass(frozen=True)
class _Load:
    running: int
    """How many tasks are running, and how many sagas count against the limit."""
    queued: int
    """How many tasks the limit has let through that are not known to have started."""
    waiting: int
    oldest_waiting: datetime | None
    why: Why | None
    """What holds back the waiting tasks. None if nothing waits, or if only a worker is needed."""
    paused: Signed | None
    backed_off_until: datetime | None


@dataclass(frozen=True)
class ShareStatus(_Load):
    """Describes one tenant's part of a limit. Tasks with no ``share=`` have the share ""."""

    share: str


@dataclass(frozen=True)
class LimitStatus(_Load):
    """Describes a limit as it now stands. Its rates are in starts a second."""

    name: str
    concurrency: int | None
    concurrency_per_share: int | None
    rate: float | None
    rate_per_share: float | None
    replaced: dict[str, int | float | None]
    """For each value that an operator has set, what `sagas_limits` says."""
    changed: Signed | None
    """The latest of those changes."""
    shares: list[ShareStatus]
    """The paused shares, and then the busiest."""
    share_count: int
    """How many shares have work, or are paused or backed off."""

    @property
    def ceilings(self) -> dict[str, float]:
        """The values that are in force."""
        values = {name: getattr(self, name) for name in Ceilings.model_fields}
        return {name: value for name, value in values.items() if value is not None}


def changes_in_words(values: Mapping[str, Any]) -> str:
    """Write some of a limit's values, or the `changes` of one of its events."""
    return ", ".join(
        f"share {value!r}"
        if name == "share"
        else f"{name.replace('_', ' ')} {in_words(name, value)}"
        for name, value in values.items()
    )


def in_words(ceiling: str, value: float | None) -> str:
    """Write a ceiling's value as `sagas_limits` would."""
    if value is None:
        return "none"
    if not ceiling.startswith("rate"):
        return f"{value:,}"
    counts = {unit: round(value * seconds, 6) for unit, seconds in _UNITS.items()}
    unit = next((u for u, n in counts.items() if n >= 1 and n == int(n)), "d")
    return f"{counts[unit]:.7g}/{unit}"
