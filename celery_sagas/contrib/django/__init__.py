"""Sagas on Django's own database connection. Add this package to ``INSTALLED_APPS``."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.conf import ENVIRONMENT_VARIABLE, settings

from celery_sagas.contrib._automatic import AutomaticSagas, existing_app
from celery_sagas.contrib.django import queries
from celery_sagas.contrib.django.database import DjangoDatabase
from celery_sagas.endpoint import Sagas

__all__ = ["sagas"]


def attach(endpoint: Sagas) -> None:
    """Any ``Sagas`` in a Django project uses Django's database, unless it is given another."""
    if settings.configured or os.environ.get(ENVIRONMENT_VARIABLE):
        queries.watch_all()
        endpoint._own_parts.framework_database = lambda: DjangoDatabase(
            endpoint.settings.database_alias
        )


def _project_app() -> Any:
    """The current Celery app, after importing the project's ``celery.py`` if nothing else has."""
    package = os.environ.get(ENVIRONMENT_VARIABLE, "").partition(".")[0]
    if existing_app() is None and package and hasattr(import_module(package), "__path__"):
        for name in (f"{package}.celery", f"{package}.celery_app"):
            if find_spec(name):
                import_module(name)
    return existing_app()


sagas = AutomaticSagas(_project_app)
