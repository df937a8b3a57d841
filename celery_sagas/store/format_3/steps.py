"""Changes to rows and tables that can be repeated after an interruption."""

import logging
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import Token

logger = logging.getLogger("celery_sagas.migrate")

PREFIX = "celery_sagas_"
_PAGE = 1000


class Size(NamedTuple):
    rows: int
    length: int


_NOTHING = Size(0, 0)

# Changing rows


def table_of(name: str, /, **columns: Any) -> sa.TableClause:
    return sa.table(PREFIX + name, *(sa.column(*each) for each in columns.items()))


def pages(key: Any, condition: Any) -> Iterator[Sequence[Any]]:
    """The rows of the key's table that meet the condition. Progress through many is logged."""
    found, done = sa.select(key.table).where(condition).order_by(key).limit(_PAGE), 0
    page = op.get_bind().execute(found).all()
    while page:
        yield page
        if (done := done + len(page)) % (10 * _PAGE) == 0:
            logger.warning("%s: %s rows are converted.", key.table.name, f"{done:,}")
        page = op.get_bind().execute(found.where(key > page[-1]._mapping[key])).all()


def batches(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    while batch := list(islice(rows, _PAGE)):
        yield batch


def rewrite(key: Any, condition: Any, changes: Callable[[Any], dict[str, Any]]) -> None:
    update = sa.update(key.table).where(key == sa.bindparam("this"))
    for page in pages(key, condition):
        op.get_bind().execute(update, [{"this": e._mapping[key], **changes(e)} for e in page])


def hash_of(text: str) -> int:
    digest = blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


# Changing tables


def required(name: str, type_: Any) -> sa.Column[Any]:
    return sa.Column(name, type_, nullable=False)


def has_column(table: str, name: str) -> bool:
    columns = sa.inspect(op.get_bind()).get_columns(PREFIX + table)
    return any(each["name"] == name for each in columns)


def add_column(table: str, column: sa.Column[Any]) -> None:
    if not has_column(table, column.name):
        op.add_column(PREFIX + table, column)


def rename_column(table: str, old: str, new: str) -> None:
    if has_column(table, old):
        op.execute(f"ALTER TABLE {PREFIX}{table} RENAME COLUMN {old} TO {new}")


def create_table(table: str, key: list[str], *columns: sa.Column[Any]) -> None:
    if has_table(table):
        return
    sa.Table(
        PREFIX + table,
        sa.MetaData(),
        required("endpoint", Token(100)),
        *columns,
        sa.PrimaryKeyConstraint(*key),
        mysql_engine="InnoDB",
        sqlite_autoincrement=key == ["seq"],
    ).create(op.get_bind())


def create_index(
    table: str, name: str, *columns: str, having: str | None = None, unique: bool = False
) -> None:
    table, name = PREFIX + table, f"{PREFIX}{table}_{name}"
    where = None if having is None else sa.column(having).is_not(None)
    if name not in {each["name"] for each in sa.inspect(op.get_bind()).get_indexes(table)}:
        op.create_index(
            name, table, columns, unique=unique, postgresql_where=where, sqlite_where=where
        )


def drop_index(table: str, name: str) -> None:
    table, name = PREFIX + table, f"{PREFIX}{table}_{name}"
    if name in {each["name"] for each in sa.inspect(op.get_bind()).get_indexes(table)}:
        op.drop_index(name, table)


def has_table(name: str) -> bool:
    # Given no schema, MySQL's dialect looks in the database that it first connected to.
    return sa.inspect(op.get_bind()).has_table(PREFIX + name, op.get_context().version_table_schema)


def drop_column(table: str, name: str) -> None:
    if has_column(table, name):
        op.execute(f"ALTER TABLE {PREFIX}{table} DROP COLUMN {name}")


# Replacing tables


def replace_tables(old: Sequence[str], new: str, copy: Callable[[], None]) -> None:
    """Fill the new table with ``copy``, which verifies its work, and then drop the old ones."""
    left = [name for name in old if has_table(name)]
    # If one of them has been dropped, an earlier run had copied and verified them all.
    if len(left) == len(old):
        op.get_bind().execute(sa.delete(table_of(new)))
        copy()
    for name in left:
        op.drop_table(PREFIX + name)


def size_of(name: str, *columns: str, where: Any = None) -> Size:
    """Return how many rows the table has, and how many bytes they have in those columns."""
    lengths = (sa.func.sum(sa.func.length(sa.column(each))) for each in columns)
    totals = sa.select(sa.func.count(), *lengths).select_from(table_of(name))
    count, *sums = op.get_bind().execute(totals if where is None else totals.where(where)).one()
    return Size(count, sum(int(each or 0) for each in sums))


def verify(name: str, found: Size, copied: Sequence[Size], merged: Size = _NOTHING) -> None:
    """Raise unless the new table has all that the old ones have, apart from what was merged."""
    rows = sum(each.rows for each in copied) - merged.rows
    length = sum(each.length for each in copied) - merged.length
    if found != (rows, length):
        raise RuntimeError(
            f"{PREFIX}{name} has {found.rows} rows with {found.length} bytes, where the old tables "
            f"have {rows} with {length}. Nothing was dropped. Stop every worker and sender, and "
            "migrate again."
        )
