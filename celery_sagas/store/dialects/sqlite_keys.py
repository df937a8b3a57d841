"""Finding a broken deferred foreign key on SQLite before the commit does.

``PRAGMA foreign_key_check`` reads the whole database, which is too slow for every step. SQLite also
counts the keys that a transaction has broken, but Python cannot read that count. It shows in one
way: a new row might mend a key, so SQLite searches for the row's children, unless the count is 0.
A temporary table, whose key is computed by a function of ours, tells whether it searched.
"""

import sqlite3
import threading

_PROBE = "celery_sagas_probe"
_CREATE = (
    f"CREATE TEMP TABLE IF NOT EXISTS {_PROBE} (id INTEGER PRIMARY KEY, parent AS ({_PROBE}(id))"
    f" REFERENCES {_PROBE} DEFERRABLE INITIALLY DEFERRED) WITHOUT ROWID"
)
_IS_DEFINED = f"SELECT 1 FROM pragma_function_list WHERE name = '{_PROBE}'"
_BROKEN = """SELECT DISTINCT "table" || ' to ' || parent FROM pragma_foreign_key_check"""

_last_read = threading.local()


def broken_keys(driver: sqlite3.Connection) -> list[str]:
    """Name the keys, as "child to parent", if the transaction has broken any."""
    if not (driver.execute("PRAGMA foreign_keys").fetchone()[0] and _counts_any(driver)):
        return []
    return [row[0] for row in driver.execute(_BROKEN)]


def _counts_any(driver: sqlite3.Connection) -> bool:
    # A function cannot be defined again while one of the handler's cursors is open.
    if not driver.execute(_IS_DEFINED).fetchall():
        driver.create_function(_PROBE, 1, _note_read, deterministic=True)
    driver.execute(_CREATE)
    for row in (1, 2):
        driver.execute(f"INSERT INTO {_PROBE} VALUES ({row})")
    searched: bool = _last_read.row == 1
    driver.execute(f"DELETE FROM {_PROBE}")
    return searched


def _note_read(row: int) -> None:
    _last_read.row = row
