"""Pieces of SQL that compile differently for each database."""

import re
from collections.abc import Collection
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.engine import Dialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.visitors import InternalTraversal
from sqlalchemy.types import NullType, TypeDecorator

from celery_sagas.api.limits import escape
from celery_sagas.store.arrays import array_text
from celery_sagas.store.columns import MYSQL, UtcTime
from celery_sagas.store.tables import PREFIX, metadata

_E = TypeVar("_E", bound=sa.Executable)
_S = TypeVar("_S", bound="sa.Select[Any]")

# Every statement is given these two parameters.
ENDPOINT: sa.BindParameter[str] = sa.bindparam("p_endpoint")
_CLOCK = sa.bindparam("p_clock", type_=UtcTime())
MOMENT = sa.bindparam("moment", type_=UtcTime())
MOST = sa.bindparam("most", type_=sa.Integer)


class spelled(sa.ColumnElement[Any]):
    """An expression as PostgreSQL and MySQL spell it, with ``{}`` for a number's parameter.

    On SQLite it is NULL.
    """

    inherit_cache = True
    _traverse_internals = [("texts", InternalTraversal.dp_string_list)]

    def __init__(self, type_: Any, postgresql: str, mysql: str, parameter: str = "") -> None:
        self.type = type_
        self.texts = postgresql, mysql, parameter


@compiles(spelled)
def _spell(element: spelled, compiler: SQLCompiler, **kw: Any) -> str:
    postgresql, mysql, name = element.texts
    text = {"postgresql": postgresql, **dict.fromkeys(MYSQL, mysql)}.get(compiler.dialect.name)
    if text and name:
        return text.format(compiler.process(sa.bindparam(name, type_=sa.BigInteger), **kw))
    return text or "NULL"


_SERVER_TIME = "timezone('UTC', statement_timestamp())", "UTC_TIMESTAMP(6)"
# The database's clock, unless the store was given another.
NOW = sa.func.coalesce(_CLOCK, spelled(UtcTime(), *_SERVER_TIME), type_=UtcTime())
# That, plus what ``Sql.after`` was given.
LATER = sa.func.coalesce(
    sa.bindparam("p_later", type_=UtcTime()),
    spelled(
        UtcTime(),
        _SERVER_TIME[0] + " + {} * interval '1 microsecond'",
        _SERVER_TIME[1] + " + INTERVAL {} MICROSECOND",
        "p_microseconds",
    ),
    type_=UtcTime(),
)
SESSION_ID = spelled(sa.BigInteger(), "pg_backend_pid()", "CONNECTION_ID()")


class among(sa.ColumnElement[bool]):
    """``column IN`` the list that is passed as the parameter ``name``.

    PostgreSQL gets one array, so the statement's text does not change with the list's length.
    """

    inherit_cache = True
    _traverse_internals = [
        ("column", InternalTraversal.dp_clauseelement),
        ("parameter", InternalTraversal.dp_string),
    ]
    _is_implicitly_boolean = True
    type = sa.Boolean()

    def __init__(self, column: sa.ColumnElement[Any], name: str) -> None:
        self.column = column
        self.parameter = name

    def self_group(self, against: Any = None) -> "among":
        # SQLAlchemy would add "= 1" on MySQL and SQLite, which hides the index from them.
        return self


class Array(TypeDecorator[list[Any]]):
    """A list that is sent to PostgreSQL as one value."""

    impl = NullType
    cache_ok = True

    def process_bind_param(self, value: list[Any] | None, dialect: Dialect) -> Any:
        if dialect.driver == "asyncpg":
            return [escape(each) if isinstance(each, str) else each for each in value or ()]
        return array_text(value or ())


@compiles(among)
def _in_list(element: among, compiler: SQLCompiler, **kw: Any) -> str:
    values: Any = sa.bindparam(element.parameter, expanding=True, type_=element.column.type)
    # For an empty list this is two conditions, and a NOT must cover both.
    return f"({compiler.process(element.column.in_(values), **kw)})"


@compiles(among, "postgresql")
def _any_of_array(element: among, compiler: SQLCompiler, **kw: Any) -> str:
    item = "bigint" if isinstance(element.column.type, sa.Integer) else "text"
    values = compiler.process(sa.bindparam(element.parameter, type_=Array()), **kw)
    return f"{compiler.process(element.column, **kw)} = ANY(CAST({values} AS {item}[]))"


class on_tables(sa.TextClause):
    """SQL as text, in which the names of our tables follow ``schema_translate_map``."""

    inherit_cache = True


@compiles(on_tables)
def _with_schema(element: on_tables, compiler: Any, **kw: Any) -> str:
    def qualified(name: re.Match[str]) -> str:
        return str(compiler.preparer.format_table(metadata.tables[name[0]]))

    return re.sub(rf"\b{PREFIX}\w+", qualified, compiler.visit_textclause(element, **kw))


def belongs_here(table: sa.Table) -> sa.ColumnElement[bool]:
    """The endpoint check for a look-up by id or key.

    The concatenation keeps SQLite, and PostgreSQL while its statistics say that the table is
    empty, from preferring an index that begins with the endpoint.
    """
    return sa.type_coerce(table.c.endpoint, sa.String) + "" == ENDPOINT


def one_of(column: Any, words: Collection[str]) -> sa.ColumnElement[bool]:
    """An ``IN`` with fixed text. Unlike an ``OR``, it bounds PostgreSQL's scan of an index."""
    found: sa.ColumnElement[bool] = column.in_([sa.literal_column(f"'{each}'") for each in words])
    return found


def one_plan(statement: _E, *, only_if: bool = True) -> _E:
    """Say that only one index can serve it, so that PostgreSQL may keep its plan for any values.

    Where there is a choice, the plan that suits a backlog's own lane or key reads the whole of
    that backlog for any other.
    """
    return statement.execution_options(one_plan=only_if)


def _force(index: str) -> str:
    return f"FORCE INDEX ({index if index == 'PRIMARY' else PREFIX + index})"


def using(select: _S, table: sa.FromClause, index: str = "PRIMARY") -> _S:
    """Hold MySQL to an index. It scans a small table, and then locks or waits for every row."""
    for name in MYSQL:
        select = select.with_hint(table, _force(index), name)
    return one_plan(select, only_if=index == "PRIMARY")


def update_using(table: sa.Table, index: str = "PRIMARY") -> sa.Update:
    update = sa.update(table)
    for name in MYSQL:
        update = update.with_hint(_force(index), dialect_name=name)
    return one_plan(update, only_if=index == "PRIMARY")


def delete_using(table: sa.Table, index: str = "PRIMARY") -> sa.Delete:
    return one_plan(_HintedDelete(table, index), only_if=index == "PRIMARY")


class _HintedDelete(sa.Delete):
    """A DELETE that holds MySQL to an index, which only its many-table form can do."""

    inherit_cache = True
    _traverse_internals = [*sa.Delete._traverse_internals, ("hint", InternalTraversal.dp_string)]

    def __init__(self, table: sa.Table, index: str) -> None:
        super().__init__(table)
        self.hint = _force(index)


@compiles(_HintedDelete, *MYSQL)
def _hinted_delete(element: Any, compiler: Any, **kw: Any) -> str:
    name = compiler.preparer.format_table(element.table)
    plain: str = compiler.visit_delete(element, **kw)
    return plain.replace(f"FROM {name}", f"{name} FROM {name} {element.hint}", 1)


class Sweep:
    """A change to the rows whose primary keys a query finds. It gives back ``returning``."""

    def __init__(
        self, change: sa.Update | sa.Delete, find: sa.Select[Any], *returning: sa.Column[Any]
    ) -> None:
        self.change, self.find, self.returning = change, find, returning
        self.key = find.selected_columns[0]
