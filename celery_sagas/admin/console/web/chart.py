"""The bars of the chart of what falls due when, cut at the viewer's hours, days and months."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Literal

from pydantic import Field

from celery_sagas.admin.console.web.inputs import Input

# Wide enough for any due time, yet safe to convert to any zone.
_FIRST = datetime(1000, 1, 2, tzinfo=timezone.utc)
_LAST = datetime.max.replace(tzinfo=timezone.utc)


class Span(Input):
    span: Literal["day", "month", "year"] = Field(
        "month", description="A day by the hour, a month by the day, or a year by the month."
    )

    def edges(self, now: datetime, zone: tzinfo) -> list[datetime]:
        """The first bucket holds all that is due already, and the last all that is left."""
        starts = _SPANS[self.span][0](now.astimezone(zone))
        return [_FIRST, now, *(start.astimezone(timezone.utc) for start in starts), _LAST]

    def bars(self, edges: list[datetime], counts: list[int], zone: tzinfo) -> list["Bar"]:
        _, label, every = _SPANS[self.span]
        # One far-off crowd must not flatten the bars that the chart is about.
        tallest = max(counts[:-1]) or counts[-1]
        bars = [Bar("past", "Due", None, edges[1], counts[0], tallest)]
        for index, count in enumerate(counts[1:-1], 1):
            start, shown = edges[index], index % every == 2 % every
            text = label.format(start.astimezone(zone)) if shown else ""
            style = "minor" if index % (2 * every) != 2 % (2 * every) or index == 2 else "major"
            bars.append(Bar(style, text, start, edges[index + 1], count, tallest))
        return [*bars, Bar("later", "Later", edges[-2], None, counts[-1], tallest)]


@dataclass(frozen=True)
class Bar:
    style: str
    label: str
    start: datetime | None
    end: datetime | None
    count: int
    tallest: int

    @property
    def height(self) -> int:
        """In pixels. Even one timeout among thousands shows."""
        return min(max(round(74 * self.count / self.tallest), 2), 74) if self.count else 0


def _hours(now: datetime) -> list[datetime]:
    hour = now.replace(minute=0, second=0, microsecond=0).astimezone(timezone.utc)
    return [hour + timedelta(hours=step) for step in range(1, 25)]


def _days(now: datetime) -> list[datetime]:
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    return [midnight + timedelta(days=step) for step in range(1, 31)]


def _months(now: datetime) -> list[datetime]:
    months = (divmod(now.month - 1 + step, 12) for step in range(1, 13))
    return [datetime(now.year + years, month + 1, 1, tzinfo=now.tzinfo) for years, month in months]


# The edges, how a bar is labelled, and how many bars share a label.
_SPANS = {
    "day": (_hours, "{:%H:%M}", 3),
    "month": (_days, "{0.day} {0:%b}", 3),
    "year": (_months, "{:%b}", 1),
}
