"""The rows of a CSV or JSON Lines file, each with its line number."""

from __future__ import annotations

import csv
import difflib
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.operations.names import simplified
from celery_sagas.operations.payloads import parse_json

# How far down the header may be. Reports put a title and a date above it.
_HEADER_WITHIN = 20


@dataclass(frozen=True)
class Row:
    line: int
    values: dict[str, Any]
    problem: str | None = None


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    delimiter: str = ","
    notes: list[str] = field(default_factory=list)


def read_json_lines(text: str) -> Table:
    if text.lstrip().startswith("["):
        raise InvalidArgument(
            "This is a JSON array. Put one object on each line, as jq -c '.[]' does."
        )
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return Table([_json_row(number, line) for number, line in lines if line.strip()])


def _json_row(number: int, line: str) -> Row:
    try:
        values = parse_json(line)
    except ValueError as error:
        return Row(number, {}, f"{error}. Each line must hold one whole JSON object")
    if not isinstance(values, dict):
        return Row(number, {}, "each line must hold one JSON object")
    return Row(number, values)


def read_csv(text: str, names: Mapping[str, str], required: Sequence[str]) -> Table:
    """`names` maps each simplified heading to the field that it fills."""
    delimiter, header_line, header = _find_header(text, names)
    columns = [names.get(simplified(heading)) for heading in header]
    notes = _check_header(header, columns, names, required, header_line)
    rows = [
        _csv_row(line, cells, header, columns)
        for line, cells in _records(text, delimiter)
        if line > header_line and any(cell.strip() for cell in cells) and cells != header
    ]
    return Table(rows, delimiter, notes)


def _records(text: str, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    source = io.StringIO(text, newline=None)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidArgument(
            f"Line {line} is not CSV ({error}). Look for a stray quote."
        ) from None


def _find_header(text: str, names: Mapping[str, str]) -> tuple[str, int, list[str]]:
    """The first row that names the most fields, under the delimiter that makes it do so."""

    def fields_named(cells: list[str]) -> int:
        return len({names[name] for name in map(simplified, cells) if name in names})

    start = text[: csv.field_size_limit()]
    candidates = [
        (delimiter, line, cells)
        for delimiter in ",;\t|"
        for line, cells in islice(_records(start, delimiter, strict=False), _HEADER_WITHIN)
    ]
    best = max(candidates, key=lambda c: (fields_named(c[2]), -c[1], len(c[2])), default=None)
    if best is None or not fields_named(best[2]):
        fields = ", ".join(dict.fromkeys(names.values()))
        raise InvalidArgument(
            f"The file has no header row naming the fields: {fields}. "
            'Add one, or map your headings with --column "Heading=field".'
        )
    return best


def _check_header(
    header: list[str],
    columns: list[str | None],
    names: Mapping[str, str],
    required: Sequence[str],
    line: int,
) -> list[str]:
    if twice := next((name for name in columns if name and columns.count(name) > 1), None):
        raise InvalidArgument(f'Line {line} has two columns for "{twice}". Remove or rename one.')
    if missing := [name for name in required if name not in columns]:
        raise InvalidArgument(
            f"Line {line} has no column for {', '.join(missing)}. Its headings are: "
            f'{", ".join(filter(None, header))}. Map one with --column "Heading={missing[0]}".'
        )
    unused = [h.strip() for h, name in zip(header, columns, strict=True) if h.strip() and not name]
    unfilled = [simple for simple, name in names.items() if name not in columns]
    for heading in unused:
        if close := difflib.get_close_matches(simplified(heading), unfilled, 1, cutoff=0.8):
            raise InvalidArgument(
                f'Line {line}: the column "{heading}" is no field, but looks like '
                f'"{names[close[0]]}". Rename it, or pass --column "{heading}={names[close[0]]}".'
            )
    return [f"Ignored columns that are not fields: {', '.join(unused)}."] if unused else []


def _csv_row(line: int, cells: list[str], header: list[str], columns: list[str | None]) -> Row:
    named = max(number for number, heading in enumerate(header, 1) if heading.strip())
    if any(cell.strip() for cell in cells[named:]):
        return Row(line, {}, "more values than headings. Quote values that hold the delimiter")
    pairs = zip(columns, cells, strict=False)
    return Row(line, {name: cell.strip() for name, cell in pairs if name})
