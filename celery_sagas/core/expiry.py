"""Dropping a message whose ``expires`` has passed before any code was given it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from celery_sagas.api.history import Change
from celery_sagas.core import journal, recovery
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Record
from celery_sagas.core.rows import Address, Cause, MailRow, MessageRow


def has_expired(row: MessageRow | MailRow, now: datetime) -> bool:
    return row.meta.expires is not None and row.meta.expires <= now


def record(draft: Draft, row: MessageRow, addresses: Sequence[Address]) -> None:
    """Tell the journal, the history and the log that the message is not handled."""
    cause: dict[str, Any] = {"type": row.type, "message_id": row.message_id}
    sagas = recovery.primary(draft, addresses)
    for address in sagas:
        journal.note(draft, address, "expired", Cause(**cause), body=row.body)
    changes = [draft.change("expired", address, **cause) for address in sagas]
    for change in changes or [Change("expired", draft.now, "", None, None, **cause)]:
        draft.add(Record(change))
    text, fields = "%s %s has expired, and is not handled.", recovery.log_fields(row, addresses)
    recovery.logger.info(text, row.type, row.message_id, extra=fields)
