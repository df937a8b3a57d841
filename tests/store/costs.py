"""What some work costs, by the database's own counters, which see raw cursors too."""

import sqlalchemy as sa

from celery_sagas.store.tables import metadata

ROWS = (
    "SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)"
    " + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)"
)
BLOCKS = (
    "SELECT sum(heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read)"
    " FROM pg_statio_user_tables"
)


def on_each_table(runtime, *commands):
    with runtime.database.connect() as connection:
        for command in commands:
            for table in metadata.tables:
                connection.exec_driver_sql(command.format(table))


def cost_of(runtime, work, query=ROWS):
    """Rows read; on PostgreSQL, whatever `query` counts; on SQLite, steps of its machine."""
    engine = runtime.database.engine
    if engine.name == "sqlite":
        return _steps(engine, work)
    count = _reads if engine.name == "mysql" else lambda engine: _statistic(engine, query)
    runtime.database.return_kept()
    before = count(engine)
    work()
    runtime.database.return_kept()
    return count(engine) - before


def _statistic(engine, query):
    with _only_connection(engine) as connection:
        connection.exec_driver_sql("SELECT pg_stat_force_next_flush()")
        connection.commit()
        return int(connection.scalar(sa.text(query)))


def _reads(engine):
    with _only_connection(engine) as connection:
        found = connection.execute(sa.text("SHOW SESSION STATUS LIKE 'Handler%'"))
        counted = ("Handler_read", "Handler_icp_attempts")
        return sum(int(value) for name, value in found if name.startswith(counted))


def _steps(engine, work):
    steps = []
    with _only_connection(engine) as connection:
        driver = connection.connection.dbapi_connection
    driver.set_progress_handler(lambda: steps.append(None), 1)
    work()
    driver.set_progress_handler(None, 1)
    return len(steps)


def _only_connection(engine):
    connections = engine.pool.checkedin() + engine.pool.checkedout()
    assert connections <= 1, "A second connection's work would not be counted."
    return engine.connect()
