"""Pages that start after a row, not at an offset, so a deep one costs what the first does."""

from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, TypeVar

import sqlalchemy as sa

from celery_sagas.admin.monitor.reports import storable
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.operations import BadInput, Page

T = TypeVar("T")


def fetch_page(
    store: MonitorStore,
    query: sa.Select[Any],
    time: sa.Column[datetime],
    make: Callable[[dict[str, Any]], T],
    *,
    limit: int,
    after: str | None,
    newest_first: bool = True,
) -> Page[T]:
    id = time.table.c.id
    if after:
        moment, last = _read_cursor(after)
        query = query.where(
            (time <= moment) & ((time < moment) | (id < last))
            if newest_first
            else (time >= moment) & ((time > moment) | (id > last))
        )
    order = (time.desc(), id.desc()) if newest_first else (time, id)
    rows = store.rows(query.order_by(*order).limit(limit + 1))
    shown = rows[:limit]
    cursor = (
        f"{shown[-1][time.name].replace(tzinfo=None).isoformat()}_{shown[-1]['id']}"
        if rows[limit:]
        else None
    )
    return Page([make(row) for row in shown], cursor)


def _read_cursor(text: str) -> tuple[datetime, str]:
    moment, _, id = text.partition("_")
    try:
        return datetime.fromisoformat(moment).replace(tzinfo=timezone.utc), storable(id)
    except ValueError:
        raise BadInput('"after" is not the "next" of a page. Start from the first page.') from None
