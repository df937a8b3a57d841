"""One change to many things, stored so that it is made once, resumes, and keeps count.

Starting one stores the id and version of everything that it selects, in batches. One transaction
then changes a batch, removes it and adds to the totals, so any process can go on from any crash.

A kind of target needs two things: a method that makes an `Order`, and an `Apply` function.
"""

from __future__ import annotations

import builtins
import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Annotated, Any, Generic, Protocol, TypeVar

from pydantic import Field, TypeAdapter

from celery_sagas.api.errors import ChangeRejected, NotFound
from celery_sagas.api.limits import check_name, escape
from celery_sagas.operations import paging
from celery_sagas.operations.bulk_statements import BulkRow, BulkRows
from celery_sagas.operations.names import check_text
from celery_sagas.operations.paging import Page
from celery_sagas.operations.times import format_duration

# This many sagas are locked at once, which their messages have to wait for.
BATCH = 100
# How many of its matches a preview shows.
SAMPLE = 5
# How many targets one statement selects.
SELECTED_AT_ONCE = 1000
NAMESPACE = uuid.UUID("6f0c1c52-8f4e-4b57-9a55-2f5d6c1b7e30")
# How many of a preview's targets are remembered, to name those that are gone by its confirmation.
REMEMBERED = 1000
CHANGED = "Something else changed it after the preview."
# However short the retention, there is this long to finish a change.
_TIME_TO_FINISH = timedelta(days=1)
_COUNT = TypeAdapter(tuple[Annotated[int, Field(ge=0, lt=2**31)]])

Transaction = TypeVar("Transaction")
_Given = TypeVar("_Given", covariant=True)
_T = TypeVar("_T")

# An id, and the version that was previewed. Each is a JSON number or string.
Target = tuple[Any, Any]


@dataclass(frozen=True)
class LeftAlone:
    """A target that a bulk change did not change."""

    id: str
    why: str = CHANGED
    name: str | None = None
    """What an operator calls it, if it is still known. It is not stored, as it holds a key."""


# Changes the targets that are still at their versions, and returns the others.
Apply = Callable[[Transaction, BulkRow, list[Target]], list[LeftAlone]]


class Ledger(Protocol[_Given]):
    """The database that holds both the bulk changes and their targets."""

    def reading(self) -> AbstractContextManager[BulkRows]: ...

    def writing(self, work: Callable[[BulkRows, _Given], _T]) -> _T:
        """Do the work in one transaction."""


@dataclass(frozen=True)
class Preview(Generic[_T]):
    """What a bulk change would do."""

    count: int
    sample: list[_T]
    as_of: datetime
    """Give this to the change, which then leaves alone whatever was added or changed since."""
    already_done: int = 0
    """Matches that an earlier run of the same change dealt with. They are in `count` only
    if the change is to be made `again`."""


@dataclass(frozen=True)
class Progress:
    """The running totals of a bulk change."""

    changed: int = 0
    skipped: int = 0
    """Changed by something else in the meantime."""


@dataclass(frozen=True)
class Order:
    """A change, and the things that its preview matched."""

    kind: str
    """What it changes, as a plural of up to 16 characters that ends in s."""
    action: str
    where: object
    as_of: datetime
    targets: Iterable[Target]
    """Read only if the change is not stored yet."""
    details: dict[str, Any] = field(default_factory=dict)
    """JSON data for the kind's `Apply`."""
    adds_up: bool = False
    """Whether it would change again a target that the same change has already reached."""
    about: Mapping[str, str] = field(default_factory=dict)
    """Words for what the filter only has an id for. They are shown and stored with it."""

    @property
    def id(self) -> str:
        """Confirming one preview twice gives one change."""
        content = self.kind, self.action, self.details, self.where, self.as_of.timestamp()
        return str(uuid.uuid5(NAMESPACE, ascii(content)))

    def is_like(self, row: BulkRow) -> bool:
        return (row.kind, row.action, row.details) == (self.kind, self.action, self.details)


class Bulk(Generic[Transaction]):
    def __init__(
        self,
        ledger: Ledger[Transaction],
        kinds: Mapping[str, Apply[Transaction]],
        actor: str | None,
        name_of: Callable[[str, str], str | None] = lambda kind, id: None,
    ) -> None:
        self._ledger, self._kinds, self._actor, self._name_of = ledger, kinds, actor, name_of

    def start(
        self,
        order: Order,
        *,
        id: str | None = None,
        filters: Mapping[str, Any] | None = None,
        previewed: int = 0,
        seen: Sequence[str] = (),
        reason: str | None = None,
    ) -> BulkRow:
        """Store the change, unless it is stored already. `steps` then makes it.

        `previewed` is the count that the operator saw, `seen` the ids of the first of those, and
        `filters` what they typed.
        """
        check_text("The reason", reason or "")
        id = id or order.id
        with self._ledger.reading() as rows:
            if stored := rows.get(id):
                return stored
        if order.adds_up and (rivals := [row for row in self.rivals(order) if row.id != id]):
            raise ChangeRejected(
                "ChangeUnderWay",
                f"The same change is unfinished, after {rivals[0].changed:,} of "
                f"{rivals[0].total:,}. Resume or stop that one first.",
            )
        targets, batches, selected = iter(order.targets), [], 0
        gone = dict.fromkeys(seen)
        if seen and len(seen) == previewed:
            shown = set(seen)
            targets = (each for each in targets if str(each[0]) in shown)
        while batch := builtins.list(islice(targets, BATCH)):
            for each, _ in batch:
                gone.pop(str(each), None)
            batches.append(json.dumps(batch, separators=(",", ":")))
            selected += len(batch)
        total = max(selected + len(gone), previewed)

        def store(rows: BulkRows, _: Transaction) -> None:
            now = rows.now()
            row = BulkRow(
                id=id,
                kind=order.kind,
                action=order.action,
                details=order.details,
                filters=_without_lookup_values({**(filters or {}), **order.about}),
                status="unfinished" if selected else "done",
                total=total,
                changed=0,
                skipped=total - selected,
                actor=self._actor and check_name("actor", self._actor),
                reason=reason,
                stopped_by=None,
                started_at=now,
                updated_at=now,
                ages_from=now + _TIME_TO_FINISH,
            )
            if rows.add(row, batches):
                rows.leave_alone(row, [(each, CHANGED) for each in gone])

        self._ledger.writing(store)
        return self.get(id)

    def steps(self, id: str) -> Iterator[BulkRow]:
        """Commits a batch, then yields the totals. Stop anywhere; call again to go on."""
        while (row := self._ledger.writing(partial(self._step, id))).status == "unfinished":
            yield row
        if row.status == "done":
            self._retire_earlier_tries(row)
        yield row

    def work(self, id: str, seconds: float) -> BulkRow:
        """Go on for about that long, and for at least one batch."""
        deadline = time.monotonic() + seconds
        steps = self.steps(id)
        return next(r for r in steps if r.status != "unfinished" or time.monotonic() > deadline)

    def stop(self, id: str) -> BulkRow:
        """Give up what is left. What was changed stays changed."""

        def stop(rows: BulkRows, _: Transaction) -> BulkRow:
            row = _found(rows, id, lock=True)
            if row.status == "unfinished":
                row = replace(row, status="stopped", stopped_by=self._actor, updated_at=rows.now())
                rows.save(row)
                rows.drop_batches(row.id)
            return row

        return self._ledger.writing(stop)

    def get(self, id: str) -> BulkRow:
        with self._ledger.reading() as rows:
            return _found(rows, id)

    def list(self, *, limit: int = 50, after: str | None = None) -> Page[BulkRow]:
        """Newest first."""
        start = paging.position(after, paging.TIME_AND_ID)
        with self._ledger.reading() as rows:
            found = rows.page(start, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda row: row, lambda row: (row.ages_from, row.id))

    def left_alone(self, id: str, *, limit: int = 50, after: str | None = None) -> Page[LeftAlone]:
        """Which targets it did not change, and why.

        Of those that changed between the preview and its confirmation, some may only be counted.
        """
        (start,) = paging.position(after, _COUNT) or (0,)
        with self._ledger.reading() as rows:
            row = _found(rows, id)
            stored = enumerate(rows.left_alone(row.id), 1)
            found = builtins.list(islice(stored, start, start + paging.with_one_more(limit)))
        return paging.page_of(
            found,
            limit,
            lambda each: LeftAlone(*each[1], name=self._name_of(row.kind, each[1][0])),
            lambda each: each[:1],
        )

    def unfinished(self) -> builtins.list[BulkRow]:
        with self._ledger.reading() as rows:
            return rows.unfinished()

    def rivals(self, order: Order) -> builtins.list[BulkRow]:
        """The unfinished changes that do the same as the order, whatever they selected."""
        return [row for row in self.unfinished() if order.is_like(row)]

    def _step(self, id: str, rows: BulkRows, transaction: Transaction) -> BulkRow:
        # The lock makes two pages, or a page and a command, take turns.
        row = _found(rows, id, lock=True)
        if row.status != "unfinished":
            return row
        if row.kind not in self._kinds:
            raise ChangeRejected("UnknownKind", f"This version cannot change {row.kind} in bulk.")
        if targets := [
            (id, version) for id, version in json.loads(rows.take_batch(row.id) or "[]")
        ]:
            left = self._kinds[row.kind](transaction, row, targets)
            rows.leave_alone(row, [(each.id, each.why) for each in left])
            row.changed += len(targets) - len(left)
            row.skipped += len(left)
        if not row.left or not targets:
            # With targets left and no batch, the rest was pruned.
            row.status = "stopped" if row.left else "done"
        row.updated_at = rows.now()
        rows.save(row)
        return row

    def _retire_earlier_tries(self, done: BulkRow) -> None:
        """Stop the unfinished earlier runs of the same change, as of a command that was killed."""
        same = ("kind", "action", "details", "filters", "actor")
        for row in self.unfinished():
            earlier = row.started_at <= done.started_at
            if earlier and all(getattr(row, name) == getattr(done, name) for name in same):
                self.stop(row.id)


def _without_lookup_values(filters: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only the names of lookups: a value may be personal, and an erase could miss it."""
    kept = dict(filters)
    if where := kept.pop("where", None):
        conditions = [where] if isinstance(where, str) else where
        kept["lookup"] = ", ".join(each.partition("=")[0].strip() for each in conditions)
    return kept


def _found(rows: BulkRows, id: str, *, lock: bool = False) -> BulkRow:
    row = rows.get(escape(id.strip().lower()[:100]), lock=lock)
    if row is None:
        raise NotFound(f'No bulk change has the id "{id:.100}". It may be past the retention.')
    return row


def describe(details: dict[str, Any], show: Callable[[datetime], str | None]) -> str:
    """What follows "Reschedule 3 timeouts", for a change's stored details."""
    if "fields" in details:
        return f", setting {', '.join(details['fields'])}"
    if "result" in details:
        return f" with the result {details['result']:.100}"
    if "to" in details:
        undos = {True: ", running their undos", False: ", dropping their undos", None: ""}
        return f" to the step {details['to']}{undos[details['undo']]}"
    if details.get("shift_timeouts"):
        return ", putting off their timeouts"
    if "at" in details:
        return f" to {show(datetime.fromisoformat(details['at']))}"
    return f" by {format_duration(timedelta(seconds=details['by']), 4)}" if "by" in details else ""
