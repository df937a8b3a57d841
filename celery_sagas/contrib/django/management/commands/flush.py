"""Django's ``flush``, which also ends each ``TransactionTestCase``, plus the saga tables."""

from typing import Any

from django import db
from django.core.management.commands import flush

from celery_sagas.contrib.django import sagas
from celery_sagas.contrib.django.database import DjangoDatabase
from celery_sagas.store import schema, tables


class Command(flush.Command):  # type: ignore[misc]
    def handle(self, **options: Any) -> None:
        operations = db.connections[options["database"]].ops
        execute = operations.execute_sql_flush

        def execute_with_ours(statements: list[str]) -> None:
            execute(statements)
            _empty(options["database"])

        # Only this call tells that the user has confirmed.
        operations.execute_sql_flush = execute_with_ours
        try:
            super().handle(**options)
        finally:
            operations.execute_sql_flush = execute


def _empty(alias: str) -> None:
    database = sagas._parts.runtime.database
    if not isinstance(database, DjangoDatabase) or database.alias != alias:
        return
    with database.begin() as connection:
        if schema.stored_revision(connection, database.schema):
            for table in reversed(tables.metadata.sorted_tables):
                connection.execute(table.delete().filter_by(endpoint=sagas.settings.endpoint))
