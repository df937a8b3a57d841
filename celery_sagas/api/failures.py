"""Entries of the failed list."""

from dataclasses import dataclass
from datetime import datetime

from celery_sagas.core.rows import Kind, StoredMessage


@dataclass(frozen=True)
class FailedMessage:
    """A message that is kept, unchanged, until it is retried or discarded."""

    # The message's own id.
    id: str
    type: str
    kind: Kind
    # The cause, with its traceback if it had one.
    error: str
    attempts: int
    headers: dict[str, str]
    body: bytes
    failed_at: datetime
    # Set when the message was for one particular saga.
    saga_type: str | None
    key: str | None
    # Tells entries apart, and orders them.
    seq: int


def failed_message(row: StoredMessage) -> FailedMessage:
    assert row.failed_at is not None
    return FailedMessage(
        row.message_id,
        row.type,
        row.kind,
        row.error or "",
        row.attempts,
        row.headers,
        row.body,
        row.failed_at,
        row.saga_type,
        row.key,
        row.seq,
    )
