"""Finding the published events that no saga or handler took."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from celery_sagas.core.rows import JournalRow
from celery_sagas.store.dialects.base import Part, columns_of
from celery_sagas.store.search import paging
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import journal

_j = journal.c
# Each is a journal entry of no saga type, with the event's type as its key.
_SELECT = sa.select(_j.seq, *columns_of(journal, JournalRow)).where(
    _j.endpoint == ENDPOINT, _j.saga_type == "", _j.expires_at.is_not(None)
)


class UnreceivedSearch(Part):
    def page(
        self, types: Sequence[str] | None, after: Sequence[Any] | None, limit: int
    ) -> list[tuple[int, JournalRow]]:
        """With their serial numbers, the last to expire first."""
        select, order = _SELECT.where(*paging.matching((_j.key, types))), (_j.expires_at, _j.seq)
        found = paging.page(self._sql, select, order, after, limit, descending=True)
        return [(row[0], JournalRow(*row[1:])) for row in found]
