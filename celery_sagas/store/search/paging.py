"""Keyset paging and capped counts, which cost the same however large a table is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from celery_sagas.store.columns import MYSQL

if TYPE_CHECKING:
    from celery_sagas.store.store import Store

Condition = sa.ColumnElement[bool]


def page(
    store: Store,
    select: sa.Select[Any],
    order: Sequence[sa.Column[Any]],
    after: Sequence[Any] | None,
    limit: int | None,
    *,
    descending: bool = False,
) -> Any:
    """The rows that follow ``after`` in the order of two columns."""
    if after is not None:
        select = select.where(_beyond(store.backend, order, after, descending))
    ordering = [column.desc() if descending else column for column in order]
    return store.execute(select.order_by(*ordering).limit(limit))


def counting(select: sa.Select[Any], up_to: int | None) -> sa.Select[Any]:
    rows: sa.Select[Any] = select.with_only_columns(
        sa.literal_column("1"), maintain_column_froms=True
    )
    return sa.select(sa.func.count()).select_from(rows.limit(up_to).subquery())


def matching(*pairs: tuple[sa.Column[Any], Sequence[str] | None]) -> list[Condition]:
    """Each column is among its values. With none, it may be anything."""
    return [column.in_(values) for column, values in pairs if values]


def _beyond(
    backend: str, order: Sequence[sa.Column[Any]], after: Sequence[Any], descending: bool
) -> Condition:
    def past(left: Any, right: Any) -> Condition:
        condition: Condition = left < right if descending else left > right
        return condition

    first, second = (sa.literal(value, c.type) for c, value in zip(order, after, strict=True))
    if backend in MYSQL:
        # MySQL finds an index range in this form only; the others, in the row comparison only.
        return past(order[0], first) | (order[0] == first) & past(order[1], second)
    return past(sa.tuple_(*order), sa.tuple_(first, second))
