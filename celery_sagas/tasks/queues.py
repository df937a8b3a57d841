"""Judging whether all the consumers of a queue take leases."""

from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cached_property

from celery_sagas.api.settings import Settings
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.ports import Reader
from celery_sagas.engine.rows import TaskRow
from celery_sagas.store.store import Store


def note_unleased(store: Store, queues: Collection[str], now: datetime) -> None:
    """Record that a task from each of these queues has run without a lease."""
    for queue in sorted(queues):
        store.registers.save("unleased", queue, {"at": now.isoformat()})


def may_have_had_effect(draft: Draft, job: TaskRow) -> bool:
    """Return whether a job that is not running has an unknown outcome, if it is cancelled now."""
    return job.is_in_doubt or _may_run_unseen(draft, job)


def _may_run_unseen(draft: Draft, job: TaskRow) -> bool:
    """Return whether a worker that takes no leases may have the job, out of a cancel's reach."""
    if job.state != "queued" or not job.queue:
        return job.state == "lost"
    settings = draft.setup.settings
    return not _is_listed(settings, job.queue) and _has_run_unleased(
        settings, draft.reader, job.queue, draft.now
    )


class Queues:
    def __init__(
        self, settings: Settings, store: Store, now: datetime, alive_at: datetime | None = None
    ) -> None:
        """Only the workers that were alive at ``alive_at``, or else now, count as consumers."""
        self._settings = settings
        self._store = store
        self._now = now
        self._alive_at = alive_at or now

    def is_leased(self, queue: str) -> bool:
        """Return whether a task of this queue that has no lease is known not to be running."""
        if self._settings.leased_queues is not None:
            return _is_listed(self._settings, queue)
        return queue in self._consumed and not _has_run_unleased(
            self._settings, self._store, queue, self._now
        )

    @cached_property
    def _consumed(self) -> set[str]:
        return self._store.workers.queues(self._alive_at)


def _is_listed(settings: Settings, queue: str) -> bool:
    return not {"*", queue}.isdisjoint(settings.leased_queues or ())


def _has_run_unleased(settings: Settings, reader: Reader, queue: str, now: datetime) -> bool:
    last = reader.unleased_at(queue)
    return last is not None and last >= now - timedelta(seconds=settings.retention)
