"""Putting the rows that a release stored into tables of that release's format."""

import json
import runpy
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from celery_sagas.store.columns import JsonObject, UtcTime
from celery_sagas.store.tables import VERSION_TABLE

HERE = Path(__file__).parent
FIRST_MIGRATION = HERE.parents[1] / "alembic" / "versions" / "0001_create_tables.py"


def read(revision, endpoint="stored_endpoint"):
    text = (HERE / "stored" / f"{revision}.json").read_text(encoding="utf-8")
    return json.loads(text.replace("stored_endpoint", endpoint), object_hook=revived)


def revived(value):
    if set(value) == {"bytes"}:
        return value["bytes"].encode("latin-1")
    return datetime.fromisoformat(value["time"]) if set(value) == {"time"} else value


def restore_format_1(url, rows):
    tables = runpy.run_path(str(FIRST_MIGRATION))["metadata"]
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        tables.create_all(connection)
        connection.exec_driver_sql(f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32))")
        connection.exec_driver_sql(f"INSERT INTO {VERSION_TABLE} VALUES ('0001')")
        for name, values in rows.items():
            connection.execute(sa.insert(tables.tables[name]), values)
            if engine.name == "postgresql" and "seq" in values[0]:
                connection.exec_driver_sql(f"SELECT setval('{name}_seq_seq', 10000)")


def table_for(connection, name):
    """The table as it stands, with our own types for its times, names and dicts."""
    dicts = ("meta", "headers", "details", *(["value"] if name.endswith("registers") else []))
    columns = []
    for each in sa.inspect(connection).get_columns(name):
        kind = UtcTime if isinstance(each["type"], sa.DateTime) else each["type"]
        columns.append(sa.column(each["name"], JsonObject if each["name"] in dicts else kind))
    return sa.table(name, *columns)


def restore_format_2(url, rows):
    restore(url, "0003", rows)


def restore(url, revision, rows):
    config = Config()
    config.set_main_option("script_location", str(FIRST_MIGRATION.parents[1]))
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        config.attributes.update(connection=connection, version_table=VERSION_TABLE)
        command.upgrade(config, revision)
        for name, values in rows.items():
            connection.execute(sa.insert(table_for(connection, name)), values)
            if connection.dialect.name == "postgresql" and "seq" in values[0]:
                connection.exec_driver_sql(f"SELECT setval('{name}_seq_seq', 10000)")
