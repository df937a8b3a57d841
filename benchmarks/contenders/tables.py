"""The application's own tables, which handlers write to in some workloads."""

import sqlalchemy as sa

from benchmarks.trial import current

COUNTERS = 1000

engine = sa.create_engine(current().database_url)
metadata = sa.MetaData()
ledger = sa.Table(
    "ledger",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("number", sa.String(40), nullable=False),
)
counters = sa.Table(
    "counters",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("total", sa.Integer, nullable=False),
)


def create() -> None:
    with engine.begin() as connection:
        metadata.drop_all(connection)
        metadata.create_all(connection)
        connection.execute(counters.insert(), [{"id": n, "total": 0} for n in range(COUNTERS)])


def count(source: str) -> int:
    with engine.connect() as connection:
        return connection.scalar(sa.text(f"SELECT count(*) FROM {source}"))


def written() -> int:
    query = "SELECT (SELECT count(*) FROM ledger) + sum(total) FROM counters"
    with engine.connect() as connection:
        return int(connection.scalar(sa.text(query)))
