"""Forget what ended long ago. Pending timeouts, their history and parked messages stay."""

from datetime import datetime

import sqlalchemy as sa

from celery_sagas.admin.monitor import tables
from celery_sagas.admin.monitor.store import sql_on
from celery_sagas.admin.monitor.tables import operations, reports, timeouts
from celery_sagas.store.sql import MOMENT, MOST, Sweep

# Small enough that ingestion, which waits for the same lock, does not notice.
_BATCH = 500


def _older(age: sa.Column[datetime], *conditions: sa.ColumnElement[bool]) -> Sweep:
    *_, id = age.table.primary_key
    return Sweep(age.table.delete(), sa.select(id).where(age < MOMENT, *conditions).limit(MOST))


_SWEEPS = [
    _older(
        timeouts.c.received_at, timeouts.c.status.in_(("triggered", "cancelled", "ended", "gone"))
    ),
    _older(
        reports.c.received_at,
        ~sa.exists().where(timeouts.c.id == reports.c.timeout_id),
        # A completion keeps late reports from reviving its saga's timeouts.
        (reports.c.kind != "completed")
        | ~sa.exists().where(timeouts.c.saga_id == reports.c.saga_id),
    ),
    _older(
        operations.c.requested_at,
        ~sa.exists().where(timeouts.c.id == operations.c.timeout_id),
        # A bulk change's page counts its operations.
        ~sa.exists().where(tables.bulk.c.id == operations.c.bulk_id),
    ),
    _older(tables.processes.c.seen_at),
    _older(tables.bulk.c.ages_from),
    _older(tables.bulk_batches.c.ages_from),
]


def prune(connection: sa.Connection, before: datetime) -> bool:
    """Delete one batch from each table, and say whether there may be more."""
    sql = sql_on(connection)
    return _BATCH in [len(list(sql.sweep(each, moment=before, most=_BATCH))) for each in _SWEEPS]
