"""Values as spreadsheets write them, turned into what a message's field takes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AwareDatetime, BaseModel, FutureDatetime, PastDatetime

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.operations.payloads import parse_json
from celery_sagas.operations.times import parse_duration, parse_time

Kind = Literal["time", "date", "duration", "number", "text", "json", "other"]

_KINDS: tuple[tuple[Kind, tuple[Any, ...]], ...] = (
    ("other", (bool,)),
    ("time", (datetime, AwareDatetime, FutureDatetime, PastDatetime)),
    ("date", (date,)),
    ("duration", (timedelta,)),
    ("number", (int, float, Decimal)),
    ("text", (str,)),
    ("json", (BaseModel, dict, list, tuple, set, frozenset)),
)
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)", re.A)
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} ']\d{{2,3}})*[{group} ']\d{{3}})"
        rf"([{mark}]\d*)?([eE][+-]?\d{{1,3}})?",
        re.A,
    )
    for mark, group in (".,", ",.")
}
_FORMULA_ERROR = re.compile(r"#(N/A|(REF|VALUE|DIV/0|NUM|NULL)!|NAME\?|#{3,})")
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d", re.A)


@dataclass(frozen=True)
class Conventions:
    """What a file leaves open. None means that it has not been settled."""

    zone: tzinfo | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: str | None = None

    def settled_by(self, cells: Iterable[tuple[Kind, str]], delimiter: str) -> Conventions:
        """Fill in what the file itself proves: one 25/12/2031 shows that days come first."""
        orders: set[Literal["dmy", "mdy"]] = set()
        marks: set[str] = set()
        for kind, cell in cells:
            if kind == "number" and len(readings := _readings(cell)) == 1:
                marks.update(readings)
            elif kind in ("time", "date") and (match := _YEAR_LAST.match(cell)):
                first, second, year = map(int, match.groups())
                if year > 99 and max(first, second) > 12:
                    orders.add("dmy" if first > 12 else "mdy")
        if not marks and delimiter == ",":
            marks = {"."}
        return replace(
            self,
            date_order=self.date_order or (orders.pop() if len(orders) == 1 else None),
            decimal=self.decimal or (marks.pop() if len(marks) == 1 else None),
        )


def kind_of(annotation: Any) -> Kind:
    origin = get_origin(annotation)
    if origin is Annotated:
        return kind_of(get_args(annotation)[0])
    if origin in (Union, UnionType):
        kinds = {kind_of(member) for member in get_args(annotation) if member is not type(None)}
        return kinds.pop() if len(kinds) == 1 else "other"
    cls = origin or annotation
    matches = (kind for kind, bases in _KINDS if isinstance(cls, type) and issubclass(cls, bases))
    return next(matches, "other")


def convert(cell: str, kind: Kind, conventions: Conventions) -> Any:
    """Raises ValueError with advice."""
    if _FORMULA_ERROR.fullmatch(cell):
        raise InvalidArgument(f'"{cell}" is a spreadsheet error, not a value.')
    if cell.startswith('="') and cell.endswith('"'):
        cell = cell[2:-1]  # How exports keep a spreadsheet from dropping leading zeros.
    if kind == "time":
        typed = _year_first(cell, conventions)
        return parse_time(typed, zone=conventions.zone, zone_advice="pass --tz Europe/Berlin")
    if kind == "date":
        return _date(_year_first(cell, conventions))
    if kind == "duration" and re.fullmatch(r"[^P:]*[a-zA-Z]", cell):
        return parse_duration(cell)
    if kind == "number":
        return _number(cell, conventions.decimal)
    if kind == "text" and _ROUNDED.fullmatch(cell):
        raise InvalidArgument(f'"{cell}" was rounded by a spreadsheet. Format that column as text.')
    return parse_json(cell) if kind == "json" else cell


def _year_first(cell: str, conventions: Conventions) -> str:
    if not (match := _YEAR_LAST.match(cell)):
        return cell
    first, second, year = match.groups()
    if conventions.date_order is None and (int(first) != int(second) or len(year) == 2):
        raise InvalidArgument(
            f'"{cell}" is ambiguous: nothing shows whether the day or the month comes first. '
            "Pass --date-order dmy or --date-order mdy."
        )
    day, month = (first, second) if conventions.date_order == "dmy" else (second, first)
    return f"{'20' + year if len(year) == 2 else year}-{month}-{day}{cell[match.end() :]}"


def _date(cell: str) -> date:
    moment = parse_time(cell, zone=timezone.utc)
    if moment.time() != time():
        raise InvalidArgument(f'"{cell}" has a time of day, and the field takes only a date.')
    return moment.date()


def _readings(cell: str) -> dict[str, str]:
    """The number under each decimal mark with which it is well formed."""
    text = unicodedata.normalize("NFKC", cell).translate({0x2212: "-", 0x2019: "'"})
    text = "".join(char for char in text if unicodedata.category(char) != "Sc").strip()
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1].strip()
    return {
        mark: re.sub(rf"[^\deE+{mark}-]", "", text).replace(mark, ".")
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text) and any(map(str.isdigit, text))
    }


def _number(cell: str, decimal: str | None) -> str:
    readings = _readings(cell)
    if not readings:
        raise InvalidArgument(f'"{cell}" is not a number.')
    if decimal in readings:
        return readings[decimal]
    if decimal is not None:
        raise InvalidArgument(f'"{cell}" is not a number with "{decimal}" as its decimal mark.')
    if len(set(readings.values())) > 1:
        raise InvalidArgument(
            f'"{cell}" is ambiguous: it could be {" or ".join(readings.values())}. '
            "Pass --decimal . or --decimal , to name the decimal mark."
        )
    return readings.popitem()[1]
