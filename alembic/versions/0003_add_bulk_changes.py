"""Add stored bulk changes. No worker reads them, except to prune."""

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import JsonObject, LongText, Name, Serial, Token, UtcTime

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    metadata = sa.MetaData()
    changes = sa.Table(
        "celery_sagas_bulk",
        metadata,
        sa.Column("endpoint", Token(100), nullable=False),
        sa.Column("id", Token(), nullable=False),
        sa.Column("kind", Token(16), nullable=False),
        sa.Column("action", Token(16), nullable=False),
        sa.Column("details", JsonObject, nullable=False),
        sa.Column("filters", JsonObject, nullable=False),
        sa.Column("status", Token(16), nullable=False),
        sa.Column("total", sa.Integer, nullable=False),
        sa.Column("changed", sa.Integer, nullable=False),
        sa.Column("skipped", sa.Integer, nullable=False),
        sa.Column("actor", Name()),
        sa.Column("reason", LongText),
        sa.Column("stopped_by", Name()),
        sa.Column("started_at", UtcTime, nullable=False),
        sa.Column("updated_at", UtcTime, nullable=False),
        sa.Column("ages_from", UtcTime, nullable=False),
        sa.PrimaryKeyConstraint("endpoint", "id"),
        sa.Index("celery_sagas_bulk_age", "endpoint", "ages_from"),
        mysql_engine="InnoDB",
    )
    batches = sa.Table(
        "celery_sagas_bulk_batches",
        metadata,
        sa.Column("endpoint", Token(100), nullable=False),
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("bulk_id", Token(), nullable=False),
        sa.Column("targets", LongText, nullable=False),
        sa.Column("ages_from", UtcTime, nullable=False),
        sa.Index("celery_sagas_bulk_batches_next", "bulk_id", "seq"),
        sa.Index("celery_sagas_bulk_batches_age", "endpoint", "ages_from"),
        mysql_engine="InnoDB",
        sqlite_autoincrement=True,
    )
    # MySQL commits each statement, so a run that was interrupted has left some of this behind.
    for table in (changes, batches):
        table.create(op.get_bind(), checkfirst=True)
        for index in table.indexes:
            index.create(op.get_bind(), checkfirst=True)
