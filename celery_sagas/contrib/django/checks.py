"""System checks, so that ``manage.py check`` and ``runserver`` catch bad settings."""

from typing import Any

from django.conf import settings
from django.core import checks

from celery_sagas.api.errors import SagasError
from celery_sagas.contrib.django import sagas
from celery_sagas.contrib.django.database import DjangoDatabase


def check_settings(**_: Any) -> list[Any]:
    try:
        return [*_unread_settings(), *_database(sagas._parts.runtime.database)]
    except SagasError as error:
        return [checks.Error(str(error), id="celery_sagas.E001")]


def _unread_settings() -> list[Any]:
    conf = sagas.app.conf
    read = {str(key) for source in conf.maps for key in source}
    prefixes = ("SAGAS_", "CELERY_SAGAS_")
    ours = f"{sagas.app.namespace or ''}_SAGAS_".upper().replace("__", "_").lstrip("_")
    return [
        checks.Error(
            f"{name} has no effect, because the Celery app does not read it.",
            hint="Name it CELERY_SAGAS_..., and call "
            'app.config_from_object("django.conf:settings", namespace="CELERY").',
            id="celery_sagas.E002",
        )
        for name in dir(settings)
        if name.startswith(prefixes) and not (name.startswith(ours) and name in read)
    ]


def _database(database: object) -> list[Any]:
    if not isinstance(database, DjangoDatabase):
        return [
            checks.Warning(
                "The sagas have a database URL or an engine of their own, so messages do not "
                "commit together with atomic() blocks or with a handler's ORM writes.",
                hint="Remove it, and choose a database with CELERY_SAGAS_DATABASE_ALIAS.",
                id="celery_sagas.W001",
            )
        ]
    level = database.django.settings_dict["OPTIONS"].get("isolation_level", "read committed")
    if str(getattr(level, "name", level)).lower().replace("_", " ") not in ("read committed", "1"):
        return [
            checks.Error(
                f'The database "{database.alias}" sets isolation_level, but sagas need READ '
                "COMMITTED, which is Django's default.",
                hint="Remove the option, or choose another alias with CELERY_SAGAS_DATABASE_ALIAS.",
                id="celery_sagas.E003",
            )
        ]
    return _sqlite(database)


def _sqlite(database: DjangoDatabase) -> list[Any]:
    """SQLite cannot wait to turn a read lock into a write lock, and a worker writes often."""
    mode = database.django.settings_dict["OPTIONS"].get("transaction_mode")
    if database.django.vendor != "sqlite" or str(mode).upper() in ("IMMEDIATE", "EXCLUSIVE"):
        return []
    return [
        checks.Warning(
            f'The database "{database.alias}" is SQLite, on which an atomic() block that reads and '
            'then writes fails with "database is locked" while a worker is writing.',
            hint='Put "OPTIONS": {"transaction_mode": "IMMEDIATE"} in its DATABASES entry.',
            id="celery_sagas.W002",
        )
    ]
