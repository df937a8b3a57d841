"""Fills PostgreSQL's tables by copying one real saga's rows, which is far quicker than a worker."""

import sqlalchemy as sa

from benchmarks.contenders import tables

_KEY = "(t.key::bigint + n)::text"
# A copy's id is a version 8 UUID that ends in the copy's number, so it can equal no other.
ID = "overlay(overlay(t.{0} placing '8' from 15) placing lpad(to_hex(n), 8, '0') from 29)"


def with_key(column: str, key: str = "t.key") -> str:
    """SQL for a column's bytes, with the copy's key in the place of the original's."""
    new = _KEY.replace("t.key", key)
    return f"convert_to(replace(convert_from(t.{column}, 'UTF8'), {key}, {new}), 'UTF8')"


_CHANGED = dict.fromkeys(("id", "saga_id", "timeout_id", "trigger_id"), ID) | {
    "key": _KEY,
    "saga_key": _KEY.replace("t.key", "t.saga_key"),
    "due_at": "t.due_at + n * interval '1 second'",
    "state": with_key("state"),
    "outcome": with_key("outcome"),
}


def make(key: str, count: int, *names: str, source: str = "", **changed: str) -> None:
    """Give the `count` numbers that follow `key` its rows, in the tables of those names.

    `changed` has SQL for more columns, over the original `t` and a `source` with a column `n`.
    """
    source, changed = source or f"generate_series(1, {count}) n", _CHANGED | changed
    with tables.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        # The indexes are built as a worker builds them, row by row, and so are no tidier.
        for table in (f"celery_sagas_{name}" for name in names):
            columns = [c["name"] for c in sa.inspect(connection).get_columns(table)]
            columns = [column for column in columns if column != "seq"]
            values = ", ".join(changed.get(column, "t.{0}").format(column) for column in columns)
            named = "saga_key" if "saga_key" in columns else "key"
            connection.exec_driver_sql(
                f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values}"
                f" FROM {table} t, {source} WHERE t.{named} = '{key}'"
            )
            connection.exec_driver_sql(f"VACUUM ANALYZE {table}")
        connection.exec_driver_sql("CHECKPOINT")


def some_keys(saga_type: str, count: int, status: str = "live") -> list[str]:
    """Sagas from all over the table."""
    query = sa.text(
        "SELECT key FROM celery_sagas_sagas WHERE saga_type = :type AND status = :status"
        " ORDER BY random() LIMIT :count"
    )
    with tables.engine.connect() as connection:
        return list(
            connection.scalars(query, {"type": saga_type, "count": count, "status": status})
        )
