"""The queries and changes that the command line, the console and its JSON API share."""

from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.admin.operations.filters import (
    CallFilter,
    FailedFilter,
    SagaFilter,
)
from celery_sagas.admin.operations.results import (
    SagaDetail,
    SagaSummary,
    Status,
    StoredMessage,
)
from celery_sagas.admin.operations.root import Operations

__all__ = [
    "BadInput",
    "CallFilter",
    "FailedFilter",
    "NotFound",
    "Operations",
    "SagaDetail",
    "SagaFilter",
    "SagaSummary",
    "Status",
    "StoredMessage",
]
