"""A PostgreSQL statement as text with its values written in, and its rows as our values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from sqlalchemy.dialects.postgresql.base import PGDialect

from celery_sagas.store.arrays import column_reader
from celery_sagas.store.tables import PREFIX

_DIALECT = PGDialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
_DIALECT.driver = "script"
_PLACE = re.compile(r"%%|%\((\w+)\)s")


def _quoted(text: str) -> str:
    # This form means the same whatever standard_conforming_strings is.
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


class _Literals(dict[type, Callable[[Any], str]]):
    def __missing__(self, kind: type) -> Callable[[Any], str]:
        return self[next(each for each in kind.__mro__ if each in self)]


_LITERALS = _Literals(
    {
        str: _quoted,
        int: str,
        bool: str,
        type(None): {None: "NULL"}.__getitem__,
        bytes: lambda value: f"E'\\\\x{value.hex()}'::bytea",
        datetime: lambda value: f"'{value.isoformat()}'::timestamp",
    }
)


@dataclass(slots=True)
class Line:
    """One statement of a script."""

    text: str
    template: "Template | None" = None
    values: Sequence[str] = ()
    is_asked: bool = False
    # If it is asked, what the driver gave for it.
    rows: list[Any] | None = None


class Template:
    def __init__(self, statement: Any, names: tuple[str, ...], schema: str | None) -> None:
        """The parameters that are not in ``names`` keep the values that the statement gave them."""
        moved = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
        compiled = statement.compile(
            dialect=_DIALECT, column_keys=list(names), **moved if schema else {}
        )
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        # One for each place, as the server would give a parameter only one type for all of them.
        self._places: list[tuple[str, Any]] = []

        def place(found: re.Match[str]) -> str:
            if (name := found[1]) is None:
                return "%%"
            kind = binds[name].type
            write = kind.process_bind_param if "process_bind_param" in vars(type(kind)) else None
            if name in names:
                self._places.append((name, write))
                return "%s"
            value = write(binds[name].value, _DIALECT) if write else binds[name].value
            return _LITERALS[type(value)](value).replace("%", "%%")

        self.text = _PLACE.sub(place, compiled.string)
        self.numbered = self.text % tuple(f"${n + 1}" for n in range(len(self._places)))
        tables, words = re.findall(rf"\b{PREFIX}(\w+)", self.text), " ".join(self.text.split())
        self.table = tables[0] if tables else "session"
        self.searches = bool(tables) and " WHERE " in words.removesuffix(" WHERE false")
        self.has_one_plan = not self.searches or statement.get_execution_options().get("one_plan")
        columns = getattr(statement, "exported_columns", ())
        self._readers = [(n, r) for n, c in enumerate(columns) if (r := column_reader(c.type))]

    def line(self, given: dict[str, Any]) -> Line:
        values = []
        for name, write in self._places:
            value = write(given[name], _DIALECT) if write else given[name]
            values.append(_LITERALS[type(value)](value))
        return Line(self.text % tuple(values), self, values)

    def read(self, rows: list[Any]) -> list[Any]:
        if not (rows and self._readers):
            return rows
        columns: list[Sequence[Any]] = list(zip(*rows, strict=True))
        for place, read in self._readers:
            columns[place] = read(columns[place])
        return list(zip(*columns, strict=True))


template = lru_cache(maxsize=1024)(Template)
