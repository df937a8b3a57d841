"""The queries and changes that the command line, the console and its JSON API share."""

from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.admin.operations.results import (
    Status,
)
from celery_sagas.admin.operations.root import Operations

__all__ = [
    "BadInput",
    "NotFound",
    "Operations",
    "Status",
]
