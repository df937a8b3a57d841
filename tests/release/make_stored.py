"""Write stored/<revision>.json: this version's rows, with something unfinished of each feature.

The format 1 file, which has queued messages too, was written by this module at that release.
"""

import json
import tempfile
from pathlib import Path

import sqlalchemy as sa

from celery_sagas.store.schema import REVISION
from celery_sagas.store.tables import metadata
from tests.release import restoring, stored_handles
from tests.support.driven import migrated_database


def plain(value):
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    return {"time": value.isoformat()}


def rows_of(connection, name):
    """As they are stored, and not as this version's classes."""
    found = connection.execute(sa.select(restoring.table_for(connection, name)))
    return [dict(row) for row in found.mappings()]


def main(folder):
    with migrated_database("sqlite", Path(folder)) as url, stored_handles.harness(url) as harness:
        stored_handles.begin(harness)
        with harness.engine.connect() as connection:
            rows = {name: rows_of(connection, name) for name in metadata.tables}
        stored = {"now": harness.now, "rows": {name: each for name, each in rows.items() if each}}
    target = Path(__file__).parent / "stored" / f"{REVISION}.json"
    target.write_text(json.dumps(stored, default=plain) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
