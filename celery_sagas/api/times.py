"""When something is due: the ``at=`` and ``delay=`` arguments, and wall-clock arithmetic."""

import math
from calendar import monthrange
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from celery_sagas.api.errors import InvalidArgument

UTC = timezone.utc

# A length of time, as a `timedelta` or in seconds.
Delay = timedelta | float
# An instant, or a wait that starts at the database's present time.
When = datetime | timedelta

# Every supported database holds these years, with room to add a retention.
EARLIEST = datetime(1000, 1, 2, tzinfo=UTC)
_LATEST = datetime(9000, 1, 1, tzinfo=UTC)
# When something that waits for an operator is due.
NEVER = _LATEST
_LONGEST_SECONDS = 1000 * 365 * 86_400


def utc_now() -> datetime:
    return datetime.now(UTC)


def instant(value: object, what: str = "at") -> datetime:
    """An aware datetime in UTC."""
    if not isinstance(value, datetime):
        raise InvalidArgument(
            f"{what}= takes an aware datetime, not {type(value).__name__}. "
            f"For a length of time, use {'countdown' if what == 'eta' else 'delay'}=."
        )
    if value.utcoffset() is None:
        raise InvalidArgument(
            f"{what}={value.isoformat()} is a naive datetime: with no time zone it could be any "
            "of several instants. Give it one, as in datetime.now(timezone.utc) or "
            "value.replace(tzinfo=ZoneInfo(...))."
        )
    if not EARLIEST <= value <= _LATEST:
        raise InvalidArgument(f"{what}={value.isoformat()} is outside the years 1000 to 9000.")
    return value.astimezone(UTC)


def duration(value: object, what: str = "delay") -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidArgument(
            f"{what}= takes a timedelta or a number of seconds, not {type(value).__name__}."
        )
    if abs(seconds) > _LONGEST_SECONDS or math.isnan(seconds):
        raise InvalidArgument(f"{what}={value!r} is not a length of time under 1,000 years.")
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


def when(at: datetime | None, delay: Delay | None) -> When | None:
    """Check a pair of ``at=`` and ``delay=`` arguments. None means that neither was given."""
    if at is None:
        return None if delay is None else duration(delay)
    if delay is not None:
        raise InvalidArgument("Both at= and delay= were given. Give only one of them.")
    return instant(at)


def expiry(expires: datetime | Delay | None) -> When | None:
    """Check an ``expires=`` argument: an instant, or a length of time from the send."""
    if isinstance(expires, datetime):
        return instant(expires, "expires")
    return None if expires is None else duration(expires, "expires")


def resolve(due: When, now: datetime) -> datetime:
    return now + due if isinstance(due, timedelta) else due


def zone_named(zone: str | tzinfo) -> tzinfo:
    try:
        return ZoneInfo(zone) if isinstance(zone, str) else zone
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgument(
            f'{zone!r} is not a time zone. Use a name such as "America/New_York".'
        ) from None


def local_time(
    start: datetime, *, zone: str | tzinfo, days: int = 0, months: int = 0, at: time | None = None
) -> datetime:
    """Return a moment that is some ``months`` and then ``days`` after ``start``, by the calendar.

    It is the moment when clocks in ``zone`` show the time of day ``at``. With no ``at``, the time
    of day is that of ``start``. You need this because a stored datetime keeps its offset but not
    its zone, so adding days to it drifts by an hour across a clock change.

    A time that a clock change repeats means its first occurrence. A time that a clock change skips
    moves forward by the length of the gap. A day that the month lacks becomes the month's last, so
    count each month from the first date.
    """
    if type(months) is not int:
        raise InvalidArgument(f"months={months!r} is not a whole number.")
    place = zone_named(zone)
    local = instant(start, "start").astimezone(place)
    years, month = divmod(local.month - 1 + months, 12)
    try:
        first = date(local.year + years, month + 1, 1)
        day = first.replace(day=min(local.day, monthrange(first.year, first.month)[1]))
        day += timedelta(days=days)
    except (ValueError, OverflowError):
        raise InvalidArgument("That day is outside the years 1 to 9999.") from None
    clock = local.time().replace(fold=0) if at is None else at
    return datetime.combine(day, clock, place).astimezone(UTC).astimezone(place)
