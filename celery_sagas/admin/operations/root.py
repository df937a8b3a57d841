"""The way in to an endpoint's operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from celery_sagas.admin.operations.census import Census
from celery_sagas.admin.operations.status import Status, read_status
from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.api.timeouts import OVERDUE_AFTER
from celery_sagas.calls.operations import CallOperations, change_calls
from celery_sagas.failed.operations import FailedOperations, decide_failed
from celery_sagas.instances.changes import SagaChanges, change_sagas
from celery_sagas.instances.journals import Journals
from celery_sagas.limits.listing import LimitOperations
from celery_sagas.operations import callers
from celery_sagas.operations.base import AlreadyMade, Writing, receipt_of
from celery_sagas.operations.bulk import Apply, Bulk
from celery_sagas.operations.bulk_statements import BulkRows
from celery_sagas.runtime import Runtime
from celery_sagas.schedules.listing import ScheduleOperations
from celery_sagas.timeouts.bulk import change_timeouts
from celery_sagas.timeouts.operations import TimeoutOperations

if TYPE_CHECKING:
    from celery_sagas.endpoint import Sagas

_T = TypeVar("_T")


def _bulk_kinds(runtime: Runtime) -> dict[str, Apply[Writing]]:
    return {
        "timeouts": change_timeouts,
        "failed messages": decide_failed,
        "sagas": partial(change_sagas, runtime),
        "calls": partial(change_calls, runtime),
    }


class Operations:
    """Cheap to make: one for each request, naming who is asking. It needs no worker or broker.

    Any method may raise `InvalidArgument` or `NotFound`, and a change `ChangeRejected`.
    `submission` is the id of a form: a change to one thing that repeats it raises `AlreadyMade`.
    """

    def __init__(
        self, sagas: Sagas, *, actor: str | None = None, submission: str | None = None
    ) -> None:
        self._runtime = runtime = sagas._parts.runtime
        self._submission = submission
        self.endpoint = runtime.settings.endpoint
        self.timeouts = TimeoutOperations(runtime, actor, submission)
        self.sagas = SagaChanges(runtime, actor, submission)
        self.journals = Journals(runtime, actor)
        self.calls = CallOperations(runtime, actor, submission)
        self.schedules = ScheduleOperations(runtime, actor, submission)
        self.limits = LimitOperations(runtime, actor, submission)
        self.failed = FailedOperations(runtime, actor, submission)
        self.bulk = Bulk(_Ledger(runtime), _bulk_kinds(runtime), actor, self._name_of)

    def now(self) -> datetime:
        """The database's clock."""
        with self._runtime.connect() as store:
            return store.now()

    def check_not_made(self) -> None:
        """Ask this first: the first request of a double click may have removed its subject."""
        if self._submission:
            with self._runtime.connect() as store:
                if Census(store.sql).count_seen([receipt_of(self._submission)]):
                    raise AlreadyMade

    def status(
        self,
        *,
        max_age: timedelta = OVERDUE_AFTER,
        max_failed: int | None = None,
        max_call_age: timedelta | None = None,
        zone: tzinfo | None = None,
    ) -> Status:
        """`zone` is for the times within its sentences."""
        return read_status(self._runtime, max_age, max_failed, zone or timezone.utc, max_call_age)

    def _name_of(self, kind: str, id: str) -> str | None:
        """Say what a bulk change's target is, if it is still known."""
        with suppress(NotFound, InvalidArgument):
            if kind == "timeouts":
                return self.timeouts.detail(id).title
            if kind == "sagas":
                return " ".join(self.sagas.find(id).address)
            if kind == "calls":
                call = self.calls.detail(id)
                return call.task + f" for {call.saga_type} {call.key}" * bool(call.saga_type)
            return self.failed.name_of(id)
        return None


class _Ledger:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @contextmanager
    def reading(self) -> Iterator[BulkRows]:
        with self._runtime.connect() as store:
            yield BulkRows(store.sql)

    def writing(self, work: Callable[[BulkRows, Writing], _T]) -> _T:
        return callers.in_draft(
            self._runtime, None, lambda draft, store: work(BulkRows(store.sql), (draft, store))
        )
