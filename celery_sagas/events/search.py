"""Finding events across sagas."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery_sagas.api.events import Event
from celery_sagas.events.statements import SELECT, events_in
from celery_sagas.operations import paging
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.tables import events

_e = events.c
# Each is a journal entry of no saga type, with the message's type as its key.
_UNRECEIVED = SELECT.add_columns(_e.expires_at).where(
    _e.endpoint == ENDPOINT, _e.saga_type == "", _e.expires_at.is_not(None)
)


@dataclass(frozen=True)
class EventQuery:
    """Says which events are wanted. None means any."""

    timeouts_only: bool = False
    saga_types: Sequence[str] | None = None
    keys: Sequence[str] | None = None
    saga_ids: Sequence[str] | None = None
    types: Sequence[str] | None = None
    events: Sequence[str] | None = None


class EventSearch(Part):
    def page(
        self, query: EventQuery, after: Sequence[Any] | None, limit: int | None
    ) -> list[Event]:
        """Return events, newest first. Without keys, only a query for timeouts has an index."""
        select = SELECT.where(
            _e.endpoint == ENDPOINT if query.keys is None else belongs_here(events),
            *paging.matching(
                (_e.saga_type, query.saga_types),
                (_e.key, query.keys),
                (_e.saga_id, query.saga_ids),
                (_e.type, query.types),
                (_e.event, query.events),
            ),
        )
        if query.timeouts_only:
            select = select.where(_e.timeout_id.is_not(None))
        order = _e.at, _e.seq
        return events_in(paging.page(self._sql, select, order, after, limit, descending=True))

    def unreceived(
        self, types: Sequence[str] | None, after: Sequence[Any] | None, limit: int
    ) -> list[tuple[Event, datetime]]:
        """Return the published messages that nobody took, with their expiry, the latest first."""
        select, order = (
            _UNRECEIVED.where(*paging.matching((_e.key, types))),
            (_e.expires_at, _e.seq),
        )
        rows = paging.page(self._sql, select, order, after, limit, descending=True).all()
        return list(zip(events_in(e[:-1] for e in rows), (e[-1] for e in rows), strict=True))
