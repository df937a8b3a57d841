"""Operators' changes: stored in the outbox, sent to the endpoint, and answered by a report."""

import uuid
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.monitor import payloads
from celery_sagas.admin.monitor.reports import normal_id, storable
from celery_sagas.admin.monitor.results import UNANSWERED_AFTER, Operation
from celery_sagas.admin.monitor.store import MonitorStore, Row
from celery_sagas.admin.monitor.tables import operations, reports, timeouts
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound
from celery_sagas.api.times import instant
from celery_sagas.operations.paging import Page


def with_payload(query: sa.Select[Any]) -> sa.Select[Any]:
    scheduled = reports.c.id == timeouts.c.schedule_report
    return query.add_columns(reports.c.payload, reports.c.content_type).outerjoin(
        reports, scheduled
    )


WITH_PAYLOAD = with_payload(sa.select(timeouts))


def with_status(status: str, now: datetime) -> sa.ColumnElement[bool]:
    if status in ("applied", "rejected"):
        return operations.c.outcome == status
    recent = operations.c.requested_at > now - UNANSWERED_AFTER
    return operations.c.outcome.is_(None) & (recent if status == "requested" else ~recent)


def under_way(moment: datetime) -> sa.ColumnElement[bool]:
    """Whether a timeout had an operation that awaited its answer then, or has had one since."""
    open_ones = sa.select(sa.func.count()).where(
        operations.c.timeout_id == timeouts.c.id,
        operations.c.requested_at > moment - UNANSWERED_AFTER,
        operations.c.outcome.is_(None) | (operations.c.answered_at > moment),
    )
    return open_ones.scalar_subquery() > 0


def new_operation(
    timeout: sa.RowMapping, action: str, actor: str, reason: str | None, now: datetime
) -> Row:
    copied = ("endpoint", "address", "saga_type", "saga_id", "key")
    return {
        **dict.fromkeys(operations.c.keys()),
        **{name: timeout[name] for name in copied},
        "id": str(uuid.uuid4()),
        "timeout_id": timeout["id"],
        "action": action,
        "expected_version": timeout["version"],
        "actor": actor,
        "reason": reason,
        "requested_at": now,
        "send_after": now,
    }


class TimeoutChanges:
    """`submission` becomes the operation's id, so that a form sent twice makes one change."""

    def __init__(
        self,
        store: MonitorStore,
        actor: str,
        wake_sender: Callable[[], None],
        submission: str | None = None,
    ) -> None:
        self.store, self.now = store, store.now()
        self._actor, self._wake_sender, self._submission = actor, wake_sender, submission
        self.allows_new_fields = True

    def reschedule(
        self,
        id: str,
        *,
        at: datetime | None = None,
        by: timedelta | None = None,
        message: str | None = None,
        **change: Any,
    ) -> Operation:
        def details(timeout: sa.RowMapping) -> Row:
            return {"due_at": _due(at or timeout["due_at"], by), **self._payload(timeout, message)}

        return self._request(id, "reschedule", details, **change)

    def trigger(self, id: str, *, message: str | None = None, **change: Any) -> Operation:
        def details(timeout: sa.RowMapping) -> Row:
            return {"due_at": self.now, **self._payload(timeout, message)}

        return self._request(id, "trigger", details, **change)

    def cancel(self, id: str, **change: Any) -> Operation:
        return self._request(id, "cancel", lambda timeout: {}, **change)

    def answers(self, bulk_id: str) -> dict[str, int]:
        """How many of a bulk change's operations have each status."""
        counts = (
            sa.func.count(sa.case((with_status(status, self.now), 1))).label(status)
            for status in ("applied", "rejected", "requested", "unanswered")
        )
        [row] = self.store.rows(sa.select(*counts).where(operations.c.bulk_id == bulk_id))
        return row

    def operation(self, id: str) -> Operation:
        id = normal_id(storable(id))
        for row in self.store.rows(sa.select(operations).where(operations.c.id == id)):
            return self._operation(row)
        raise NotFound(f'There is no operation with the id "{id[:100]}".')

    def operations(
        self,
        *,
        status: str | None = None,
        timeout_id: str | None = None,
        bulk_id: str | None = None,
        limit: int = 50,
        after: str | None = None,
    ) -> Page[Operation]:
        query, time = sa.select(operations), operations.c.requested_at
        if status:
            query = query.where(with_status(status, self.now))
        if timeout_id:
            query = query.where(operations.c.timeout_id == normal_id(timeout_id))
        if bulk_id:
            query = query.where(operations.c.bulk_id == normal_id(storable(bulk_id)))
        return self.store.page(query, time, self._operation, limit=limit, after=after)

    def _request(
        self,
        id: str,
        action: str,
        details: Callable[[sa.RowMapping], Row],
        expected_version: int | None = None,
        reason: str | None = None,
    ) -> Operation:
        with self.store.writing() as connection:
            made = sa.select(operations).where(operations.c.id == self._submission)
            if self._submission and (first := connection.execute(made).mappings().first()):
                return self._operation(dict(first))
            timeout = self._changeable(connection, normal_id(id), expected_version)
            row = new_operation(timeout, action, self._actor, reason, self.now) | details(timeout)
            row["id"] = self._submission or row["id"]
            connection.execute(operations.insert().values(row))
        self._wake_sender()
        return self._operation(row)

    def _changeable(self, connection: sa.Connection, id: str, version: int | None) -> sa.RowMapping:
        timeout = connection.execute(WITH_PAYLOAD.where(timeouts.c.id == id)).mappings().first()
        if timeout is None:
            raise NotFound(f'No report has told of a timeout with the id "{id[:100]}".')
        if timeout["status"] != "pending":
            raise ChangeRejected("TimeoutNotFound", f"The timeout is {timeout['status']}.")
        if version not in (None, timeout["version"]):
            detail = f"The timeout is at version {timeout['version']}, not {version}."
            raise ChangeRejected("VersionMismatch", detail)
        open_one = (operations.c.timeout_id == id, with_status("requested", self.now))
        if other := connection.execute(sa.select(operations).where(*open_one)).first():
            detail = f"A request by {other.actor} to {other.action} it still awaits an answer."
            raise ChangeRejected("ChangeUnderWay", detail)
        return timeout

    def _payload(self, timeout: sa.RowMapping, text: str | None) -> Row:
        if text is None:
            return {}
        content_type = timeout["content_type"] or "application/json"
        like = None if self.allows_new_fields else timeout["payload"]
        return {"payload": payloads.checked(text, content_type, like), "content_type": content_type}

    def _operation(self, row: dict[str, Any]) -> Operation:
        recent = row["requested_at"] > self.now - UNANSWERED_AFTER
        return Operation(**row, status=row["outcome"] or ("requested" if recent else "unanswered"))


def _due(due_at: datetime, by: timedelta | None) -> datetime:
    try:
        return instant(due_at + (by or timedelta()))
    except (OverflowError, InvalidArgument):
        raise InvalidArgument("The due time must be within the years 1000 to 9000.") from None
