"""Putting in the failed list something that is not a claimed message."""

from celery_sagas.api.ids import new_id
from celery_sagas.core import recovery
from celery_sagas.core.draft import Draft
from celery_sagas.core.rows import MessageRow, but


def park_new(
    draft: Draft, row: MessageRow, error: str, attempts: int = 1, cause: Exception | None = None
) -> None:
    stored = draft.reader.add_claimed(row, new_id(), draft.now)
    recovery.park(draft, but(stored, attempts=attempts), error, cause)
