"""Writing many rows in one statement."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import sqlalchemy as sa
from pydantic_core import PydanticSerializationError, to_json
from sqlalchemy.dialects import mysql, postgresql, sqlite

from celery_sagas.store.columns import MYSQL, Bytes, UtcTime

# What happens to a stored row with the same unique columns.
OnConflict = Literal["fail", "lock", "replace"]


def insert(
    connection: sa.Connection,
    table: sa.Table,
    endpoint: str,
    rows: Sequence[Any],
    on_conflict: OnConflict = "fail",
    unique: tuple[str, ...] = (),
) -> set[str]:
    """Insert dataclass objects, in order. Their fields are the columns to fill.

    With "lock", returns the ids of the rows that were added, where the database can say so.
    """
    if not rows:
        return set()
    columns = tuple(field.name for field in dataclasses.fields(rows[0]))
    dialect = connection.dialect.name
    document = _document(rows) if dialect == "postgresql" else None
    if document is None:
        values = [{**vars(row), "endpoint": endpoint} for row in rows]
        connection.execute(_portable(dialect, table, columns, on_conflict, unique), values)
        return set()
    statement = _from_json(table, columns, on_conflict, unique)
    result = connection.execute(statement, {"endpoint": endpoint, "rows": document})
    return set(result.scalars().all()) if on_conflict == "lock" else set()


def _document(rows: Sequence[Any]) -> str | None:
    """The rows as one JSON array, or None if a string needs its column type's escaping."""
    try:
        # An absent field is NULL, and costs the server nothing to parse.
        fields = [{k: v for k, v in vars(row).items() if v is not None} for row in rows]
        document = to_json(fields, bytes_mode="hex").decode()
    except PydanticSerializationError:
        return None
    return None if "\\u0000" in document or "\uffff" in document else document


@cache
def _from_json(
    table: sa.Table, columns: tuple[str, ...], on_conflict: OnConflict, unique: tuple[str, ...]
) -> sa.TextClause:
    # One parameter, unpacked by the server, halves the cost of executemany on both sides.
    types = {name: table.c[name].type for name in columns}
    record = ", ".join(f'"{name}" {_record_type(kind)}' for name, kind in types.items())
    selected = ", ".join(
        f"decode(\"{name}\", 'hex')" if kind is Bytes else f'"{name}"'
        for name, kind in types.items()
    )
    sql = (
        f"INSERT INTO {table.name} (endpoint, {_quoted(columns)}) SELECT :endpoint, {selected} "
        f"FROM json_to_recordset(CAST(CAST(:rows AS text) AS json)) AS r({record})"
    )
    if on_conflict != "fail":
        changes = ", ".join(f'"{name}" = excluded."{name}"' for name in columns)
        sql += f" ON CONFLICT ({_quoted(unique)}) DO UPDATE SET {changes}"
    return sa.text(sql + " WHERE false RETURNING id" if on_conflict == "lock" else sql)


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _record_type(kind: object) -> str:
    known = ((UtcTime, "timestamp"), (sa.Boolean, "boolean"), (sa.Integer, "bigint"))
    return next((name for cls, name in known if isinstance(kind, cls)), "text")


@cache
def _portable(
    dialect: str,
    table: sa.Table,
    columns: tuple[str, ...],
    on_conflict: OnConflict,
    unique: tuple[str, ...],
) -> sa.Insert:
    if on_conflict == "fail":
        return sa.insert(table).inline()
    lock = on_conflict == "lock"
    if dialect in MYSQL:
        upsert = mysql.insert(table).inline()
        changed = ("endpoint",) if lock else columns
        return upsert.on_duplicate_key_update({name: upsert.inserted[name] for name in changed})
    statement = (sqlite.insert if dialect == "sqlite" else postgresql.insert)(table).inline()
    return statement.on_conflict_do_update(
        index_elements=unique,
        set_={name: statement.excluded[name] for name in columns},
        where=sa.false() if lock else None,
    )
