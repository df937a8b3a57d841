"""Add what fair claims and the watchdog need. Workers of format 1 can go on running."""

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import LongText, Name, Token, UtcTime

revision = "0002"
down_revision = "0001"

_MESSAGES = "celery_sagas_messages"


def upgrade() -> None:
    # MySQL commits each statement, so a run that was interrupted has left some of this behind.
    inspector = sa.inspect(op.get_bind())
    present = {each["name"] for each in inspector.get_columns(_MESSAGES)}
    for column in (
        sa.Column("lane", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("key_hash", sa.BigInteger),
        sa.Column("conflicts", sa.Integer, nullable=False, server_default="0"),
    ):
        if column.name not in present:
            op.add_column(_MESSAGES, column)

    indexes = {each["name"] for each in inspector.get_indexes(_MESSAGES)}
    hashed = sa.column("key_hash").is_not(None)
    for name, columns, where in (
        (f"{_MESSAGES}_lane", ["endpoint", "lane", "available_at", "seq"], None),
        (f"{_MESSAGES}_key_hash", ["key_hash", "ordered_at", "seq"], hashed),
    ):
        if name not in indexes:
            op.create_index(name, _MESSAGES, columns, postgresql_where=where, sqlite_where=where)

    sa.Table(
        "celery_sagas_slow",
        sa.MetaData(),
        sa.Column("endpoint", Token(100), nullable=False),
        sa.Column("message_seq", sa.BigInteger, primary_key=True),
        sa.Column("token", Token(), primary_key=True),
        sa.Column("message_id", Name(), nullable=False),
        sa.Column("type", Name(), nullable=False),
        sa.Column("worker", Name(), nullable=False),
        sa.Column("stack", LongText, nullable=False),
        sa.Column("since", UtcTime, nullable=False),
        sa.Column("alive_until", UtcTime, nullable=False),
        mysql_engine="InnoDB",
    ).create(op.get_bind(), checkfirst=True)
