"""What the groups of operations share."""

from datetime import datetime

from celery_sagas.admin.operations import fates
from celery_sagas.admin.operations.names import Names
from celery_sagas.admin.operations.passwords import masked, masked_body
from celery_sagas.admin.operations.results import Event, StoredMessage
from celery_sagas.api import times
from celery_sagas.api.history import Change
from celery_sagas.api.timeouts import Timeout
from celery_sagas.core import rows
from celery_sagas.core.draft import Draft
from celery_sagas.features.timeouts import view
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

# How many of its matches a preview shows.
SAMPLE = 5

# The transaction in which a batch of a bulk change is made.
Writing = tuple[Draft, Store]


class Group:
    def __init__(self, runtime: Runtime, actor: str | None, submission: str | None = None) -> None:
        self._runtime = runtime
        self._actor = actor
        self._submission = submission
        self._names = Names(runtime.registry)

    def _timeout(self, row: rows.TimeoutRow, now: datetime) -> Timeout:
        return view(row, now, self._runtime.registry.saga(row.saga_type))

    def _stored_message(self, row: rows.StoredMessage, now: datetime) -> StoredMessage:
        if row.available_at is None:
            status = "failed"
        else:
            status = "ready" if row.available_at <= now else "held" if row.held else "delayed"
        early = row.saga_type if row.kind == "share" else None
        return StoredMessage(
            id=row.message_id,
            type=row.type,
            status=status,
            stored_at=row.ordered_at,
            failed_at=row.failed_at,
            attempts=row.attempts,
            error=row.error and masked(row.error),
            headers=row.headers,
            body=masked_body(row.type, row.body),
            saga_type=row.saga_type,
            key=row.key,
            entry=row.seq,
            until=row.available_at if status in ("held", "delayed") else None,
            awaits=fates.starters(self._runtime.registry, early) if early else [],
        )


def bound(moment: datetime | None, what: str) -> datetime | None:
    return moment and times.instant(moment, what)


def event_of(change: Change) -> Event:
    return Event(
        at=change.at,
        kind=change.event,
        saga_type=change.saga_type,
        saga_id=change.saga_id,
        key=change.key,
        type=change.type,
        message_id=change.message_id,
        timeout_id=change.timeout_id,
        version=change.version,
        due_at=change.due_at,
        payload=change.payload,
        actor=change.actor,
        reason=change.reason,
        operation_id=change.operation_id,
        rejection=change.rejection,
    )
