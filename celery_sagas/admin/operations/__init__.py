"""The queries and changes that the command line, the console and its JSON API share."""

from celery_sagas.admin.operations.root import Operations

__all__ = ["Operations"]
