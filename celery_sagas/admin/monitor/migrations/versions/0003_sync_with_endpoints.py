"""Add timeouts' names, rules and pauses, and the progress of each endpoint's sync."""

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import JsonObject, Name, Token, UtcTime

revision = "0003"
down_revision = "0002"

PREFIX = "sagas_monitor_"


def upgrade() -> None:
    connection = op.get_bind()
    # A running monitor locks this row and then the tables. The other order could deadlock.
    version = sa.table(PREFIX + "version", sa.column("version_num"))
    connection.execute(sa.select(version).with_for_update())

    # MySQL commits each statement, so a run that was interrupted has left some of this behind.
    inspector = sa.inspect(connection)
    texts = ("trigger_id", "name", "cron", "zone")
    paused = sa.Column("paused", sa.Boolean, nullable=False, server_default=sa.false())
    for table, more in (("reports", []), ("timeouts", [paused])):
        present = {each["name"] for each in inspector.get_columns(PREFIX + table)}
        for column in (*(sa.Column(name, Name()) for name in texts), *more):
            if column.name not in present:
                op.add_column(PREFIX + table, column)

    times = "asked_at started_at checked_at answered_at heard_at"
    sa.Table(
        PREFIX + "endpoints",
        sa.MetaData(),
        sa.Column("name", Name(), primary_key=True),
        sa.Column("address", Name(), nullable=False),
        sa.Column("position", Name()),
        sa.Column("request_id", Token()),
        sa.Column("ask_at", UtcTime, nullable=False),
        *(sa.Column(name, UtcTime) for name in times.split()),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("wanted", "hurried", "unread")),
        sa.Column("erasures", JsonObject, nullable=False),
        mysql_engine="InnoDB",
    ).create(connection, checkfirst=True)

    for table, key, names in (
        ("reports", "ending", "ending key"),
        ("timeouts", "sync", "endpoint status id"),
    ):
        name = f"{PREFIX}{table}_{key}"
        if name not in {each["name"] for each in inspector.get_indexes(PREFIX + table)}:
            op.create_index(name, PREFIX + table, names.split())
