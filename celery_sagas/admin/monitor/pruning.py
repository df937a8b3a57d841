"""Forget what ended long ago. Pending timeouts, their history and parked messages stay."""

from datetime import datetime

import sqlalchemy as sa

from celery_sagas.admin.monitor.tables import operations, reports, timeouts

# Small enough that ingestion, which waits for the same lock, does not notice.
_BATCH = 500


def prune(connection: sa.Connection, before: datetime) -> bool:
    """Delete one batch from each table, and say whether there may be more."""
    ended = timeouts.c.status.in_(("triggered", "cancelled", "ended"))
    its_timeout = sa.exists().where(timeouts.c.id == reports.c.timeout_id)
    # A completion keeps late reports from reviving its saga's timeouts.
    its_saga = sa.exists().where(timeouts.c.saga_id == reports.c.saga_id)
    unneeded = ~its_timeout & ((reports.c.kind != "completed") | ~its_saga)
    still_shown = sa.exists().where(timeouts.c.id == operations.c.timeout_id)
    deleted = [
        _delete(connection, timeouts, ended & (timeouts.c.received_at < before)),
        _delete(connection, reports, (reports.c.received_at < before) & unneeded),
        _delete(connection, operations, (operations.c.requested_at < before) & ~still_shown),
    ]
    return _BATCH in deleted


def _delete(connection: sa.Connection, table: sa.Table, old: sa.ColumnElement[bool]) -> int:
    ids = connection.scalars(sa.select(table.c.id).where(old).limit(_BATCH)).all()
    connection.execute(table.delete().where(table.c.id.in_(ids)))
    return len(ids)
