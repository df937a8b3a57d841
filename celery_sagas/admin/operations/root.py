"""The way in to an endpoint's operations."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from celery_sagas.admin.operations.bulk import BulkOperations
from celery_sagas.admin.operations.failed import FailedOperations
from celery_sagas.admin.operations.results import Status
from celery_sagas.admin.operations.sagas import SagaOperations
from celery_sagas.admin.operations.status import read_status
from celery_sagas.admin.operations.timeouts import TimeoutOperations
from celery_sagas.api.timeouts import OVERDUE_AFTER

if TYPE_CHECKING:
    from celery_sagas.endpoint import Sagas


class Operations:
    """Cheap to make: one for each request, naming who is asking. It needs no worker or broker.

    Any method may raise `BadInput` or `NotFound`, and a change to a timeout `ChangeRejected`.
    """

    def __init__(self, sagas: Sagas, *, actor: str | None = None) -> None:
        self._runtime = runtime = sagas._parts.runtime
        self.endpoint = runtime.settings.endpoint
        self.timeouts = TimeoutOperations(runtime, actor)
        self.bulk = BulkOperations(runtime, actor)
        self.sagas = SagaOperations(runtime, actor)
        self.failed = FailedOperations(runtime, actor)

    def now(self) -> datetime:
        """The database's clock."""
        with self._runtime.connect() as store:
            return store.now()

    def status(
        self, *, max_age: timedelta = OVERDUE_AFTER, max_failed: int | None = None
    ) -> Status:
        return read_status(self._runtime, max_age, max_failed)
