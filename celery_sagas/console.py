"""The web console for one endpoint. It needs the extra `console`."""

from celery_sagas.admin.console.app import create_console
from celery_sagas.admin.console.mounting import django_urls, mount_in_flask

__all__ = ["create_console", "django_urls", "mount_in_flask"]
