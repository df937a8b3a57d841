"""A change to many timeouts: what it is, and how a batch of it is made."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.engine.rows import Address
from celery_sagas.operations.base import Writing
from celery_sagas.operations.bulk import NAMESPACE, LeftAlone, Order, Target
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.times import Shift, parse_zone
from celery_sagas.timeouts import changes
from celery_sagas.timeouts.models import TimeoutFilter


@dataclass(frozen=True)
class BulkChange:
    action: Literal["reschedule", "trigger", "cancel"]
    at: datetime | None = None
    by: Shift | None = None
    run: str = ""
    """A new name here makes it a new change, for timeouts that are meant to move again."""
    again: bool = False
    """Whether to include the timeouts that have had this same change before."""

    def __post_init__(self) -> None:
        given = (self.at is not None) + (self.by is not None)
        if self.action == "reschedule" and given != 1:
            raise InvalidArgument("Give either a new time or a duration to move by.")
        if self.action != "reschedule" and given:
            raise InvalidArgument(f"A {self.action} takes no time or duration.")

    @property
    def operation_id(self) -> str:
        """Each timeout's history records it, which is how the same change is known later."""
        # The filter is left out: "due before +7d" means another instant on each run.
        at = self.at and times.instant(self.at).isoformat()
        by = self.by and (self.by.length.total_seconds() or self.by.length)
        return str(uuid.uuid5(NAMESPACE, ascii((self.action, at, by, self.run))))

    def due(self, due_at: datetime) -> datetime | None:
        """Where a reschedule puts a timeout that is due then."""
        if self.by is not None:
            return times.instant(self.by.applied_to(due_at))
        return self.at and times.instant(self.at)

    def details(self) -> dict[str, Any]:
        """As it is stored."""
        details: dict[str, Any] = {"run": self.run}
        if self.at:
            details["at"] = times.instant(self.at).isoformat()
        if self.by:
            details["by"] = self.by.length.total_seconds()
        if self.by and self.by.days:
            details |= {"days": self.by.days, "zone": str(self.by.zone)}
        return details

    def order(self, where: TimeoutFilter, as_of: datetime, targets: Iterable[Target]) -> Order:
        asked, adds_up = (where, self.again), self.again and self.by is not None
        return Order("timeouts", self.action, asked, as_of, targets, self.details(), adds_up)

    @classmethod
    def stored_in(cls, row: BulkRow) -> BulkChange:
        details, by = row.details, None
        if "by" in details:
            zone = parse_zone(details.get("zone", "UTC"))
            by = Shift(timedelta(seconds=details["by"]), details.get("days", 0), zone)
        at = datetime.fromisoformat(details["at"]) if "at" in details else None
        return cls(row.action, at, by, details["run"])  # type: ignore[arg-type]


def change_timeouts(writing: Writing, row: BulkRow, targets: list[Target]) -> list[LeftAlone]:
    (draft, store), change, versions = writing, BulkChange.stored_in(row), dict(targets)
    request = ChangeRequest(
        "Cancel" if change.action == "cancel" else "Reschedule",
        None,
        operation_id=change.operation_id,
        actor=row.actor,
        reason=row.reason,
    )
    found = sorted(store.read_timeouts(versions), key=lambda seen: (seen.due_at, seen.id))
    draft.lock(Address(seen.saga_type, seen.key) for seen in found)
    draft.read_timeouts(seen.id for seen in found)
    changed = set()
    for seen in found:
        timeout = draft.timeout(draft.sagas[Address(seen.saga_type, seen.key)], seen.id)
        if timeout and timeout.version == versions[timeout.id]:
            due = timedelta(0) if change.action == "trigger" else change.due(timeout.due_at)
            result, _ = changes.apply(
                draft, timeout, replace(request, timeout_id=timeout.id, due=due)
            )
            if not result.rejection:
                changed.add(timeout.id)
    return [LeftAlone(id) for id in versions if id not in changed]
