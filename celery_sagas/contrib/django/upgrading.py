"""Creating and upgrading the saga tables as a part of Django's ``migrate``."""

from typing import Any

from django.db.migrations.operations.base import Operation

from celery_sagas.contrib.django import sagas
from celery_sagas.contrib.django.database import DjangoDatabase


class UpgradeSagaTables(Operation):  # type: ignore[misc]
    """Going backwards leaves the tables, and the sagas in them, as they are."""

    reduces_to_sql = False

    def describe(self) -> str:
        return "Create or upgrade the saga tables"

    def database_forwards(self, app_label: str, editor: Any, *states: Any) -> None:
        upgrade(editor.connection.alias)

    def database_backwards(self, *_: Any) -> None:
        """The tables cannot be taken back to an earlier format."""

    def state_forwards(self, *_: Any) -> None:
        """The tables are not models."""


def upgrade(alias: str) -> None:
    if alias != sagas.settings.database_alias:
        return
    # A URL of their own is not the database that Django is migrating, least of all in a test run.
    if isinstance(database := sagas._parts.runtime.database, DjangoDatabase):
        # With foreign keys on, SQLite deletes child rows when a table is rebuilt.
        with database.django.constraint_checks_disabled():
            sagas.migrate()
