"""Pages and capped counts, which cost the same however large a table is."""

import base64
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import sqlalchemy as sa
from pydantic import AfterValidator, AwareDatetime, Field, TypeAdapter

from celery_sagas.api import codec, times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.operations.plain import plain
from celery_sagas.store.dialects.base import Sql

Condition = sa.ColumnElement[bool]


def page(
    sql: Sql,
    select: sa.Select[Any],
    order: Sequence[sa.Column[Any]],
    after: Sequence[Any] | None,
    limit: int | None,
    *,
    descending: bool = False,
) -> Any:
    """The rows that follow ``after`` in the order of two columns."""
    if after is not None:
        values = [sa.literal(value, c.type) for c, value in zip(order, after, strict=True)]
        select = select.where(sql.beyond(order, values, operator.lt if descending else operator.gt))
    ordering = [column.desc() if descending else column for column in order]
    return sql.execute(select.order_by(*ordering).limit(limit))


def counting(select: sa.Select[Any], up_to: int | None) -> sa.Select[Any]:
    rows: sa.Select[Any] = select.with_only_columns(
        sa.literal_column("1"), maintain_column_froms=True
    )
    return sa.select(sa.func.count()).select_from(rows.limit(up_to).subquery())


def matching(*pairs: tuple[sa.Column[Any], Sequence[str] | None]) -> list[Condition]:
    """Each column is among its values. With none, it may be anything."""
    return [column.in_(values) for column, values in pairs if values]


R = TypeVar("R")
T = TypeVar("T")

LARGEST_PAGE = 1000

_Time = Annotated[AwareDatetime, AfterValidator(times.instant)]
TIME_AND_ID = TypeAdapter(tuple[_Time, Annotated[str, Field(pattern="^[0-9a-f-]{36}$")]])
TIME_AND_SERIAL = TypeAdapter(tuple[_Time, Annotated[int, Field(ge=0, lt=2**63)]])
TIME_AND_NAME = TypeAdapter(tuple[_Time, str])
ONE_ID = TypeAdapter(tuple[Annotated[str, Field(pattern="^[0-9a-f-]{36}$")]])
TWO_NAMES = TypeAdapter(tuple[str, str])


@dataclass(frozen=True)
class Page(Generic[T]):
    """Holds one page of a list. Each ``page`` method returns one."""

    items: list[T]
    next: str | None = None
    """Pass as `after` for the following page. None on the last one."""


def position(after: str | None, shape: TypeAdapter[Any]) -> Sequence[Any] | None:
    if after is None:
        return None
    try:
        values = codec.parse("after", base64.urlsafe_b64decode(after))
        return tuple(shape.validate_python(values))
    except ValueError:
        raise InvalidArgument(
            "That is not a place in this list. Start from its first page."
        ) from None


def with_one_more(limit: int) -> int:
    """How many rows to read: the extra one shows whether another page follows."""
    if not 1 <= limit <= LARGEST_PAGE:
        raise InvalidArgument(f"A page holds from 1 to {LARGEST_PAGE} entries, not {limit}.")
    return limit + 1


def page_of(
    rows: list[R], limit: int, view: Callable[[R], T], place: Callable[[R], tuple[Any, ...]]
) -> Page[T]:
    items = [view(row) for row in rows[:limit]]
    if len(rows) <= limit:
        return Page(items)
    last = codec.plain_json(plain(place(rows[limit - 1])))
    return Page(items, base64.urlsafe_b64encode(last).decode())
