"""The queries and changes that the command line, the console and its JSON API share."""

from celery_sagas.operations.bulk import BulkChange
from celery_sagas.operations.errors import BadInput, NotFound
from celery_sagas.operations.filters import FailedFilter, SagaFilter, TimeoutFilter
from celery_sagas.operations.results import (
    DueBucket,
    Event,
    Page,
    Preview,
    Progress,
    SagaDetail,
    SagaSummary,
    Status,
    StoredMessage,
    TimeoutDetail,
)
from celery_sagas.operations.root import Operations

__all__ = [
    "BadInput",
    "BulkChange",
    "DueBucket",
    "Event",
    "FailedFilter",
    "NotFound",
    "Operations",
    "Page",
    "Preview",
    "Progress",
    "SagaDetail",
    "SagaFilter",
    "SagaSummary",
    "Status",
    "StoredMessage",
    "TimeoutDetail",
    "TimeoutFilter",
]
