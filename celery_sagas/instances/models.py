"""Which sagas are meant, and what is shown of one."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal, cast

from celery_sagas.api.handle import Status
from celery_sagas.api.lookups import lock_name
from celery_sagas.api.saga import Saga
from celery_sagas.api.timeouts import Timeout
from celery_sagas.calls.models import Call
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.events.models import EventView
from celery_sagas.failed.models import UnfinishedMessage
from celery_sagas.operations.filters import TEXT, OfSagas
from celery_sagas.operations.paging import Page
from celery_sagas.steps.models import Step

# Says where an instance stands. "unstarted" is for a key that has no saga, and whose messages have
# stopped waiting for one.
InstanceStatus = Literal[Status, "unstarted"]
# Selects instances by one status, or by a group. "unfinished" is live, failed, paused or aborting.
# "ended" is completed, aborted or terminated.
WantedStatus = Literal[Status, "unfinished", "ended"]
RUNNABLE = ("live", "failed", "paused")
UNFINISHED = (*RUNNABLE, "aborting")


class InstanceFilter(OfSagas):
    """Selects instances for ``sagas.instances.page`` and ``count``."""

    status: WantedStatus | None = None
    """Unfinished is live, failed, paused or aborting. Ended is completed, aborted or terminated."""
    where: Annotated[tuple[str, ...] | str | None, TEXT] = None
    """Only sagas whose lookup holds a value, or held it as they ended, as in invoice=A-1."""


@dataclass(frozen=True)
class Instance:
    """Describes the saga or workflow that has one key, as it stood when it was read."""

    saga_type: str = field(metadata={"serialization_alias": "type"})
    key: str
    id: str | None
    """None until it starts."""
    status: InstanceStatus
    version: int = 0
    """It grows with each input and each change. ``edit`` takes it as ``expected_version``."""
    started_at: datetime | None = None
    updated_at: datetime | None = None
    paused_at: datetime | None = None
    ended_at: datetime | None = None
    state: Saga | None = field(default=None, metadata={"exclude": True})
    """None once it has ended, or if this process cannot load it."""
    parent: dict[str, str] | None = None
    """The "endpoint", "saga_type", "key", "saga_id" and "call", if another saga called it."""
    lookup: str | None = None
    """Set if messages wait for any saga whose field of this name holds ``key``."""

    @property
    def address(self) -> Address:
        """The type name and key that its rows are stored under."""
        name = lock_name(self.saga_type, self.lookup) if self.lookup else self.saga_type
        return Address(name, self.key)


@dataclass(frozen=True)
class SagaDetail:
    saga: Instance
    state: str | None
    """JSON text, as stored. None unless it is live, and for a workflow."""
    timeouts: Page[Timeout]
    """The first page. `timeouts.page` with `saga_id` continues it."""
    messages: list[UnfinishedMessage]
    """Those held or kept for it, waiting for a retry or failed."""
    timeline: list[EventView]
    """The latest entries of its journal, oldest first."""
    more_messages: bool = False
    more_events: bool = False
    """Whether the list was cut."""
    calls: Page[Call] = field(default_factory=lambda: Page([]))
    """The first page of those that it waits for."""
    waits_for: list[str] = field(default_factory=list)
    """What keeps an abort from ending."""
    steps: list[Step] | None = None
    """A workflow's latest steps, oldest first. None for a class saga."""
    journal: str = "events"
    """How much its journal keeps: events or full."""
    trimmed: bool = False
    """Whether it has had more entries than a journal keeps."""


def instance_of(row: SagaRow, state: Saga | None = None) -> Instance:
    parent: Any = row.meta.parent
    names = "endpoint", "saga_type", "key", "saga_id", "call"
    times = row.started_at, row.updated_at, row.paused_at, row.completed_at
    called_by = {name: parent[name] for name in names} if parent else None
    return Instance(
        row.saga_type, row.key, row.id, status_of(row), row.version, *times, state, called_by
    )


def status_of(row: SagaRow) -> InstanceStatus:
    if row.status == "live":
        return "paused" if row.paused_at else "failed" if row.failed_at else "live"
    if row.status == "new":
        return "terminated"  # Its key was erased, though it never started.
    return (
        "aborting" if row.status == "aborting" else cast(InstanceStatus, row.ending or "completed")
    )
