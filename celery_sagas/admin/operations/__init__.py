"""The queries and changes that the command line, the console and its JSON API share."""

from celery_sagas.admin.operations.errors import AlreadyMade, BadInput, NotFound
from celery_sagas.admin.operations.filters import (
    CallFilter,
    FailedFilter,
    SagaFilter,
    TimeoutFilter,
)
from celery_sagas.admin.operations.moves import BulkChange
from celery_sagas.admin.operations.results import (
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
from celery_sagas.admin.operations.root import Operations

__all__ = [
    "AlreadyMade",
    "BadInput",
    "BulkChange",
    "CallFilter",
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
