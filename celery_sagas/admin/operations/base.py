"""What the groups of operations share."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from celery_sagas.admin.operations import fates
from celery_sagas.admin.operations.results import StoredMessage
from celery_sagas.api import times
from celery_sagas.core import rows
from celery_sagas.core.draft import Draft
from celery_sagas.features import callers
from celery_sagas.operations.base import AlreadyMade
from celery_sagas.operations.names import Names, type_and_lookup
from celery_sagas.operations.passwords import masked, masked_body, masked_headers
from celery_sagas.runtime import Runtime
from celery_sagas.store.search.census import Census
from celery_sagas.store.store import Store

_T = TypeVar("_T")


class Once:
    """Makes a change in a transaction that also records which form asked for it."""

    def __init__(self, runtime: Runtime, submission: str | None) -> None:
        self._runtime = runtime
        self._receipt = submission and f"console-{submission}"

    def _transact(self, session: Any, work: Callable[[Draft, Store], _T]) -> _T:
        def once(draft: Draft, store: Store) -> _T:
            if self._receipt and not store.messages.unseen({self._receipt: draft.now}):
                raise AlreadyMade
            return work(draft, store)

        return callers.in_draft(self._runtime, session, once)

    def check_not_made(self) -> None:
        """Ask this first: the first request of a double click may have removed its subject."""
        if self._receipt:
            with self._runtime.connect() as store:
                if Census(store.sql).count_seen([self._receipt]):
                    raise AlreadyMade


class Group(Once):
    def __init__(self, runtime: Runtime, actor: str | None, submission: str | None = None) -> None:
        super().__init__(runtime, submission)
        self._actor = actor
        self._submission = submission
        self._names = Names(runtime.registry)

    def _stored_message(self, row: rows.StoredMessage, now: datetime) -> StoredMessage:
        if row.available_at is None:
            status = "failed"
        else:
            status = "ready" if row.available_at <= now else "held" if row.held else "delayed"
        if status == "held" and row.available_at == times.NEVER:
            status = "kept"
        owner = next(iter(row.sagas), None)
        saga_type, lookup = type_and_lookup(owner.saga_type) if owner else (row.saga_type, None)
        is_early = row.kind == "share" and (row.held or "sagas_early_wait" in (row.error or ""))
        early = saga_type if is_early and not (lookup or row.meta.set_aside_for) else None
        return StoredMessage(
            id=row.message_id,
            type=row.type,
            status=status,
            stored_at=row.ordered_at,
            failed_at=row.failed_at,
            attempts=row.attempts,
            error=row.error and masked(row.error),
            headers=masked_headers(row.headers),
            body=masked_body(row.type, row.body),
            saga_type=saga_type,
            key=owner.key if owner else row.key,
            entry=row.seq,
            until=row.available_at if status in ("held", "delayed") else None,
            awaits=fates.starters(self._runtime.registry, early) if early else [],
            sagas=[] if lookup else [each._asdict() for each in row.sagas],
            lookup=lookup,
            call_id=row.call_id,
            timeout_id=row.meta.timeout_id if row.kind == "timeout" else None,
        )


def bound(moment: datetime | None, what: str) -> datetime | None:
    return moment and times.instant(moment, what)
