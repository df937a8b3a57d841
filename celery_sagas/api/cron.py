"""Rules for what repeats."""

from datetime import datetime, tzinfo
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_name
from celery_sagas.api.times import UTC, When, utc_now, zone_named

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * SUN",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Cron(NamedTuple):
    rule: str
    zone: str

    @classmethod
    def checked(
        cls, rule: str | None, zone: str | tzinfo | None, due: When | None
    ) -> "Cron | None":
        if rule is None:
            if zone is not None:
                raise InvalidArgument("zone= says where a cron= rule holds, so it needs one.")
            return None
        if due is not None:
            raise InvalidArgument("cron= says when, and so does at= or delay=. Give only one.")
        text = " ".join(check_name("cron", rule).split())
        name = "UTC" if zone in (None, UTC) else getattr(zone, "key", zone)
        if not isinstance(name, str):
            raise InvalidArgument('With cron=, give the zone by its name, such as "Europe/Berlin".')
        cron = cls(_SHORTHANDS.get(text.lower(), text.upper()), name.strip())
        cron.after(utc_now())
        return cron

    def after(self, moment: datetime) -> datetime:
        try:
            occurrences = CronSim(self.rule, moment.astimezone(zone_named(self.zone)))
            # In the hour that a clock change repeats, a time of day may already have passed.
            return next(at for each in occurrences if (at := each.astimezone(UTC)) > moment)
        except CronSimError as error:
            raise InvalidArgument(
                f"cron={self.rule!r} is not a rule: {error}. Give the minute, hour, day of the "
                'month, month and day of the week, as in "0 9 * * MON".'
            ) from None
        except StopIteration:
            raise InvalidArgument(f"cron={self.rule!r} names a day that never comes.") from None
