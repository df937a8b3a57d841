"""Keyset paging and capped counts, which cost the same however large a table is."""

import operator
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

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
