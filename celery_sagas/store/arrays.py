"""Whole columns at a time, to and from PostgreSQL.

Rows that are sent as one array for each column cost both sides far less than ``executemany``, and
the statement's text does not change with their number.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from pydantic_core import PydanticSerializationError, to_json

from celery_sagas.api.limits import escape, unescape
from celery_sagas.api.times import UTC
from celery_sagas.store.columns import Bytes, JsonObject, LongText, Name, UtcTime

Column = Sequence[Any]


def array_text(values: Column) -> str:
    """PostgreSQL's text form of an array. Its strings are escaped as ``Name`` would have them."""
    try:
        # The two forms differ only in their brackets and escapes, and JSON is written far faster.
        text = to_json(values, bytes_mode="hex")
        if text.isascii() and b"\\" not in text:
            return f"{{{text[1:-1].decode()}}}"
    except PydanticSerializationError:
        pass  # A string holds half a surrogate pair.
    return _quoted([each and escape(each) for each in values])


def of_rows(table: sa.Table, rows: Sequence[Any]) -> dict[str, str]:
    """The parameters of ``as_rows``, for dataclass objects."""
    fields, writers = _writers(table, type(rows[0]))  # type: ignore[arg-type]
    columns, nulls = zip(*map(fields, rows), strict=True), (None,) * len(rows)
    # The server pads a short array with NULL.
    pairs = zip(writers.items(), columns, strict=True)
    return {name: "{}" if each == nulls else write(each) for (name, write), each in pairs}


def as_rows(table: sa.Table, columns: Sequence[str]) -> str:
    """What follows SELECT, to unpack a parameter named like each column."""
    values, unnested = [], []
    for name in columns:
        kind, value, item = table.c[name].type, f'"{name}"', "text"
        if isinstance(kind, UtcTime):
            value, item = f"timezone('UTC', {value})", "timestamptz"
        elif isinstance(kind, sa.Boolean | sa.Integer):
            item = "boolean" if isinstance(kind, sa.Boolean) else "bigint"
        values.append(f"decode({value}, 'hex')" if kind is Bytes else value)
        unnested.append(f'unnest(CAST(CAST(:{name} AS text) AS {item}[])) AS "{name}"')
    return f"{', '.join(values)} FROM (SELECT {', '.join(unnested)}) AS given"


def column_reader(kind: Any) -> Callable[[Column], Column] | None:
    """What turns a whole column of the driver's values into ours."""
    if isinstance(kind, sa.LargeBinary):
        return lambda values: [each if each is None else bytes(each) for each in values]
    if isinstance(kind, UtcTime):
        return lambda values: [at and datetime.combine(at, at.time(), UTC) for at in values]
    if isinstance(kind, Name | LongText):
        return _read_texts
    if isinstance(kind, JsonObject):
        read: Any = kind.process_result_value
        return lambda values: [read(each, None) for each in values]
    return None


def _read_texts(values: Column) -> Column:
    if "".join(filter(None, values)).isascii():
        return values
    return [each and unescape(each) for each in values]


def _quoted(texts: Sequence[str | None]) -> str:
    items = [
        "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
        for text in texts
    ]
    return f"{{{','.join(items)}}}"


@cache
def _writers(table: sa.Table, row_class: Any) -> tuple[Any, dict[str, Callable[[Column], str]]]:
    def writer(kind: Any) -> Callable[[Column], str]:
        if not isinstance(kind, JsonObject):
            return array_text
        write: Any = kind.process_bind_param
        return lambda values: _quoted([write(each, None) for each in values])

    names = list(row_class.__dataclass_fields__)
    return attrgetter(*names), {name: writer(table.c[name].type) for name in names}
