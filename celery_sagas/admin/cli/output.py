"""Tables for people and JSON for scripts. Results go to stdout, remarks to stderr."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import click

from celery_sagas.operations.payloads import indented
from celery_sagas.operations.plain import as_text, plain


def printable(text: str) -> str:
    """Escape what a terminal would obey or hide: keys and errors come from outside."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs()) for line in text.rstrip().split("\n"))


def echo(text: str = "") -> None:
    click.echo(printable_lines(text))


def remark(text: str) -> None:
    click.echo(printable_lines(text), err=True)


def echo_json(value: object) -> None:
    click.echo(json.dumps(plain(value), indent=2))


def echo_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, err: bool = False
) -> None:
    """Columns that are empty throughout are left out."""
    body = [[_cell(value) for value in row] for row in rows]
    used = [index for index in range(len(headings)) if any(row[index] for row in body)]
    lines = [[row[index] for index in used] for row in ([*map(str.upper, headings)], *body)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)
        )
        click.echo("  ".join(cells).rstrip(), err=err)


def echo_fields(fields: Mapping[str, object]) -> None:
    shown = {printable(label): _cell(value) for label, value in fields.items() if _cell(value)}
    width = max(map(len, shown), default=0)
    for label, value in shown.items():
        click.echo(f"{label:{width}}  {value}")


def echo_section(title: str) -> None:
    click.secho(f"\n{title}", bold=True)


def echo_body(body: bytes | str) -> None:
    """Indented if it is JSON, else as it is."""
    echo(indented(as_text(body) if isinstance(body, bytes) else body))


def shortened(text: str, length: int = 80) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def _cell(value: object) -> str:
    return "" if value is None else printable(str(value))


def _width(text: str) -> int:
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
