"""Rules for what repeats."""

import re
from collections.abc import Callable, Collection
from datetime import datetime, tzinfo
from itertools import groupby
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from cronsim import CronSim, CronSimError

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_name
from celery_sagas.api.times import UTC, When, utc_now, zone_named

# Says what happens when a repeating task falls due while its last run is unfinished. "allow" runs
# it anyway, "skip" drops it, and "queue" runs it after the last run has ended.
Overlap = Literal["allow", "skip", "queue"]

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * SUN",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
# Five fields cannot say that both day fields must match, so the weekdays follow these words.
_ONLY_ON = " only on "
_FORMAT = 'Give the minute, hour, day of the month, month and day of the week, as in "0 9 * * MON".'


@runtime_checkable
class Crontab(Protocol):
    """Celery's ``crontab``."""

    minute: Any
    hour: Any
    day_of_month: Any
    month_of_year: Any
    day_of_week: Any


class _Field(NamedTuple):
    values: range
    names: tuple[str, ...] = ()

    def from_text(self, text: str) -> str:
        """Rewrite the spellings that only beat knows: whole names, and ranges that wrap around."""
        short = re.sub("[A-Z]{4,}", lambda m: m[0][:3] if m[0][:3] in self.names else m[0], text)
        return ",".join(map(self._unwrapped, short.split(",")))

    def from_values(self, chosen: Collection[int]) -> str:
        ordered = sorted(chosen)
        for step in range(1, len(self.values) // 2 + 1):
            if ordered == list(self.values[::step]):
                return "*" if step == 1 else f"*/{step}"
        runs = groupby(enumerate(ordered), lambda each: each[1] - each[0])
        spans = ([self.name_of(value) for _, value in run] for _, run in runs)
        return ",".join(span[0] if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)

    def name_of(self, value: int) -> str:
        return self.names[value - self.values.start] if self.names else str(value)

    def _unwrapped(self, term: str) -> str:
        numbers = {spelled: n for n in self.values for spelled in (self.name_of(n), str(n))}
        span = re.fullmatch(r"0*(\w+)-0*(\w+)(?:/([1-9][0-9]?))?", term)
        if not (span and numbers.get(span[1], -1) > numbers.get(span[2], self.values.stop)):
            return term
        late = range(numbers[span[1]], self.values.stop)
        early = range(self.values.start, numbers[span[2]] + 1)
        return ",".join(map(self.name_of, [*late, *early][:: int(span[3] or 1)]))


_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAY = _Field(range(7), ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"))
_FIELDS = {
    "minute": _Field(range(60)),
    "hour": _Field(range(24)),
    "day_of_month": _Field(range(1, 32)),
    "month_of_year": _Field(range(1, 13), _MONTHS),
    "day_of_week": _WEEKDAY,
}


class Cron(NamedTuple):
    rule: str
    zone: str

    @classmethod
    def checked(
        cls,
        rule: str | Crontab | None,
        zone: str | tzinfo | None,
        due: When | None,
        app_zone: Callable[[], tzinfo] = lambda: UTC,
    ) -> "Cron | None":
        if rule is None:
            if zone is not None:
                raise InvalidArgument("zone= says where a cron= rule holds, so it needs one.")
            return None
        if due is not None:
            raise InvalidArgument("cron= says when, and so does at= or delay=. Give only one.")
        if not isinstance(rule, Crontab):
            text = _from_text(rule)
        elif zone is None and getattr(rule, "nowfun", None):
            raise InvalidArgument("A crontab's nowfun cannot be stored. Give its zone as zone=.")
        else:
            text, zone = _from_crontab(rule), zone or app_zone()
        name = "UTC" if zone in (None, UTC) else getattr(zone, "key", zone)
        if not isinstance(name, str):
            raise InvalidArgument('With cron=, give the zone by its name, such as "Europe/Berlin".')
        cron = cls(check_name("cron", text), name.strip())
        cron.after(utc_now())
        return cron

    def after(self, moment: datetime) -> datetime:
        rule, _, weekdays = self.rule.partition(_ONLY_ON)
        zone = zone_named(self.zone)
        try:
            while True:
                occurrences = CronSim(rule, moment.astimezone(zone))
                # In the hour that a clock change repeats, a time of day may already have passed.
                at = next(each for each in occurrences if each.astimezone(UTC) > moment)
                if not weekdays or _WEEKDAY.name_of(at.isoweekday() % 7) in weekdays:
                    return at.astimezone(UTC)
                moment = at.replace(hour=23, minute=59, fold=1).astimezone(UTC)
        except CronSimError as error:
            raise InvalidArgument(f"cron={self.rule!r} is not a rule: {error}. {_FORMAT}") from None
        except StopIteration:
            raise InvalidArgument(f"cron={self.rule!r} names a day that never comes.") from None


def _from_text(rule: object) -> str:
    if not isinstance(rule, str):
        raise InvalidArgument(f"cron= takes text or Celery's crontab, not {type(rule).__name__}.")
    text = check_name("cron", rule).strip()
    parts = _SHORTHANDS.get(text.lower(), text.upper()).split()
    if len(parts) != len(_FIELDS):
        raise InvalidArgument(f"cron={text!r} is not a rule: it needs five fields. {_FORMAT}")
    if "*" not in (parts[2], parts[4]):
        raise InvalidArgument(
            f"cron={text!r} restricts both the day of the month and the day of the week. Cron "
            "runs when either matches, and beat when both do. For both, give a crontab(...). "
            "For either, make two rules."
        )
    return " ".join(map(_Field.from_text, _FIELDS.values(), parts))


def _from_crontab(rule: Crontab) -> str:
    parts = [field.from_values(getattr(rule, name)) for name, field in _FIELDS.items()]
    if empty := [name for name, part in zip(_FIELDS, parts, strict=True) if not part]:
        raise InvalidArgument(f"The crontab's {empty[0]} is empty, so it never comes.")
    if "*" not in (parts[2], parts[4]):
        parts[4] = "*" + _ONLY_ON + ",".join(map(_WEEKDAY.name_of, sorted(rule.day_of_week)))
    return " ".join(parts)
