"""Stored bulk changes: a row for each, and its batches, still to change or left alone."""

import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from celery_sagas.operations import paging
from celery_sagas.store import tables
from celery_sagas.store.dialects.base import Part, Sql, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT

_BATCHES_AT_ONCE = 200
_ERASED = "(erased)"


@dataclass
class BulkRow:
    id: str
    kind: str
    """What it changes, such as "timeouts"."""
    action: str
    details: dict[str, Any]
    filters: dict[str, Any]
    """As the operator typed them. They only describe the selection, which is in the batches."""
    status: Literal["unfinished", "done", "stopped"]
    total: int
    changed: int
    skipped: int
    """Left alone, because something else changed them, or the change did not apply to them."""
    actor: str | None
    reason: str | None
    stopped_by: str | None
    started_at: datetime
    updated_at: datetime
    ages_from: datetime
    """The retention counts from here."""

    @property
    def left(self) -> int:
        return self.total - self.changed - self.skipped


@dataclass
class _Batch:
    bulk_id: str
    targets: str
    ages_from: datetime


class BulkRows(Part):
    """The monitor passes its own two tables, which have the same columns."""

    def __init__(
        self, sql: Sql, changes: sa.Table = tables.bulk, batches: sa.Table = tables.bulk_batches
    ) -> None:
        super().__init__(sql)
        self._changes, self._batches = changes, batches
        self._here = changes.c.endpoint == ENDPOINT
        self._select = sa.select(*columns_of(changes, BulkRow)).where(self._here)

    def now(self) -> datetime:
        return self._sql.now()

    def add(self, row: BulkRow, batches: Sequence[str]) -> bool:
        """Returns False if the id is taken. Each batch is the JSON text of its targets."""
        if not self._sql.insert_new(self._changes, [row], "id"):
            return False
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            some = batches[start : start + _BATCHES_AT_ONCE]
            self._sql.insert(self._batches, [_Batch(row.id, each, row.ages_from) for each in some])
            self._sql.flush()
        return True

    def leave_alone(self, row: BulkRow, targets: Sequence[tuple[str, str]]) -> None:
        """Store the ids of targets that were not changed, each with the reason."""
        if targets:
            batch = _Batch(_left_by(row.id), json.dumps(targets), row.ages_from)
            self._sql.insert(self._batches, [batch])
            self._sql.flush()

    def left_alone(self, id: str) -> Iterator[tuple[str, str]]:
        seq, last = self._batches.c.seq, 0
        select = sa.select(seq, self._batches.c.targets).where(*self._of(_left_by(id)))
        select = select.order_by(seq).limit(_BATCHES_AT_ONCE)
        while found := self._sql.execute(select.where(seq > last)).all():
            yield from ((id, why) for each in found for id, why in json.loads(each.targets))
            last = found[-1].seq

    def get(self, id: str, *, lock: bool = False) -> BulkRow | None:
        select = self._select.where(self._changes.c.id == id)
        found = rows_as(BulkRow, self._sql.execute(select.with_for_update() if lock else select))
        return found[0] if found else None

    def page(self, after: Sequence[Any] | None, limit: int) -> list[BulkRow]:
        """Newest first."""
        order = (self._changes.c.ages_from, self._changes.c.id)
        found = paging.page(self._sql, self._select, order, after, limit, descending=True)
        return rows_as(BulkRow, found)

    def unfinished(self) -> list[BulkRow]:
        select = self._select.where(self._changes.c.status == "unfinished")
        return rows_as(BulkRow, self._sql.execute(select.order_by(self._changes.c.ages_from)))

    def save(self, row: BulkRow) -> None:
        names = ("status", "changed", "skipped", "stopped_by", "updated_at")
        update = sa.update(self._changes).where(self._here, self._changes.c.id == row.id)
        self._sql.execute(update.values({name: getattr(row, name) for name in names}))

    def forget_key(self, is_erased: Callable[[str], bool]) -> None:
        """Take an erased saga's key out of the changes that name it, with any values they set."""
        named = sa.type_coerce(self._changes.c.filters, sa.Text).contains('"key"')
        for row in rows_as(BulkRow, self._sql.execute(self._select.where(named))):
            if "key" in row.filters and is_erased(row.filters["key"]):
                update = sa.update(self._changes).where(self._here, self._changes.c.id == row.id)
                values = {"filters": row.filters | {"key": _ERASED}}
                if "fields" in row.details and row.status != "unfinished":
                    values["details"] = {"fields": dict.fromkeys(row.details["fields"], _ERASED)}
                if row.kind == "calls" and row.status != "unfinished":
                    values["details"] = dict.fromkeys(row.details, _ERASED)
                self._sql.execute(update.values(values))

    def take_batch(self, id: str) -> str | None:
        """Remove the next batch of a locked change, and return it."""
        select = sa.select(self._batches.c.seq, self._batches.c.targets).where(*self._of(id))
        found = self._sql.execute(select.order_by(self._batches.c.seq).limit(1)).first()
        if found is None:
            return None
        self._sql.execute(sa.delete(self._batches).where(self._batches.c.seq == found.seq))
        return str(found.targets)

    def drop_batches(self, id: str) -> None:
        self._sql.execute(sa.delete(self._batches).where(*self._of(id)))

    def _of(self, id: str) -> tuple[paging.Condition, ...]:
        return self._batches.c.bulk_id == id, self._batches.c.endpoint == ENDPOINT


def _left_by(id: str) -> str:
    """Return the id under which a change's batches that were left alone are stored."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, id))
