"""Sending many PostgreSQL statements in one round trip, as text with its values written in.

It needs no prepared statements and no pipeline mode, so it works through PgBouncer, with psycopg2
and on Django's connections.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

_DIALECT = PGDialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
_DIALECT.driver = "script"


def _quoted(text: str) -> str:
    # This form means the same whatever standard_conforming_strings is.
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


_LITERALS: dict[type, Callable[[Any], str]] = {
    str: _quoted,
    int: str,
    bool: str,
    type(None): lambda _: "NULL",
    bytes: lambda value: f"decode('{value.hex()}', 'hex')",
    datetime: lambda value: f"'{value.isoformat()}'::timestamp",
}


def literal(value: object) -> str:
    write = _LITERALS.get(type(value))
    return (write or next(_LITERALS[cls] for cls in type(value).__mro__ if cls in _LITERALS))(value)


class Template:
    def __init__(self, statement: Any, names: tuple[str, ...], schema: str | None) -> None:
        moved = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
        compiled = statement.compile(
            dialect=_DIALECT, column_keys=list(names), **moved if schema else {}
        )
        self._text = compiled.string
        self._binds = [
            (name, bind.value, _own(bind.type, "process_bind_param"))
            for bind, name in compiled.bind_names.items()
        ]
        columns = getattr(statement, "exported_columns", ())
        self._readers = [_reader(column.type) for column in columns]

    def text(self, parameters: dict[str, Any]) -> str:
        values = {}
        for name, default, process in self._binds:
            value = parameters.get(name, default)
            values[name] = literal(process(value, _DIALECT) if process else value)
        text: str = self._text % values
        return text

    def read(self, rows: list[Any]) -> list[Any]:
        if not (rows and any(self._readers)):
            return rows
        columns = zip(self._readers, zip(*rows, strict=True), strict=True)
        return list(zip(*(read(each) if read else each for read, each in columns), strict=True))


template = lru_cache(maxsize=1024)(Template)


class Answer:
    """The rows of a statement, which looking at them causes to be sent."""

    def __init__(self, script: "Script", template: Template) -> None:
        self._script = script
        self._template = template
        self.rows: list[Any] | None = None

    def __iter__(self) -> Iterator[Sequence[Any]]:
        if self.rows is None:
            self._script.send()
        assert self.rows is not None
        return iter(self._template.read(self.rows))


class Script:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._waiting: list[tuple[str, Answer | None]] = []

    def add(self, text: str, answer: Answer | None = None) -> None:
        self._waiting.append((text, answer))
        # psycopg2 keeps only the last result of a script.
        if answer and self._connection.dialect.driver == "psycopg2":
            self.send()

    def send(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        connection, dialect = self._connection, self._connection.dialect
        driver: Any = connection.connection.dbapi_connection
        try:
            self._run(driver, waiting)
        except dialect.loaded_dbapi.Error as error:
            if lost := bool(driver.closed):
                connection.invalidate(error)
            # Without the statement, as it holds users' data.
            raise sa.exc.DBAPIError.instance(
                None, None, error, dialect.loaded_dbapi.Error, connection_invalidated=lost
            ) from error
        except BaseException as error:
            # Interrupted in mid-conversation, as by a time limit.
            connection.invalidate(error)
            raise

    def _run(self, driver: Any, waiting: list[tuple[str, Answer | None]]) -> None:
        text, last = ";\n".join(text for text, _ in waiting), waiting[-1][1]
        with getattr(driver, "own_driver", driver).cursor() as cursor:
            if self._connection.dialect.driver == "psycopg2":
                cursor.execute(text)
                waiting = [(text, last)] if last else []
            else:
                cursor.execute(text, prepare=False)
            for position, (_, answer) in enumerate(waiting):
                if position:
                    cursor.nextset()
                if answer:
                    answer.rows = cursor.fetchall()


def _reader(kind: Any) -> Callable[[Sequence[Any]], list[Any]] | None:
    """What turns a whole column of the driver's values into ours."""
    if isinstance(kind, sa.LargeBinary):
        return lambda values: [value if value is None else bytes(value) for value in values]
    if read := _own(kind, "process_result_value"):
        return lambda values: [read(value, _DIALECT) for value in values]
    return None


def _own(kind: Any, method: str) -> Any:
    return getattr(kind, method) if method in vars(type(kind)) else None
