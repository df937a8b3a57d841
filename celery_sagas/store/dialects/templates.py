"""A PostgreSQL statement as text with places for its values, and its rows as our values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy.dialects.postgresql.base import PGDialect

from celery_sagas.store.arrays import column_reader
from celery_sagas.store.tables import PREFIX

_DIALECT = PGDialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
_DIALECT.driver = "script"
_PLACE = re.compile(r"%%|%\((\w+)\)s")


# Gives a value as SQL.
Quote = Callable[[Any], str]


@dataclass(slots=True)
class Line:
    """One statement of a script."""

    # With a template, it is empty until ``fill``.
    text: str
    template: "Template | None" = None
    values: Sequence[Any] = ()
    literals: Sequence[str] = ()
    is_asked: bool = False
    # If it is asked, what the driver gave for it.
    rows: list[Any] | None = None

    def fill(self, quote: Quote) -> "Line":
        """Write the values into the text, as the connection's driver quotes them."""
        if self.template:
            self.literals = tuple(map(quote, self.values))
            self.text = self.template.text % self.literals
        return self


class Template:
    def __init__(self, statement: Any, names: tuple[str, ...], schema: str | None) -> None:
        """The parameters that are not in ``names`` keep the values that the statement gave them."""
        moved = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
        compiled = statement.compile(
            dialect=_DIALECT, column_keys=list(names), **moved if schema else {}
        )
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        # One for each place, as the server would give a parameter only one type for all of them.
        # A place with no name holds a constant.
        self._places: list[tuple[str | None, Any]] = []

        def place(found: re.Match[str]) -> str:
            if (name := found[1]) is None:
                return "%%"
            kind = binds[name].type
            write = kind.process_bind_param if "process_bind_param" in vars(type(kind)) else None
            if name in names:
                self._places.append((name, write))
            else:
                value = binds[name].value
                self._places.append((None, write(value, _DIALECT) if write else value))
            return "%s"

        self.text = _PLACE.sub(place, compiled.string)
        self._given = [n for n, (name, _) in enumerate(self._places) if name]
        tables, words = re.findall(rf"\b{PREFIX}(\w+)", self.text), " ".join(self.text.split())
        self.table = tables[0] if tables else "session"
        self.searches = bool(tables) and " WHERE " in words.removesuffix(" WHERE false")
        self.has_one_plan = not self.searches or statement.get_execution_options().get("one_plan")
        columns = getattr(statement, "exported_columns", ())
        self._readers = [(n, r) for n, c in enumerate(columns) if (r := column_reader(c.type))]

    def line(self, given: dict[str, Any]) -> Line:
        values = [
            how if name is None else how(given[name], _DIALECT) if how else given[name]
            for name, how in self._places
        ]
        return Line("", self, values)

    def numbered(self, line: Line) -> str:
        """Return the text to prepare: a filled line's, with $1, $2... for the given values."""
        numbers = {place: f"${n}" for n, place in enumerate(self._given, 1)}
        return self.text % tuple(numbers.get(n, each) for n, each in enumerate(line.literals))

    def arguments(self, line: Line) -> str:
        """Return what follows the prepared statement's name, to execute a filled line."""
        return f"({', '.join([line.literals[n] for n in self._given])})" if self._given else ""

    def read(self, rows: list[Any]) -> list[Any]:
        if not (rows and self._readers):
            return rows
        columns: list[Sequence[Any]] = list(zip(*rows, strict=True))
        for place, read in self._readers:
            columns[place] = read(columns[place])
        return list(zip(*columns, strict=True))


template = lru_cache(maxsize=1024)(Template)
