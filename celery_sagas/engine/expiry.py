"""Dropping a message whose ``expires`` has passed before any code was given it."""

from collections.abc import Sequence
from datetime import datetime

from celery_sagas.api.events import Event
from celery_sagas.engine import asks, journal, recovery
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Log
from celery_sagas.engine.rows import Address, Cause, MailRow, MessageRow


def has_expired(row: MessageRow | MailRow, now: datetime) -> bool:
    return row.meta.expires is not None and row.meta.expires <= now


def record(draft: Draft, row: MessageRow, addresses: Sequence[Address]) -> None:
    """Tell the journal and the log that the message is not handled."""
    asks.fail(draft, row.meta.ask, "expired before it was handled.")
    sagas = recovery.primary(draft, addresses)
    for address in sagas:
        journal.note(draft, address, "expired", Cause(row.type, row.message_id), body=row.body)
    if not sagas:
        entry = Event("expired", draft.now, "", None, None, row.type, row.message_id)
        draft.add(Log(entry, in_journal=False))
    text, fields = "%s %s has expired, and is not handled.", recovery.log_fields(row, addresses)
    recovery.logger.info(text, row.type, row.message_id, extra=fields)
