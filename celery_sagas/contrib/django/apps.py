"""What happens as Django starts and migrates."""

from typing import Any

from asgiref.sync import async_to_sync
from django.apps import AppConfig, apps
from django.core import checks
from django.db.models.signals import post_migrate
from django.utils.module_loading import module_has_submodule

from celery_sagas.api.discovery import sagas_in
from celery_sagas.broker import hooks
from celery_sagas.contrib.django import requests, sagas
from celery_sagas.contrib.django.checks import check_settings
from celery_sagas.contrib.django.deferring import without_waiting_for_commit
from celery_sagas.contrib.django.upgrading import upgrade
from celery_sagas.worker import awaiting


class SagasConfig(AppConfig):  # type: ignore[misc]
    name = "celery_sagas.contrib.django"
    label = "celery_sagas"
    verbose_name = "Sagas"

    def ready(self) -> None:
        checks.register(check_settings, "celery_sagas")
        post_migrate.connect(_migrate, sender=self)
        requests.watch()
        hooks.scopes.add(without_waiting_for_commit)
        awaiting.async_to_sync = async_to_sync
        sagas.bind_if_possible()
        for app in apps.get_app_configs():
            if module_has_submodule(app.module, "sagas"):
                for saga in sagas_in(f"{app.name}.sagas"):
                    sagas.register(saga)


def _migrate(using: str, **options: Any) -> None:
    """For when our migrations are switched off or faked, or the sagas have moved to this alias."""
    # The signal also follows a flush, and then it has no plan.
    if "plan" in options:
        upgrade(using)
