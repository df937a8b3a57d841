"""The ``celery sagas`` command."""

from celery_sagas.admin.cli import sagas

__all__ = ["sagas"]
