"""Keeping PostgreSQL's planner informed of a backlog.

A queue's table is nearly empty when autovacuum analyses it. Planned on those figures, each claim
reads and sorts a whole backlog, and autovacuum may not come again for a minute. MySQL is held
to its indexes by hints, and SQLite plans without statistics.
"""

import sqlalchemy as sa

from celery_sagas.store.bounds import bounded
from celery_sagas.store.database import Database
from celery_sagas.store.tables import metadata

# Below 5,000 rows, a poor plan costs less than the analysis.
_OUTGROWN = sa.text(
    "SELECT relname FROM pg_class"
    " WHERE oid IN (SELECT to_regclass(name) FROM unnest(CAST(:tables AS text[])) name)"
    " AND pg_stat_get_live_tuples(oid) > greatest(5000, 10 * reltuples)"
    " AND pg_has_role(relowner, 'USAGE')"
)


def refresh(database: Database, idle: float) -> None:
    """Analyse those of our tables that have grown tenfold, if this role owns them."""
    if database.backend != "postgresql":
        return
    with database.brief() as connection:
        tables = connection.scalars(_OUTGROWN, {"tables": list(metadata.tables)}).all()
    if tables:
        with database.begin() as connection, bounded(connection, 1, idle):
            # A tenth of the usual sample shows a backlog as well, and holds the caller up less.
            connection.exec_driver_sql("SET LOCAL default_statistics_target = 10")
            connection.exec_driver_sql(f"ANALYZE (SKIP_LOCKED) {', '.join(tables)}")
