"""Times and durations as people type and read them."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from celery_sagas.api.errors import InvalidArgument

_SECONDS = {
    name: seconds
    for seconds, names in (
        (604800, "w wk wks week weeks"),
        (86400, "d day days"),
        (3600, "h hr hrs hour hours"),
        (60, "m min mins minute minutes"),
        (1, "s sec secs second seconds"),
    )
    for name in names.split()
}
_LONGEST = timedelta(days=365 * 1000)
_MAX_LENGTH = 100
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?([a-z]+)(?:,? and |, | )?", re.I | re.A)
_OFFSET = r"(?:UTC|GMT)? ?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_DATES = [
    re.compile(pattern + r"(?!\d)", re.I | re.A)
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[ -](?P<month>[a-z]+)[.,]?[ -](?P<year>\d{4})",
        r"(?P<month>[a-z]+)\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})",
    )
]
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", re.I)
_CLOCK = re.compile(
    r"(?:T|,? |,? at )(?P<hour>\d\d?)"
    r"(?:(?:(?P<dot>\.)|[:h]?)(?P<minute>\d\d)"
    r"(?:(?(dot)\.|:?)(?P<second>\d\d)(?:[.,:](?P<fraction>\d+))?)?)?"
    r"(?: ?(?P<half>[ap])\.?m\.?(?= |$))?",
    re.I | re.A,
)
_NEAR_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
# Zones by these names ignore the summer time that people mean by them, or mean several things.
_NOT_ZONES = {"EST", "MST", "HST", "CET", "EET", "MET", "WET", "Factory", "localtime"}
_EXAMPLES = "2031-03-04T10:00Z or 2031-03-04 11:00 +01:00"


@dataclass(frozen=True)
class Shift:
    """A distance to move by. `days` of it are days of the calendar, which keep the time of day."""

    length: timedelta
    days: int = 0
    zone: tzinfo = timezone.utc

    def reversed(self) -> Shift:
        return Shift(-self.length, -self.days, self.zone)

    def applied_to(self, moment: datetime) -> datetime:
        whole = timedelta(days=self.days)
        try:
            start = moment.astimezone(self.zone) + whole if whole else moment
            return start.astimezone(timezone.utc) + (self.length - whole)
        except OverflowError:
            raise InvalidArgument(
                f"{format_time(moment)} cannot be moved by {self.length.days:,} days."
            ) from None


def parse_shift(text: str, zone: tzinfo | None) -> Shift:
    """With a zone, whole days and weeks follow its calendar, and hours stay hours."""
    length = parse_duration(text)
    if zone is None:
        return Shift(length)
    amounts = ((float(n), _SECONDS[unit.lower()]) for n, unit in _AMOUNT.findall(_tidy(text)))
    days = sum(int(number * size) // 86400 for number, size in amounts if size >= 86400)
    return Shift(length, -days if length < timedelta(0) else days, zone)


def parse_duration(text: str) -> timedelta:
    """Read `3d`, `-90m`, `1h 30m` or `2 weeks`. A day is 24 hours."""
    typed = _tidy(text)
    rest = typed.removeprefix("-" if typed.startswith("-") else "+").lstrip()
    amounts = _AMOUNT.findall(rest)
    if not amounts or _AMOUNT.sub("", rest) or any(u.lower() not in _SECONDS for _, u in amounts):
        raise InvalidArgument(
            f'"{typed}" is not a duration. Give numbers with the units w, d, h, m or s: '
            "3d, 1h30m, -45m. Months and years vary in length, so count them in days."
        )
    if any(unit == "M" for _, unit in amounts):
        raise InvalidArgument(
            f'The M in "{typed}" could be minutes or months. Write min, or count days.'
        )
    seconds = sum(float(number) * _SECONDS[unit.lower()] for number, unit in amounts)
    if seconds > _LONGEST.total_seconds():
        raise InvalidArgument(f'"{typed}" is over the limit of 1,000 years.')
    return timedelta(seconds=-seconds if typed.startswith("-") else seconds)


def parse_zone(text: str) -> tzinfo:
    """Read `Europe/Berlin`, `UTC` or `+01:00`, in any letter case."""
    typed = _tidy(text)
    if typed.upper() in ("Z", "UTC", "GMT"):
        return timezone.utc
    if (match := re.fullmatch(_OFFSET, typed, re.I | re.A)) and int(match["hours"]) < 24:
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
        return timezone(-offset if match["sign"] == "-" else offset)
    if name := _zone_names().get(typed.lower().replace(" ", "_")):
        return ZoneInfo(name)
    raise InvalidArgument(
        f'"{typed}" is not a time zone. Give a name such as Europe/Berlin, UTC, or an offset '
        "such as +01:00. Abbreviations such as CST mean different things in different places."
    )


def parse_time(
    text: str,
    *,
    zone: tzinfo | None = None,
    now: datetime | None = None,
    zone_advice: str = "name a time zone",
    calendar: bool = False,
) -> datetime:
    """Read a typed time, refusing one that could mean two instants.

    The result has a fixed offset, so that arithmetic on it is not bent by clock changes.

    `zone` is for a time that names none, and `zone_advice` tells the user how to give it.
    With `now`, these are read too: `now`, `+3d`, `in 3 days`, `-2h`, `2 hours ago`,
    `tomorrow 9:00`. With `calendar`, their whole days keep the time of day in `zone`.
    """
    typed = _tidy(text)
    try:
        if now is not None and (distance := _distance(typed, zone if calendar else None)):
            return distance.applied_to(now)
        local, rest = _wall_time(typed) if now is None else _near_wall_time(typed, now, zone)
        zone = parse_zone(rest) if rest else zone
        if zone is None:
            raise InvalidArgument(
                f'"{typed}" has no time zone. Write it as {local.isoformat(" ")}Z for UTC, '
                f"add an offset such as +01:00, or {zone_advice}."
            )
        return to_instant(local, zone)
    except OverflowError:
        raise InvalidArgument(f'"{typed}" is outside the years 1 to 9999.') from None


def with_zone(text: str, zone: tzinfo) -> str:
    """Add the zone to a typed time that needs one, so that it means the same to everyone."""

    def is_readable(typed: str) -> bool:
        try:
            return bool(parse_time(typed, now=datetime.now(timezone.utc)))
        except InvalidArgument:
            return False

    zoned = f"{text.strip()} {zone}"
    return zoned if not is_readable(text) and is_readable(zoned) else text


def to_instant(local: datetime, zone: tzinfo) -> datetime:
    """The one instant at which clocks in `zone` show `local`."""
    first, second = (local.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if first.utcoffset() == second.utcoffset():
        return first.astimezone(timezone.utc).astimezone(timezone(first.utcoffset() or timedelta()))
    repeated = first.timestamp() < second.timestamp()
    happens = "happens twice" if repeated else "does not exist"
    raise InvalidArgument(
        f"{local.isoformat(' ')} {happens} in {zone}, because the clocks change. "
        f"Give the offset you mean: {first.isoformat(' ')} or {second.isoformat(' ')}."
    )


def format_time(moment: datetime, zone: tzinfo = timezone.utc) -> str:
    """To the second, in a form that `parse_time` reads back."""
    return moment.astimezone(zone).isoformat(" ", "seconds").replace("+00:00", "Z")


def format_duration(duration: timedelta, units: int = 2) -> str:
    """The largest units, as in `3d 4h`. All four give it to the second."""
    left = int(abs(duration.total_seconds()))
    parts: list[str] = []
    for unit in "dhms":
        amount, left = divmod(left, _SECONDS[unit])
        if amount or parts:
            parts.append(f"{amount}{unit}")
    shown = " ".join(part for part in parts[:units] if not part.startswith("0"))
    return ("-" if duration < timedelta(0) else "") + shown if shown else "0s"


def format_seconds(seconds: float) -> str:
    """`12 ms`, `3.4 s` or `2m 5s`."""
    if seconds >= 60:
        return format_duration(timedelta(seconds=seconds))
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def format_relative(moment: datetime, now: datetime) -> str:
    """`in 3d 4h` or `5m ago`."""
    distance = format_duration(abs(moment - now))
    return f"in {distance}" if moment > now else f"{distance} ago"


def _tidy(text: str) -> str:
    if len(text) > _MAX_LENGTH:
        raise InvalidArgument(
            f'"{text[:20]}..." is over {_MAX_LENGTH} characters: too long for a time.'
        )
    return " ".join(text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").split())


@functools.cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - _NOT_ZONES}


def _distance(typed: str, zone: tzinfo | None) -> Shift | None:
    lower = typed.lower()
    if lower == "now":
        return Shift(timedelta(0))
    if re.fullmatch(r"\d+ ?(?![ap]m$)[a-z]+", lower):
        raise InvalidArgument(
            f'"{typed}" is a duration. Write +{typed} or -{typed} to count from now.'
        )
    if lower.endswith(" ago"):
        return parse_shift(typed[:-4], zone).reversed()
    if lower.startswith(("in ", "now")):
        return parse_shift(typed[3:], zone)
    return parse_shift(typed, zone) if lower.startswith(("+", "-")) else None


def _near_wall_time(typed: str, now: datetime, zone: tzinfo | None) -> tuple[datetime, str]:
    """As `_wall_time`, but the date may be a word such as tomorrow."""
    word, space, after = typed.partition(" ")
    if word.lower() not in _NEAR_DAYS:
        return _wall_time(typed)
    local, rest = _wall_time(f"{now.date()}{space}{after}")
    today = now.astimezone(parse_zone(rest) if rest else zone or timezone.utc).date()
    return datetime.combine(today + timedelta(_NEAR_DAYS[word.lower()]), local.time()), rest


def _wall_time(typed: str) -> tuple[datetime, str]:
    """The date and clock time, and whatever follows them."""
    dated = _WEEKDAY.sub("", typed)
    date = next((match for pattern in _DATES if (match := pattern.match(dated))), None)
    month = date and (_MONTH_NUMBERS.get(date["month"].lower()) or date["month"])
    if not date or not str(month).isdigit():
        raise InvalidArgument(_why_unreadable(typed))
    rest = dated[date.end() :]
    clock = _CLOCK.match(rest)
    try:
        day = datetime(int(date["year"]), int(str(month)), int(date["day"]))
        weekday = _WEEKDAYS[day.weekday()]
        if (named := _WEEKDAY.match(typed)) and named[1].lower() != weekday[:3].lower():
            raise ValueError(f"{day.date()} is a {weekday}")
        return (_on(day, clock), rest[clock.end() :].strip()) if clock else (day, rest.strip())
    except ValueError as error:
        raise InvalidArgument(f'"{typed}" is not a real time: {error}.') from None


def _on(day: datetime, clock: re.Match[str]) -> datetime:
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be in 1..12")
        hour = hour % 12 + (12 if clock["half"].lower() == "p" else 0)
    return day.replace(
        hour=hour,
        minute=int(clock["minute"] or 0),
        second=int(clock["second"] or 0),
        microsecond=int((clock["fraction"] or "").ljust(6, "0")[:6]),
    )


def _why_unreadable(typed: str) -> str:
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d\d", typed):
        return (
            f'"{typed}" is ambiguous: some countries put the day first and some the month. '
            f"Write year, month, day: {_EXAMPLES}."
        )
    if re.fullmatch(r"\d\d?([:.h]\d\d)+( ?[ap]m)?|\d\d? ?[ap]m", typed, re.I):
        return f'"{typed}" has no day. Write today {typed}, tomorrow {typed} or 2031-03-04 {typed}.'
    return f'"{typed}" is not a time. Write it like {_EXAMPLES}.'
