"""Add who and why to reports, and the running monitors. Monitors of format 1 can go on running."""

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import JsonObject, LongText, Name, Token, UtcTime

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
    ):
        if column.name not in {each["name"] for each in inspector.get_columns(PREFIX + table)}:
            op.add_column(PREFIX + table, column)
    for table, key, names in (("reports", "endpoint", "endpoint changed_at id"),):
        name = f"{PREFIX}{table}_{key}"
        if name not in {each["name"] for each in inspector.get_indexes(PREFIX + table)}:
            op.create_index(name, PREFIX + table, names.split())

    sa.Table(
        PREFIX + "processes",
        sa.MetaData(),
        sa.Column("id", Token(), primary_key=True),
        sa.Column("host", Name(), nullable=False),
        sa.Column("seen_at", UtcTime, nullable=False),
        sa.Column("running", sa.Boolean, nullable=False),
        sa.Column("problems", JsonObject, nullable=False),
        sa.Column("waiting_reports", sa.BigInteger, nullable=False),
        mysql_engine="InnoDB",
    ).create(connection, checkfirst=True)
