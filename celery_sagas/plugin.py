"""Sagas from settings alone: ``imports = ["celery_sagas.plugin"]`` and ``sagas_modules``."""

from celery_sagas.contrib._automatic import AutomaticSagas

__all__ = ["sagas"]

sagas = AutomaticSagas()
sagas.bind_if_possible()
