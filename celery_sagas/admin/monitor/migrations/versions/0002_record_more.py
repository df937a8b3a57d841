"""Add who and why, bulk changes and the running monitors. Older monitors can go on running."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import JsonObject, LongText, Name, Serial, Token, UtcTime

revision = "0002"
down_revision = "0001"

PREFIX = "sagas_monitor_"


def upgrade() -> None:
    connection = op.get_bind()
    # A running monitor locks this row and then the tables. The other order could deadlock.
    version = sa.table(PREFIX + "version", sa.column("version_num"))
    connection.execute(sa.select(version).with_for_update())

    # MySQL commits each statement, so a run that was interrupted has left some of this behind.
    inspector = sa.inspect(connection)
    for table, column in (
        ("reports", sa.Column("actor", Name())),
        ("reports", sa.Column("why", LongText)),
        ("reports", sa.Column("ending", Token(16))),
        ("operations", sa.Column("answered_at", UtcTime)),
        ("operations", sa.Column("bulk_id", Token())),
        ("operations", sa.Column("bulk_change", Token())),
    ):
        if column.name not in {each["name"] for each in inspector.get_columns(PREFIX + table)}:
            op.add_column(PREFIX + table, column)

    metadata = sa.MetaData()
    for name, items in _new_tables().items():
        sa.Table(PREFIX + name, metadata, *items, mysql_engine="InnoDB")
    metadata.create_all(connection)

    for table, key, names in (
        ("reports", "endpoint", "endpoint changed_at id"),
        ("operations", "bulk", "bulk_id requested_at id"),
        ("bulk", "age", "endpoint ages_from"),
        ("bulk_batches", "next", "bulk_id seq"),
    ):
        name = f"{PREFIX}{table}_{key}"
        if name not in {each["name"] for each in inspector.get_indexes(PREFIX + table)}:
            op.create_index(name, PREFIX + table, names.split())


def _new_tables() -> dict[str, list[sa.Column[Any]]]:
    return {
        "processes": [
            sa.Column("id", Token(), primary_key=True),
            sa.Column("host", Name(), nullable=False),
            sa.Column("seen_at", UtcTime, nullable=False),
            sa.Column("running", sa.Boolean, nullable=False),
            sa.Column("problems", JsonObject, nullable=False),
            sa.Column("waiting_reports", sa.BigInteger, nullable=False),
        ],
        "bulk": [
            sa.Column("endpoint", Token(100), primary_key=True),
            sa.Column("id", Token(), primary_key=True),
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
        ],
        "bulk_batches": [
            sa.Column("endpoint", Token(100), nullable=False),
            sa.Column("seq", Serial, primary_key=True),
            sa.Column("bulk_id", Token(), nullable=False),
            sa.Column("targets", LongText, nullable=False),
            sa.Column("ages_from", UtcTime, nullable=False),
        ],
    }
